"""gpt-oss: attention sinks, alternating windows, biases, a clamped SwiGLU, and MXFP4 or plain experts."""

from torch import Tensor

from minimoe.checkpoint.formats.base import PLAIN, Matrix
from minimoe.checkpoint.formats.fp4 import Mxfp4
from minimoe.checkpoint.formats.source import Part
from minimoe.checkpoint.spans import Span, held
from minimoe.kernels.types import Gating, PackedWeights, SwiGLU
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import MLP, Experts
from minimoe.models.layer import Layer

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(
        rms_norm_eps=1e-5, rope_theta=150000, rope_parameters=_YARN, head_dim=64, attention_bias=True
    )
    config.choice("hidden_act", ["silu", "swish"], "silu")
    config.section("quantization_config").choice("quant_method", ["mxfp4", "fp8"], "mxfp4")
    count = config.size("num_local_experts")
    inner = config.size("intermediate_size")
    gating = Gating(config.size(config.pick("num_experts_per_tok", "experts_per_token")))
    swiglu = SwiGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7), shift=1.0)
    types = builder.layer_types("sliding_attention", 2)

    def layer(index: int, name: str) -> Layer:
        window = config.tokens("sliding_window", 128) if types[index] == "sliding_attention" else None
        attention = builder.attention(f"{name}.self_attn", window=window, sinks=True)
        router = builder.router(f"{name}.mlp.router", count, gating, bias=True)
        own = (Span(count, router.held.start, router.held.stop),)
        gate_up = Part(f"{name}.mlp.experts.gate_up_proj", 2 * inner, builder.hidden, own)
        down = Part(f"{name}.mlp.experts.down_proj", builder.hidden, inner, own)
        stack = MLP(_product(builder, gate_up, swiglu), _product(builder, down, None))
        return builder.layer(name, attention, Experts(router, builder.keep(stack)))

    return builder.decoder(layer)


def _product(builder: Builder, part: Part, swiglu: SwiGLU | None) -> PackedWeights:
    """Read this rank's experts' matrices for one product. Gate and up rows alternate in the file."""
    weights = builder.weights
    count = held(part.stack[0])
    rows = held(part.rows)

    def arrange(stored: Tensor, scratch: bool = True) -> Tensor:
        """From [experts, rows, ...] to [experts * rows, ...]."""
        if swiglu or not stored.is_contiguous():
            stored = stored.unflatten(1, (-1, 2 if swiglu else 1)).transpose(1, 2)
            return weights.contiguous(stored, scratch=scratch).flatten(0, 2)
        return stored.flatten(0, 1)

    if isinstance(weights.format(part), Mxfp4):
        matrix = weights.matrix([part]).map(lambda stored: arrange(stored.view(count, rows, -1)))
    else:  # stored transposed
        stored = weights.plain([part._replace(rows=part.columns, columns=part.rows)], lasting=False)
        matrix = Matrix(PLAIN, arrange(stored.view(count, -1, rows).mT))
    bias = builder.checkpoint.read(
        f"{part.name}_bias", (*part.stack, rows), weights.dtype, scratch=bool(swiglu)
    )
    return weights.pack(matrix, count, arrange(bias, scratch=False).view(count, rows), swiglu)
