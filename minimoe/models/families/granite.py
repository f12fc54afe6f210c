"""GraniteMoE: stacked experts, and a multiplier on embeddings, attention, residuals and logits."""

from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer


def build(builder: Builder) -> Decoder:
    config = builder.config
    pick = builder.checkpoint.pick
    config.setdefaults(rms_norm_eps=1e-6)
    gating = Gating(config.size("num_experts_per_tok"))

    def layer(index: int, name: str) -> Layer:
        attention = builder.attention(f"{name}.self_attn", scale=config.number("attention_multiplier", 1))
        moe = f"{name}.block_sparse_moe"
        gate = pick(f"{moe}.router.layer.weight", f"{moe}.router.weight").removesuffix(".weight")
        router = builder.router(gate, config.size("num_local_experts"), gating)
        stacks = (
            pick(f"{moe}.input_linear.weight", f"{moe}.experts.gate_up_proj"),
            pick(f"{moe}.output_linear.weight", f"{moe}.experts.down_proj"),
        )
        experts = builder.experts(f"{moe}.experts", router, config.size("intermediate_size"), fused=stacks)
        return builder.layer(name, attention, experts, scale=config.number("residual_multiplier", 1))

    return builder.decoder(
        layer,
        embedding_scale=config.number("embedding_multiplier", 1),
        logits_scale=1 / config.number("logits_scaling", 1),
    )
