"""DeepSeek-V2 and V3: latent attention, grouped routers, shared experts, and dense first layers."""

from dataclasses import replace

import torch
from torch import Tensor

from minimoe.checkpoint.spans import Dim, held
from minimoe.kernels.types import Gating
from minimoe.models.attention import MLA
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import Dense, Experts
from minimoe.models.parts import Norm
from minimoe.models.weights import FP8_BLOCK

_INNER_EPS = 1e-6  # of the norms inside attention, whatever rms_norm_eps says


def build_v2(builder: Builder) -> Decoder:
    config = builder.config
    config.choice("scoring_func", ["softmax"], "softmax")
    config.choice("norm_topk_prob", [False], False)  # no release sets it, and engines disagree on its meaning
    gating = Gating(
        config.size("num_experts_per_tok"), renormalize=False, scale=config.number("routed_scaling_factor", 1)
    )
    if config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") != "greedy":
        gating = replace(gating, groups=config.size("n_group"), top_groups=config.size("topk_group"))
    return _build(builder, gating)


def build_v3(builder: Builder) -> Decoder:
    config = builder.config
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    gating = Gating(
        config.size("num_experts_per_tok"),
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob", True),
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        group_top=2,
        scale=config.number("routed_scaling_factor", 2.5),
    )
    return _build(builder, gating)


def _build(builder: Builder, gating: Gating) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-6)
    config.choice("moe_layer_freq", [1], 1)
    config.choice("mlp_bias", [False], False)
    count, inner = config.size("n_routed_experts"), config.size("moe_intermediate_size")
    if count % gating.groups or count // gating.groups < gating.group_top:
        raise config.error(
            "n_group", f"it must divide the {count} experts into groups of {gating.group_top} or more"
        )
    if gating.top_groups > gating.groups:
        raise config.error("topk_group", f"there are only {gating.groups} groups")
    gating = replace(gating, shared=config.size("n_shared_experts", 0, least=0))

    def layer(index: int, name: str) -> tuple[MLA, Dense | Experts]:
        attention, mlp = _attention(builder, f"{name}.self_attn"), f"{name}.mlp"
        if index < config.size("first_k_dense_replace", 0, least=0):
            return attention, builder.dense(mlp, config.size("intermediate_size"))
        bias = None
        if gating.scoring == "sigmoid":
            bias = builder.weights.vector(f"{mlp}.gate.e_score_correction_bias", count, torch.float32)
        router = builder.router(f"{mlp}.gate", count, replace(gating, bias=bias))
        return attention, builder.experts(f"{mlp}.experts", router, inner, shared=f"{mlp}.shared_experts")

    return builder.decoder(layer)


def _attention(builder: Builder, name: str) -> MLA:
    config, weights, hidden = builder.config, builder.weights, builder.hidden
    own = builder.split.heads(config.size("num_attention_heads"))
    heads, latent = held(own), config.size("kv_lora_rank")
    unrotated, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    value, q_rank = config.size("v_head_dim"), config.optional_size("q_lora_rank")
    if rotary % 2:
        raise config.error("qk_rope_head_dim", "RoPE needs an even size")
    if weights.quantization == "fp8" and any(size % rotary for size in (FP8_BLOCK, unrotated, latent)):
        raise config.error("qk_rope_head_dim", "a head's rotary rows must lie within one FP8 block")
    head = unrotated + rotary
    rope, cos_sin = builder.rope(rotary)

    def unpair(rows: Tensor, blocks: int = 1) -> None:
        """RoPE turns neighbours here, and halves in the kernel: reorder the end of each block of rows."""
        if config.flag("rope_interleave", True):
            ends = rows.view(blocks, len(rows) // blocks, -1)[:, -rotary:]
            pairs = ends.new_empty(ends.shape)
            weights.copy(pairs, ends)
            weights.copy(ends.unflatten(1, (2, -1)), pairs.unflatten(1, (-1, 2)).transpose(1, 2))

    def norm(module: str, size: int) -> Norm:
        return Norm(weights.vector(f"{name}.{module}.weight", size), _INNER_EPS)

    q_down: dict[str, Dim] = {f"{name}.q_a_proj": q_rank} if q_rank else {f"{name}.q_proj": own * head}
    kv_down: dict[str, Dim] = {f"{name}.kv_a_proj_with_mqa": latent + rotary}
    down = weights.projection(q_down | kv_down, hidden)
    unpair(down.values)
    q_up = None
    if q_rank:
        up = weights.projection({f"{name}.q_b_proj": own * head}, q_rank)
        unpair(up.values, heads)
        q_up = norm("q_a_layernorm", q_rank), weights.linear(up)
    else:
        unpair(down.values[: heads * head], heads)

    bias = None
    if config.flag("attention_bias"):  # a full-rank query has none even so
        stored = weights.bias(q_down | kv_down if q_rank else kv_down)
        bias = torch.nn.functional.pad(stored, (len(down.values) - len(stored), 0))
        unpair(bias)

    kv_up = weights.dequantized(f"{name}.kv_b_proj.weight", own * (unrotated + value), latent)
    key_up, value_up = kv_up.view(heads, -1, latent).split([unrotated, value], 1)
    return MLA(
        down=weights.linear(down, bias),
        q_up=q_up,
        latent_norm=norm("kv_a_layernorm", latent),
        key_up=key_up,
        value_up=value_up,
        out=builder.output(f"{name}.o_proj", own * value, bias=bias is not None),
        cos_sin=cos_sin,
        scale=head**-0.5 * rope.softmax_factor,
    )
