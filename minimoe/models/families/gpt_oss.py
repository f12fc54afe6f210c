"""gpt-oss: attention sinks, alternating windows, biases, a clamped SwiGLU, and MXFP4 or plain experts."""

import torch
from torch import Tensor

from minimoe.checkpoint.spans import Span
from minimoe.kernels.types import Gating, PackedWeights, SwiGLU
from minimoe.models.attention import GQA
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import Experts
from minimoe.models.weights import Matrix

_LAYER_TYPES = ("sliding_attention", "full_attention")
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def build(builder: Builder) -> Decoder:
    config, hidden = builder.config, builder.hidden
    config.setdefaults(
        rms_norm_eps=1e-5, rope_theta=150000, rope_parameters=_YARN, head_dim=64, attention_bias=True
    )
    count, inner = config.size("num_local_experts"), config.size("intermediate_size")
    gating = Gating(config.size(config.pick("num_experts_per_tok", "experts_per_token")))
    swiglu = SwiGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7), shift=1.0)
    depth = config.size("num_hidden_layers")
    kinds = config.items("layer_types", str) or [_LAYER_TYPES[index % 2] for index in range(depth)]
    if len(kinds) != depth or not set(kinds) <= set(_LAYER_TYPES):
        raise config.error("layer_types", f"each of the {depth} layers needs {' or '.join(_LAYER_TYPES)}")

    def layer(index: int, name: str) -> tuple[GQA, Experts]:
        window = config.size("sliding_window", 128) if kinds[index] == "sliding_attention" else None
        attention = builder.attention(f"{name}.self_attn", window=window, sinks=True)
        router = builder.router(f"{name}.mlp.router", count, gating, bias=True)
        own = Span(count, router.held.start, router.held.stop)
        return attention, Experts(
            router,
            _stack(builder, f"{name}.mlp.experts.gate_up_proj", (own, 2 * inner, hidden), swiglu),
            _stack(builder, f"{name}.mlp.experts.down_proj", (own, hidden, inner), None),
        )

    return builder.decoder(layer)


def _stack(builder: Builder, name: str, shape: tuple[Span, int, int], swiglu: SwiGLU | None) -> PackedWeights:
    """Read this rank's experts' matrices for one product. Gate and up rows alternate in the file."""
    checkpoint, weights = builder.checkpoint, builder.weights
    count, rows, columns = shape

    def arrange(stored: Tensor, scratch: bool = True) -> Tensor:
        if swiglu is None and stored.is_contiguous():
            return stored
        out = checkpoint.empty(tuple(stored.shape), stored.dtype, scratch=scratch)
        ways = 2 if swiglu else 1
        weights.copy(out.unflatten(1, (ways, -1)), stored.unflatten(1, (-1, ways)).transpose(1, 2))
        return out

    if weights.quantization == "mxfp4" and not checkpoint.has(name):
        if columns % 32:
            key = "hidden_size" if swiglu else "intermediate_size"
            raise builder.config.error(key, "MXFP4 needs a multiple of 32")
        blocks = (count, rows, columns // 32)
        stack = Matrix(
            arrange(checkpoint.read(f"{name}_blocks", (*blocks, 16), torch.uint8, scratch=True).flatten(2)),
            arrange(checkpoint.read(f"{name}_scales", blocks, torch.uint8, scratch=True)),
        )
    else:  # stored transposed
        stack = Matrix(
            arrange(weights.plain({name: (count, columns, rows)}, scratch=True).view(-1, columns, rows).mT)
        )
    bias = checkpoint.read(f"{name}_bias", (count, rows), weights.dtype, scratch=swiglu is not None)
    return weights.pack(stack, arrange(bias, scratch=False), swiglu)
