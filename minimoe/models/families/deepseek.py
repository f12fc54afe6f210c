"""DeepSeek-V2 and V3: MLA, routers with groups of experts, shared experts, and dense first layers."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from minimoe.checkpoint.formats.source import Part
from minimoe.checkpoint.spans import held
from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.families import mtp
from minimoe.models.layer import Layer, Mixer
from minimoe.models.mixers.attention import MLA
from minimoe.models.parts import Norm

_INNER_EPS = 1e-6  # of the norms inside attention, whatever rms_norm_eps says


def _attention(builder: Builder, name: str) -> MLA:
    config = builder.config
    weights = builder.weights
    own = builder.split.heads(config.size("num_attention_heads"))
    heads = held(own)
    latent = config.size("kv_lora_rank")
    unrotated = config.size("qk_nope_head_dim")
    rotary = config.size("qk_rope_head_dim")
    value = config.size("v_head_dim")
    q_rank = config.size("q_lora_rank", 0, least=0)
    if rotary % 2:
        raise config.error("qk_rope_head_dim", "RoPE needs an even size")
    rope = builder.rope(rotary)

    def unpaired(blocks: int, before: int) -> Tensor:
        """Order blocks of rows that end in rotary ones. The file pairs neighbours, the kernel halves."""
        rows = torch.arange(blocks * (before + rotary)).view(blocks, -1)
        if config.flag("rope_interleave", True):
            rows = torch.cat([rows[:, :before], rows[:, before::2], rows[:, before + 1 :: 2]], 1)
        return rows.flatten()

    def norm(module: str, size: int) -> Norm:
        return Norm(weights.vector(f"{name}.{module}.weight", size), _INNER_EPS)

    q_up = None
    q = Part(f"{name}.q_proj.weight", own * (unrotated + rotary), builder.hidden)
    q_order = unpaired(heads, unrotated)
    if q_rank:
        up = Part(f"{name}.q_b_proj.weight", q.rows, q_rank)
        q_up = norm("q_a_layernorm", q_rank), builder.linear([up], order=q_order)
        q = Part(f"{name}.q_a_proj.weight", q_rank, builder.hidden)
        q_order = torch.arange(q_rank)
    kv = Part(f"{name}.kv_a_proj_with_mqa.weight", latent + rotary, builder.hidden)
    bias = None
    if config.flag("attention_bias"):  # a full-rank query has none even so
        bias = weights.bias([q, kv]) if q_rank else torch.nn.functional.pad(weights.bias([kv]), (q.height, 0))

    kv_up = weights.plain(
        [Part(f"{name}.kv_b_proj.weight", own * (unrotated + value), latent)], lasting=False
    )
    key_up, value_up = kv_up.view(heads, -1, latent).split([unrotated, value], 1)
    return MLA(
        down=builder.linear([q, kv], bias, torch.cat([q_order, q.height + unpaired(1, latent)])),
        q_up=q_up,
        latent_norm=norm("kv_a_layernorm", latent),
        key_up=weights.contiguous(key_up.mT),
        value_up=weights.contiguous(value_up),
        out=builder.output(f"{name}.o_proj", own * value, bias=bias is not None),
        cos_sin=rope.cos_sin,
        scale=(unrotated + rotary) ** -0.5 * rope.softmax_factor,
        cache_scale=weights.cache_scale(name, "k"),
        invariant=weights.invariant,
    )


def build_v2(builder: Builder) -> Decoder:
    config = builder.config
    config.choice("scoring_func", ["softmax"], "softmax")
    config.choice("norm_topk_prob", [False], False)  # no release sets it, and engines disagree on its meaning
    gating = Gating(
        config.size("num_experts_per_tok"), renormalize=False, scale=config.number("routed_scaling_factor", 1)
    )
    if config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") != "greedy":
        gating = replace(gating, groups=config.size("n_group"), top_groups=config.size("topk_group"))
    return _build(builder, gating, _attention)


def build_v3(builder: Builder, attention: Callable[[Builder, str], Mixer] = _attention) -> Decoder:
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
    return _build(builder, gating, attention)


def _build(builder: Builder, gating: Gating, attention: Callable[[Builder, str], Mixer]) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-6)
    config.choice("moe_layer_freq", [1], 1)
    config.choice("mlp_bias", [False], False)
    count = config.size("n_routed_experts")
    inner = config.size("moe_intermediate_size")
    if count % gating.groups or count // gating.groups < gating.group_top:
        raise config.error(
            "n_group", f"it must divide the {count} experts into groups of {gating.group_top} or more"
        )
    if gating.top_groups > gating.groups:
        raise config.error("topk_group", f"there are only {gating.groups} groups")
    gating = replace(gating, shared=config.size("n_shared_experts", 0, least=0))
    dense_layers = config.size("first_k_dense_replace", 0, least=0)
    default = ["dense" if index < dense_layers else "sparse" for index in range(builder.depth)]
    types = config.each_layer("mlp_layer_types", ["dense", "sparse"], default)

    def layer(index: int, name: str) -> Layer:
        mixer = attention(builder, f"{name}.self_attn")
        mlp = f"{name}.mlp"
        if index < builder.depth and types[index] == "dense":
            return builder.layer(name, mixer, builder.dense(mlp, config.size("intermediate_size")))
        bias = None
        if gating.scoring == "sigmoid":
            bias = builder.weights.vector(f"{mlp}.gate.e_score_correction_bias", count, torch.float32)
        router = builder.router(f"{mlp}.gate", count, replace(gating, bias=bias))
        experts = builder.experts(f"{mlp}.experts", router, inner, shared=f"{mlp}.shared_experts")
        return builder.layer(name, mixer, experts)

    model = builder.decoder(layer)
    if not builder.predictors:
        return model
    return mtp.with_predictor(builder, model, mtp.after_last_layer(builder), layer)
