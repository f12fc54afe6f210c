"""GraniteMoE: stacked experts, and a multiplier on embeddings, attention, residuals and logits."""

from minimoe.kernels.types import Gating
from minimoe.models.attention import GQA
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import Experts


def build(builder: Builder) -> Decoder:
    config, pick = builder.config, builder.checkpoint.pick
    config.setdefaults(rms_norm_eps=1e-6)
    gating = Gating(config.size("num_experts_per_tok"))

    def layer(index: int, name: str) -> tuple[GQA, Experts]:
        attention = builder.attention(f"{name}.self_attn", scale=config.number("attention_multiplier", 1))
        moe = f"{name}.block_sparse_moe"
        gate = pick(f"{moe}.router.layer.weight", f"{moe}.router.weight").removesuffix(".weight")
        router = builder.router(gate, config.size("num_local_experts"), gating)
        stacks = (
            pick(f"{moe}.input_linear.weight", f"{moe}.experts.gate_up_proj"),
            pick(f"{moe}.output_linear.weight", f"{moe}.experts.down_proj"),
        )
        return attention, builder.experts(moe, router, config.size("intermediate_size"), fused=stacks)

    return builder.decoder(
        layer,
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logits_scale=1 / config.number("logits_scaling", 1),
    )
