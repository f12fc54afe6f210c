"""The parts that families share, built from the tensor names and config keys that they share."""

from collections.abc import Callable, Mapping
from typing import Literal

import torch
from torch import Tensor

from minimoe.checkpoint.config import Config
from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Parts
from minimoe.kernels.types import Gating, Router, SwiGLU
from minimoe.models.attention import GQA, MLA
from minimoe.models.decoder import Decoder, Layer
from minimoe.models.feed_forward import Dense, Experts
from minimoe.models.parts import Linear, Norm
from minimoe.models.rope import Rope, read_rope
from minimoe.models.split import Split
from minimoe.models.weights import FP8_BLOCK, Matrix, Weights

_HEAD_ROWS = 64  # the output matrix is padded to a multiple of this, which aligns each row of logits
_DENSE_UNIT = 8  # the kernels take widths that are multiples of this

LayerBuilder = Callable[[int, str], tuple[GQA | MLA, Dense | Experts]]


class Builder:
    """What a family's `build` function works with. A `name` is a module's, such as "model.layers.0.mlp".

    It builds one rank's share: a dimension that `split` has cut is a `Span`, and only that part is read.
    """

    def __init__(self, config: Config, weights: Weights, split: Split) -> None:
        self.config = config
        self.split = split
        self.weights = weights
        self.checkpoint = weights.checkpoint
        self.hidden = config.size("hidden_size")
        self._ropes: dict[int, tuple[Rope, Tensor]] = {}

    def rope(self, size: int) -> tuple[Rope, Tensor]:
        """The config's RoPE for heads of `size`, and its table, which all layers share."""
        if size not in self._ropes:
            rope = read_rope(self.config, size)
            self._ropes[size] = rope, rope.table(self.checkpoint.device)
        return self._ropes[size]

    def norm(self, name: str) -> Norm:
        return Norm(self.weights.vector(f"{name}.weight", self.hidden), self.config.number("rms_norm_eps"))

    def linear(self, modules: Mapping[str, Dim], columns: Dim, *, bias: bool = False) -> Linear:
        """One product for modules that share an input, given with their rows."""
        matrix = self.weights.projection(modules, columns)
        return self.weights.linear(matrix, self.weights.bias(modules) if bias else None)

    def output(self, name: str, columns: Span, *, bias: bool) -> Linear:
        """The product that ends attention. The ranks' results are summed, so only the first adds the bias."""
        if self.weights.quantization == "fp8" and columns.whole > FP8_BLOCK:
            self.split.demand(
                lambda size: (
                    size == 1 or FP8_BLOCK % (part := columns.whole / size) == 0 or part % FP8_BLOCK == 0
                ),
                "a rank's heads would start within one FP8 block and end in another",
            )
        return self.linear({name: self.hidden}, columns, bias=bias and self.split.rank == 0)

    def attention(
        self,
        name: str,
        *,
        window: int | None = None,
        scale: float | None = None,
        qk_norm: Literal["head", "projection"] | None = None,
        clip: float | None = None,
        sinks: bool = False,
    ) -> GQA:
        config, vector = self.config, self.weights.vector
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {heads} attention heads")
        size = config.size("head_dim", self.hidden // heads)
        if size % 2:
            raise config.error(config.pick("head_dim", "hidden_size"), "RoPE needs heads of an even size")
        bias = config.flag("attention_bias")
        own, own_kv = self.split.heads(heads), self.split.kv_heads(kv_heads)
        rows = {"q": own * size, "k": own_kv * size, "v": own_kv * size}
        q_norm, k_norm = (
            vector(f"{name}.{x}_norm.weight", size if qk_norm == "head" else rows[x]) if qk_norm else None
            for x in "qk"
        )
        return GQA(
            cos_sin=self.rope(size)[1],
            qkv=self.linear({f"{name}.{x}_proj": rows[x] for x in "qkv"}, self.hidden, bias=bias),
            out=self.output(f"{name}.o_proj", own * size, bias=bias),
            heads=held(own),
            kv_heads=held(own_kv),
            scale=size**-0.5 if scale is None else scale,
            window=window,
            sinks=vector(f"{name}.sinks", own, torch.float32) if sinks else None,
            q_norm=q_norm,
            k_norm=k_norm,
            eps=config.number("rms_norm_eps"),
            clip=clip,
            communicator=self.split.communicator if qk_norm == "projection" else None,
        )

    def dense(self, name: str, inner: int) -> Dense:
        unit = FP8_BLOCK if self.weights.quantization == "fp8" and inner > FP8_BLOCK else _DENSE_UNIT
        gate_up, down = self._mlp(name, self.split.deal(inner, "columns of a dense layer", unit))
        return Dense(self.weights.pack(gate_up.stack(1), None, SwiGLU()), self.weights.pack(down.stack(1)))

    def router(self, name: str, count: int, gating: Gating, *, bias: bool = False) -> Router:
        """A router over `count` experts."""
        if gating.k > (reachable := count // gating.groups * gating.top_groups):
            raise self.config.error("num_experts_per_tok", f"a token can reach only {reachable} experts")
        weight = self.weights.plain({f"{name}.weight": (count, self.hidden)})
        offsets = self.weights.vector(f"{name}.bias", count) if bias else None
        if offsets is not None and offsets.dtype != weight.dtype:
            weight = weight.to(offsets.dtype)
        return Router(weight, offsets, gating, self.split.deal(count + gating.shared, "experts").indices)

    def experts(
        self,
        name: str,
        router: Router,
        inner: int,
        *,
        modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        fused: tuple[str, str] | None = None,
        shared: str | None = None,
    ) -> Experts:
        """SwiGLU experts, stored one by one as `modules` or in two `fused` stacks, gate rows before up rows.

        The MLP named `shared` is cut into `router.gating.shared` more experts of the same size.
        """
        count, hidden = len(router.weight), self.hidden
        own = Span(count + router.gating.shared, router.held.start, router.held.stop)
        routed, extra = own.within(0, count), own.within(count, router.gating.shared)
        stacks = fused or (f"{name}.gate_up_proj", f"{name}.down_proj")
        gate_up: Parts = {stacks[0]: (routed, 2 * inner, hidden)}
        down: Parts = {stacks[1]: (routed, hidden, inner)}
        if not fused and not any(map(self.checkpoint.has, stacks)):
            # A rank that has only shared experts reads no row of expert 0, which still gives the format.
            numbers, each = routed.indices or [0], Span(1, 0, min(held(routed), 1))
            gate_up = {f"{name}.{e}.{m}.weight": (each * inner, hidden) for e in numbers for m in modules[:2]}
            down = {f"{name}.{e}.{modules[2]}.weight": (each * hidden, inner) for e in numbers}
        first = self.weights.matrix(gate_up, spare_rows=held(extra) * 2 * inner).stack(held(own))
        second = self.weights.matrix(down, spare_rows=held(extra) * hidden).stack(held(own))
        if shared and held(extra):
            self._append_shared(shared, extra, first, second)
        return Experts(router, self.weights.pack(first, None, SwiGLU()), self.weights.pack(second))

    def decoder(
        self,
        layer: LayerBuilder,
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logits_scale: float = 1.0,
    ) -> Decoder:
        """Build the model. `layer(index, name)` gives a layer's attention and feed-forward."""
        config, checkpoint = self.config, self.checkpoint
        config.choice("hidden_act", ["silu", "swish"], "silu")
        layers = []
        for index in range(config.size("num_hidden_layers")):
            name = f"model.layers.{index}"
            attention, feed_forward = layer(index, name)
            before, between = (
                self.norm(f"{name}.input_layernorm"),
                self.norm(f"{name}.post_attention_layernorm"),
            )
            layers.append(Layer(before, attention, between, feed_forward))

        norm = self.norm("model.norm")
        if logits_scale != 1 and not norm.weight.is_meta:  # folded in here, it costs no pass over the logits
            norm = Norm(norm.weight.float() * logits_scale, norm.eps)

        vocab = config.size("vocab_size")
        embedding, head = self._token_matrices(vocab)
        checkpoint.skip(r"lm_head\.weight|.*\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")
        for index in range(config.size("num_nextn_predict_layers", 0, least=0)):
            checkpoint.skip(rf"model\.layers\.{len(layers) + index}\..*")
        scales = embedding_scale, residual_scale
        return Decoder(
            embedding, layers, norm, head, vocab, self.weights.dtype, *scales, self.split.communicator
        )

    def _token_matrices(self, vocab: int) -> tuple[Tensor, Tensor]:
        """The whole embedding, and this rank's rows of the output matrix: as many as any other rank's."""
        rank, size = self.split.rank, self.split.size
        rows = -(-vocab // (size * _HEAD_ROWS)) * _HEAD_ROWS
        own = Span(size, rank, rank + 1) * rows

        def read(name: str, span: Dim, padded: int) -> Tensor:
            matrix = self.weights.plain({name: (span, self.hidden)}, spare_rows=padded - held(span))
            matrix[held(span) :].zero_()
            return matrix

        names = "model.embed_tokens.weight", "lm_head.weight"
        if self.config.flag("tie_word_embeddings"):
            embedding = read(self.checkpoint.pick(*names), vocab, own.whole)
            return embedding, embedding if size == 1 else embedding[own.start : own.stop]
        head = read(names[1], own.within(0, vocab), rows)
        return read(names[0], vocab, vocab), head

    def _mlp(self, name: str, inner: Dim) -> tuple[Matrix, Matrix]:
        gate_up = self.weights.matrix(
            {f"{name}.{x}_proj.weight": (inner, self.hidden) for x in ("gate", "up")}
        )
        return gate_up, self.weights.matrix({f"{name}.down_proj.weight": (self.hidden, inner)})

    def _append_shared(self, name: str, own: Span, gate_up: Matrix, down: Matrix) -> None:
        """A wide MLP is the sum of narrow ones, each with a slice of its inner width."""
        count, inner = held(own), down.values.shape[2]
        wide_gate_up, wide_down = self._mlp(name, own * inner)
        pairs = (wide_gate_up, gate_up), (wide_down, down)
        if any((wide.scales is None) != (stack.scales is None) for wide, stack in pairs):
            raise CheckpointError(f"{name} and the routed experts must both be FP8, or neither")
        if down.scales is not None and own.whole > 1 and inner % FP8_BLOCK:
            raise CheckpointError(f"{name} cannot be cut into experts of {inner}: FP8 blocks would be split")
        for stack, wide in zip(gate_up, wide_gate_up, strict=True):
            if stack is not None and wide is not None:
                halves = stack[-count:].unflatten(1, (2, -1)).transpose(0, 1)
                self.weights.copy(halves, wide.view(halves.shape))
        for stack, wide in zip(down, wide_down, strict=True):
            if stack is not None and wide is not None:
                self.weights.copy(stack[-count:], wide.unflatten(1, (count, -1)).transpose(0, 1))
