"""Qwen3-MoE: norms on each query and key head, and dense layers among the expert ones."""

from minimoe.checkpoint.config import Config
from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer


def is_dense(config: Config, index: int) -> bool:
    sparse_step = config.size("decoder_sparse_step", 1)
    return index in config.items("mlp_only_layers", int) or (index + 1) % sparse_step != 0


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-6)
    gating = Gating(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob"))
    count = config.size(config.pick("num_experts", "num_local_experts"))
    windowed = config.flag("use_sliding_window") and "sliding_window" in config
    window = config.tokens("sliding_window") if windowed else None

    def layer(index: int, name: str) -> Layer:
        attention = builder.attention(f"{name}.self_attn", qk_norm="head", window=window)
        if is_dense(config, index):
            return builder.layer(
                name, attention, builder.dense(f"{name}.mlp", config.size("intermediate_size"))
            )
        router = builder.router(f"{name}.mlp.gate", count, gating)
        experts = builder.experts(f"{name}.mlp.experts", router, config.size("moe_intermediate_size"))
        return builder.layer(name, attention, experts)

    return builder.decoder(layer)
