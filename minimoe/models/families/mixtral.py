"""Mixtral: an optional window on every layer."""

from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-5, rope_theta=1e6)
    gating = Gating(config.size("num_experts_per_tok"))
    count = config.size("num_local_experts")
    inner = config.size("intermediate_size")
    window = config.tokens("sliding_window") if "sliding_window" in config else None

    def layer(index: int, name: str) -> Layer:
        attention = builder.attention(f"{name}.self_attn", window=window)
        renamed = builder.checkpoint.has(f"{name}.mlp.gate.weight")  # by transformers 5
        moe = f"{name}.mlp" if renamed else f"{name}.block_sparse_moe"
        router = builder.router(f"{moe}.gate", count, gating)
        experts = builder.experts(f"{moe}.experts", router, inner, modules=("w1", "w3", "w2"))
        return builder.layer(name, attention, experts)

    return builder.decoder(layer)
