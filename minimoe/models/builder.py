"""The parts that families share, built from the tensor names and config keys that they share."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from minimoe.checkpoint.config import Config
from minimoe.checkpoint.formats.base import PLAIN, Matrix
from minimoe.checkpoint.formats.source import Part
from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.weights import Weights
from minimoe.kernels.types import GEGLU, Gating, PackedWeights, Router, SwiGLU
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import MLP, Experts
from minimoe.models.layer import Layer, Mixer
from minimoe.models.mixers.attention import GQA
from minimoe.models.mixers.rope import Rope, read_rope
from minimoe.models.parts import Linear, Norm
from minimoe.models.split import Split

_HEAD_ROWS = 64  # the output matrix is padded to a multiple of this, which aligns each row of logits
_WIDTH_UNIT = 8  # the kernels take widths that are multiples of this
_MODULES = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS = {"silu": SwiGLU(), "swish": SwiGLU(), "gelu_pytorch_tanh": GEGLU}


def interleaved(count: int, *sizes: int) -> list[Tensor]:
    """Where rows are `count` rounds of pieces with these `sizes`: the indices of each kind of piece."""
    rows = torch.arange(count * sum(sizes)).view(count, -1)
    return [piece.flatten() for piece in rows.split(list(sizes), 1)]


class Builder:
    """What a family's `build` function works with. A `name` is a module's, such as "model.layers.0.mlp".

    It builds one rank's share: a dimension that `split` has cut is a `Span`, and only that part is read.
    """

    def __init__(
        self, config: Config, weights: Weights, split: Split, trunk: str, layers: Sequence[int] | None = None
    ) -> None:
        self.config = config
        self.split = split
        self.weights = weights
        self.checkpoint = weights.checkpoint
        self.trunk = trunk  # the module that holds the embedding and the layers
        self.hidden = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers")
        self.predictors = config.size(config.pick("num_nextn_predict_layers", "num_mtp_layers"), 0, least=0)
        self._built = layers or range(self.depth)
        self.norms_less_one = False  # a family sets it if its norms store their weight less one
        self.keep: Callable[[MLP], MLP] = lambda stack: stack  # may move a layer's experts off the device
        self.predicts = False  # whether the next-token layer is wanted, of a family that has one
        self._ropes: dict[tuple[int, str | None], Rope] = {}

    def layer_types(self, other: str, period: int) -> list[str]:
        """Each layer's type: `other`, or "full_attention", which by default ends each `period` layers."""
        default = [other if (index + 1) % period else "full_attention" for index in range(self.depth)]
        return self.config.each_layer("layer_types", [other, "full_attention"], default)

    def rope(self, size: int, *, partial: bool = False, layer_type: str | None = None) -> Rope:
        """The config's RoPE for heads of `size`. Layers share its table."""
        key = size, layer_type
        if key not in self._ropes:
            self._ropes[key] = read_rope(self.config, size, self.checkpoint.device, partial, layer_type)
        return self._ropes[key]

    def norm(self, name: str, size: Dim | None = None, dtype: torch.dtype | None = None) -> Norm:
        dtype = torch.float32 if self.norms_less_one else dtype  # bf16 would round the sum
        weight = self.weights.vector(f"{name}.weight", size or self.hidden, dtype)
        if self.norms_less_one and not weight.is_meta:
            weight += 1
        return Norm(weight, self.config.number("rms_norm_eps"))

    def linear(
        self, parts: Sequence[Part], bias: Tensor | None = None, order: Tensor | None = None
    ) -> Linear:
        """One product for parts that share an input. `order` rearranges their rows, and the bias."""
        matrix = self.weights.matrix(parts, lasting=order is None)
        if order is not None:
            matrix = matrix.map(lambda rows: self.weights.reorder(rows, order))
            bias = None if bias is None else self.weights.reorder(bias, order)
        weight = self.weights.dense(matrix, bias)
        return Linear(weight, bias if isinstance(weight, Tensor) else None)

    def output(self, name: str, columns: Span, *, bias: bool = False) -> Linear:
        """The product that ends a mixer. The ranks' results are summed, so only the first adds the bias."""
        part = Part(f"{name}.weight", self.hidden, columns)
        if (block := self.weights.format(part).block) < columns.whole:
            self.split.demand(
                lambda size: size == 1 or block % (own := columns.whole / size) == 0 or own % block == 0,
                f"a rank's heads would start within one quantised block of {block} and end in another",
            )
        return self.linear([part], self.weights.bias([part]) if bias and self.split.rank == 0 else None)

    def attention(
        self,
        name: str,
        *,
        window: int | None = None,
        scale: float | None = None,
        qk_norm: Literal["head", "projection"] | None = None,
        clip: float | None = None,
        sinks: bool = False,
        gated: bool = False,
        keys_are_values: bool = False,
        output_bias: bool = True,
        partial_rope: bool = False,
        layer_type: str | None = None,
        config: Config | None = None,
    ) -> GQA:
        """`config` is for a layer whose heads differ from the model's."""
        config = config or self.config
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {heads} attention heads")
        size = config.size("head_dim", self.hidden // heads)
        if size % 2:
            raise config.error(config.pick("head_dim", "hidden_size"), "RoPE needs heads of an even size")
        rope = self.rope(size, partial=partial_rope, layer_type=layer_type)
        own = self.split.heads(heads)
        own_kv = self.split.kv_heads(kv_heads)

        rows = {"q": own * (2 * size if gated else size), "k": own_kv * size, "v": own_kv * size}
        projections = "qk" if keys_are_values else "qkv"
        parts = [Part(f"{name}.{x}_proj.weight", rows[x], self.hidden) for x in projections]
        order = None
        if gated:  # each head's gates follow its queries, and belong at the end
            queries, gates = interleaved(held(own), size, size)
            others = torch.arange(parts[0].height, sum(part.height for part in parts))
            order = torch.cat([queries, others, gates])
        bias = config.flag("attention_bias")

        def norm(x: str) -> Tensor | None:
            return (
                self.norm(f"{name}.{x}_norm", size if qk_norm == "head" else rows[x]).weight
                if qk_norm
                else None
            )

        return GQA(
            qkv=self.linear(parts, self.weights.bias(parts) if bias else None, order),
            out=self.output(f"{name}.o_proj", own * size, bias=bias and output_bias),
            cos_sin=rope.cos_sin,
            heads=held(own),
            kv_heads=held(own_kv),
            head_dim=size,
            scale=size**-0.5 if scale is None else scale,
            rotary_dim=None if rope.cos_sin.shape[1] == size else rope.rotary_dim,
            window=window,
            sinks=self.weights.vector(f"{name}.sinks", own, torch.float32) if sinks else None,
            q_norm=norm("q"),
            k_norm=norm("k"),
            eps=config.number("rms_norm_eps"),
            clip=clip,
            gated=gated,
            keys_are_values=keys_are_values,
            cache_scales=(self.weights.cache_scale(name, "k"), self.weights.cache_scale(name, "v")),
            communicator=self.split.communicator if qk_norm == "projection" else None,
            invariant=self.weights.invariant,
        )

    def dense(self, name: str, inner: int) -> MLP:
        format = self.weights.format(Part(f"{name}.down_proj.weight", self.hidden, inner))
        unit = max(format.block if format.block < inner else format.grain, _WIDTH_UNIT)
        return self._stack(*self._mlps([(name, self.split.deal(inner, "columns of a dense layer", unit))]), 1)

    def router(
        self, name: str, count: int, gating: Gating, *, bias: bool = False, shared_gate: str | None = None
    ) -> Router:
        """A router over `count` experts. `shared_gate` names the module that weighs the shared expert."""
        if gating.k > (reachable := count // gating.groups * gating.top_groups):
            key = self.config.pick("top_k_experts", "num_experts_per_tok")
            raise self.config.error(key, f"a token can reach only {reachable} experts")
        parts = [Part(f"{name}.weight", count, self.hidden)]
        if shared_gate:
            parts.append(Part(f"{shared_gate}.weight", 1, self.hidden))
        weight = self.weights.plain(parts)
        offsets = self.weights.vector(f"{name}.bias", count) if bias else None
        if offsets is not None and offsets.dtype != weight.dtype:
            weight = weight.to(offsets.dtype)
        own = self.split.deal(count + gating.shared, "experts").indices
        return Router(weight, offsets, gating, own, invariant=self.weights.invariant)

    def experts(
        self,
        name: str,
        router: Router,
        inner: int,
        *,
        modules: tuple[str, str, str] = _MODULES,
        fused: tuple[str, str] | None = None,
        shared: str | None = None,
        shared_inner: int | None = None,
    ) -> Experts:
        """Experts stored one by one as `modules`, or in two `fused` stacks with gate rows before up rows.

        The MLP named `shared` is the sum of `router.gating.shared` more experts, each with a slice of its
        width: `shared_inner` columns, or as many as the others have.
        """
        own = Span(router.experts + router.gating.shared, router.held.start, router.held.stop)
        routed = own.within(0, router.experts)
        extra = own.within(router.experts, router.gating.shared)
        fused = fused or (f"{name}.gate_up_proj", f"{name}.down_proj")
        gate_up = [Part(fused[0], 2 * inner, self.hidden, (routed,))]
        down = [Part(fused[1], self.hidden, inner, (routed,))]
        if not any(
            self.checkpoint.has(part.tensor(self.weights.format(part).key)) for part in gate_up + down
        ):
            gate_up, down = self._mlps([(f"{name}.{e}", inner) for e in routed.indices], modules)
        if not shared or not held(extra):
            return Experts(router, self.keep(self._stack(gate_up, down, held(routed))))

        slices = [Span(extra.whole, e, e + 1) * (shared_inner or inner) for e in extra.indices]
        shared_gate_up, shared_down = self._mlps([(shared, span) for span in slices])
        if not held(routed):
            return Experts(router, self.keep(self._stack(shared_gate_up, shared_down, held(extra))))
        formats = [self.weights.format(parts[0]) for parts in (gate_up, down, shared_gate_up, shared_down)]
        if formats[:2] == formats[2:] and held(slices[0]) == inner:
            together = self._stack(gate_up + shared_gate_up, down + shared_down, held(own))
            return Experts(router, self.keep(together))
        apart = self._stack(shared_gate_up, shared_down, held(extra))
        return Experts(router, self.keep(self._stack(gate_up, down, held(routed))), apart)

    def layer(self, name: str, mixer: Mixer, feed_forward: MLP | Experts, *, scale: float = 1.0) -> Layer:
        before = self.norm(f"{name}.input_layernorm")
        between = self.norm(f"{name}.post_attention_layernorm")
        return Layer(before, mixer, between, feed_forward, scale, self.split.communicator)

    def decoder(
        self,
        layer: Callable[[int, str], Layer],
        *,
        embedding_scale: float = 1.0,
        logits_scale: float = 1.0,
        logits_cap: float | None = None,
    ) -> Decoder:
        """Build the model around the layers that `layer(index, name)` gives."""
        layers = [layer(index, f"{self.trunk}.layers.{index}") for index in self._built]
        norm = self.norm(f"{self.trunk}.norm")
        if logits_scale != 1 and not norm.weight.is_meta:  # folded in here, it costs no pass over the logits
            norm = Norm(norm.weight.float() * logits_scale, norm.eps)
        vocab = self.config.tokens("vocab_size")
        embedding, head = self._token_matrices(vocab)

        self.checkpoint.skip(r".*\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")
        for index in range(self.depth, self.depth + self.predictors):
            self.checkpoint.skip(rf"{self.trunk}\.layers\.{index}\..*")
        return Decoder(
            embedding,
            layers,
            norm,
            head,
            vocab_size=vocab,
            max_positions=min(len(rope.cos_sin) for rope in self._ropes.values()),
            dtype=self.weights.dtype,
            embedding_scale=embedding_scale,
            logits_cap=logits_cap,
            communicator=self.split.communicator,
        )

    def _token_matrices(self, vocab: int) -> tuple[Tensor, Tensor | PackedWeights]:
        """The whole embedding, and this rank's rows of the output matrix: as many as any other rank's."""
        rows = -(-vocab // (self.split.size * _HEAD_ROWS)) * _HEAD_ROWS
        own = Span(self.split.size, self.split.rank, self.split.rank + 1) * rows
        embedding = Part(f"{self.trunk}.embed_tokens.weight", vocab, self.hidden)
        head = Part("lm_head.weight", own.within(0, vocab), self.hidden)
        if self.config.flag("tie_word_embeddings"):
            embedding = embedding._replace(name=self.checkpoint.pick(embedding.name, head.name))
            both = self.weights.plain([embedding], spare_rows=own.whole - vocab)
            self.checkpoint.skip(r"lm_head\.(?!bias).*")
            return both, self.weights.dense(
                Matrix(PLAIN, both if self.split.size == 1 else both[own.start : own.stop])
            )
        matrix = self.weights.matrix([head], spare_rows=rows - head.height, lasting=True)
        packed = self.weights.dense(matrix)
        return self.weights.plain([embedding]), packed

    def _mlps(
        self, widths: Sequence[tuple[str, Dim]], modules: tuple[str, str, str] = _MODULES
    ) -> tuple[list[Part], list[Part]]:
        """The parts of the two products of MLPs, which are given by name and inner width."""
        gate_up = [
            Part(f"{name}.{x}.weight", inner, self.hidden) for name, inner in widths for x in modules[:2]
        ]
        return gate_up, [Part(f"{name}.{modules[2]}.weight", self.hidden, inner) for name, inner in widths]

    def _stack(self, gate_up: Sequence[Part], down: Sequence[Part], count: int) -> MLP:
        key = self.config.pick("hidden_activation", "hidden_act")
        activation = _ACTIVATIONS[self.config.choice(key, _ACTIVATIONS, "silu")]
        first = self.weights.pack(self.weights.matrix(gate_up), count, None, activation)
        return MLP(first, self.weights.pack(self.weights.matrix(down), count))
