"""OLMoE: norms over the whole query and key projections, and optional clipping."""

from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-5)
    gating = Gating(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob"))
    count = config.size(config.pick("num_experts", "num_local_experts"))
    clip = config.number("clip_qkv") if "clip_qkv" in config else None

    def layer(index: int, name: str) -> Layer:
        attention = builder.attention(f"{name}.self_attn", qk_norm="projection", clip=clip)
        router = builder.router(f"{name}.mlp.gate", count, gating)
        experts = builder.experts(f"{name}.mlp.experts", router, config.size("intermediate_size"))
        return builder.layer(name, attention, experts)

    return builder.decoder(layer)
