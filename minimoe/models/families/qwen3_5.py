"""Qwen3.5, Qwen3.6 and Qwen3-Next: Gated DeltaNet in most layers, gated attention, a gated shared expert."""

import torch

from minimoe.checkpoint.formats.source import Part
from minimoe.checkpoint.spans import Span, held
from minimoe.kernels.types import DeltaNet, Gating
from minimoe.models.builder import Builder, interleaved
from minimoe.models.decoder import Decoder
from minimoe.models.families import mtp
from minimoe.models.families.qwen3 import is_dense
from minimoe.models.layer import Layer, Mixer
from minimoe.models.mixers.delta import GatedDelta


def build(builder: Builder) -> Decoder:
    builder.config.choice("norm_topk_prob", [True], True)
    return _build(builder, fused=False)


def build_next(builder: Builder) -> Decoder:
    return _build(builder, fused=True)


def _build(builder: Builder, *, fused: bool) -> Decoder:
    config = builder.config
    config.setdefaults(rms_norm_eps=1e-6, head_dim=256, partial_rotary_factor=0.25)
    config.choice("attn_output_gate", [True], True)
    for key in "hidden_act", "output_gate_type":  # of DeltaNet's convolution, and of its norm's gate
        config.choice(key, ["silu", "swish"], "silu")
    builder.norms_less_one = True
    builder.checkpoint.skip(r"(model\.)?(visual|mtp)\..*")
    types = builder.layer_types("linear_attention", config.size("full_attention_interval", 4))
    if "full_attention" not in types:
        raise config.error("layer_types", "at least one layer must have attention")
    k = config.size("num_experts_per_tok")
    gating = Gating(k, renormalize=config.flag("norm_topk_prob", True), shared=1, gated_shared=True)
    count = config.size("num_experts")

    def layer(index: int, name: str) -> Layer:
        mixer: Mixer
        if index < builder.depth and types[index] == "linear_attention":
            mixer = _gated_delta(builder, f"{name}.linear_attn", fused)
        else:
            mixer = builder.attention(f"{name}.self_attn", qk_norm="head", gated=True, partial_rope=True)
        mlp = f"{name}.mlp"
        if index < builder.depth and is_dense(config, index):
            return builder.layer(name, mixer, builder.dense(mlp, config.size("intermediate_size")))
        experts = builder.experts(
            f"{mlp}.experts",
            builder.router(f"{mlp}.gate", count, gating, shared_gate=f"{mlp}.shared_expert_gate"),
            config.size("moe_intermediate_size"),
            shared=f"{mlp}.shared_expert",
            shared_inner=config.size("shared_expert_intermediate_size"),
        )
        return builder.layer(name, mixer, experts)

    return mtp.with_predictor(builder, builder.decoder(layer), mtp.QWEN, layer)


def _gated_delta(builder: Builder, name: str, fused: bool) -> GatedDelta:
    """`fused` projections are stored key head by key head, each with its value heads."""
    config = builder.config
    weights = builder.weights
    keys = builder.split.heads(config.size("linear_num_key_heads"), "DeltaNet key heads")
    ratio, rest = divmod(config.size("linear_num_value_heads"), keys.whole)
    if rest:
        raise config.error("linear_num_value_heads", f"it must be a multiple of the {keys.whole} key heads")
    values = keys * ratio
    key_dim = config.size("linear_key_head_dim")
    value_dim = config.size("linear_value_head_dim")
    channels = Span.joined(keys * key_dim, keys * key_dim, values * value_dim)  # queries, keys and values

    def part(module: str, rows: Span) -> Part:
        return Part(f"{name}.in_proj_{module}.weight", rows, builder.hidden)

    if fused:
        sizes = key_dim, key_dim, ratio * value_dim, ratio * value_dim
        order = torch.cat(interleaved(held(keys), *sizes))
        qkvz = builder.linear([part("qkvz", keys * sum(sizes))], order=order)
        stored = weights.plain([part("ba", values * 2)])
        gates = weights.reorder(stored, torch.cat(interleaved(held(keys), ratio, ratio)))
    else:
        qkvz = builder.linear([*(part("qkv", rows) for rows in channels), part("z", values * value_dim)])
        gates = weights.plain([part("b", values), part("a", values)])

    taps = config.size("linear_conv_kernel_dim")
    conv = builder.checkpoint.empty((sum(map(held, channels)), taps), weights.dtype)
    builder.checkpoint.fill(conv, [(f"{name}.conv1d.weight", (rows, 1, taps)) for rows in channels])
    net = DeltaNet(
        key_heads=held(keys),
        value_heads=held(values),
        key_dim=key_dim,
        value_dim=value_dim,
        conv=weights.contiguous(conv.T),
        gates=gates,
        a_log=weights.vector(f"{name}.A_log", values, torch.float32),
        dt_bias=weights.vector(f"{name}.dt_bias", values, torch.float32),
        norm=weights.vector(f"{name}.norm.weight", value_dim, torch.float32),  # this one is stored whole
        eps=config.number("rms_norm_eps"),
    )
    return GatedDelta(qkvz, net, builder.output(f"{name}.out_proj", values * value_dim), weights.invariant)
