"""Qwen3-MoE: norms on each query and key head, and dense layers among the expert ones."""

from minimoe.kernels.types import Gating
from minimoe.models.attention import GQA
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import Dense, Experts


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-6)
    gating = Gating(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob"))
    count = config.size(config.pick("num_experts", "num_local_experts"))
    window = config.optional_size("sliding_window") if config.flag("use_sliding_window") else None
    dense_layers, sparse_step = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)

    def layer(index: int, name: str) -> tuple[GQA, Dense | Experts]:
        attention = builder.attention(f"{name}.self_attn", qk_norm="head", window=window)
        if index in dense_layers or (index + 1) % sparse_step:
            return attention, builder.dense(f"{name}.mlp", config.size("intermediate_size"))
        router = builder.router(f"{name}.mlp.gate", count, gating)
        return attention, builder.experts(f"{name}.mlp.experts", router, config.size("moe_intermediate_size"))

    return builder.decoder(layer)
