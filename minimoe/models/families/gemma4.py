"""Gemma 4: window layers and wider global ones, a dense MLP beside the experts, and a norm after each."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.checkpoint.config import Config
from minimoe.kernels.types import Gating
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import MLP, Experts
from minimoe.models.layer import Ending, Layer
from minimoe.models.mixers.attention import GQA
from minimoe.models.parts import Norm

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_LAYER_KEYS = ("head_dim", "num_key_value_heads")  # what `per_layer_config` may vary


@dataclass(frozen=True)
class GemmaLayer(Layer):
    """`scale` multiplies the whole residual here, once both branches are added."""

    feed_forward: Experts
    mixed_norm: Tensor  # [hidden], on the mixer's result
    dense_norm: Norm
    dense: MLP
    branch_norms: Tensor  # [3, hidden]: on the experts' result, on the dense one's, and on their sum

    def __call__(
        self, x: Tensor, residual: Tensor, cache: Tensor, plan: Any, live: Tensor, wanted: Tensor | None
    ) -> Ending:
        x = self.sum(self.mixer(x, cache, plan))
        x, residual = kernels.add_rms_norm(
            x, residual, *self.dense_norm, pre_norm=self.mixed_norm, prefetch=True
        )
        dense = self.sum(self.dense(x))  # [tokens, hidden]
        x, _, weights, order = kernels.add_norm_route(
            residual,
            None,
            *self.feed_forward_norm,
            self.feed_forward.router,
            live=live,
            wanted=wanted,
            prefetch=True,
        )
        choices = self.feed_forward(x, weights, order)
        join = partial(kernels.join_branches, scale=self.scale, prefetch=True)
        rest = dense, residual, self.branch_norms
        if self.communicator:
            return partial(join, self.sum(kernels.unpermute(*choices)), None, None, *rest)
        return partial(join, *choices, *rest)


def build(builder: Builder) -> Decoder:
    config = builder.config
    config.setdefaults(
        rms_norm_eps=1e-6,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        rope_parameters=_ROPES,
    )
    config.choice("enable_moe_block", [True])
    config.choice("hidden_size_per_layer_input", [0])
    config.choice("num_kv_shared_layers", [0], 0)
    config.choice("use_bidirectional_attention", ["vision"], "vision")
    builder.checkpoint.skip(r"model\.(vision_tower|embed_vision|audio_tower|embed_audio)\..*")
    types = builder.layer_types("sliding_attention", 6)
    cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None

    def layer(index: int, name: str) -> Layer:
        norms = builder.checkpoint.empty((3, builder.hidden), builder.weights.dtype)
        names = [f"{name}.post_feedforward_layernorm{end}.weight" for end in ("_2", "_1", "")]
        builder.checkpoint.fill(norms, [(norm, (builder.hidden,)) for norm in names])
        scalar = builder.weights.vector(f"{name}.layer_scalar", 1, torch.float32)
        return GemmaLayer(
            norm=builder.norm(f"{name}.input_layernorm"),
            mixer=_attention(builder, f"{name}.self_attn", index, types[index]),
            feed_forward_norm=builder.norm(f"{name}.pre_feedforward_layernorm_2", dtype=torch.float32),
            feed_forward=_experts(builder, name),
            scale=1.0 if scalar.is_meta else scalar.item(),
            communicator=builder.split.communicator,
            mixed_norm=builder.norm(f"{name}.post_attention_layernorm").weight,
            dense_norm=builder.norm(f"{name}.pre_feedforward_layernorm"),
            dense=builder.dense(f"{name}.mlp", config.size("intermediate_size")),
            branch_norms=norms,
        )

    return builder.decoder(layer, embedding_scale=builder.hidden**0.5, logits_cap=cap)


def _attention(builder: Builder, name: str, index: int, layer_type: str) -> GQA:
    config = builder.config
    full = layer_type == "full_attention"
    keys_are_values = full and config.flag("attention_k_eq_v")
    attention = builder.attention(
        name,
        window=None if full else config.tokens("sliding_window", 512),
        scale=1.0,
        qk_norm="head",
        keys_are_values=keys_are_values,
        partial_rope=True,
        layer_type=layer_type,
        config=_layer_config(config, index, full, keys_are_values),
    )
    return replace(attention, norm_values=True)


def _layer_config(config: Config, index: int, full: bool, keys_are_values: bool) -> Config:
    """The published config has keys for the global layers' heads. Newer ones list each such layer."""
    sizes = {}
    if "per_layer_config" in config:
        for number, own in config.sections("per_layer_config").items():
            if not number.isdecimal() or not set(own) <= set(_LAYER_KEYS):
                raise config.error("per_layer_config", f"a layer may set only {' and '.join(_LAYER_KEYS)}")
            if int(number) == index:
                sizes = {key: own.size(key) for key in own}
    elif full:
        sizes["head_dim"] = config.size("global_head_dim", 512)
        if keys_are_values and "num_global_key_value_heads" in config:
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return config.overridden(sizes)


def _experts(builder: Builder, name: str) -> Experts:
    config = builder.config
    count = config.size("num_experts")
    scales = builder.weights.vector(f"{name}.router.per_expert_scale", count, torch.float32)
    gating = Gating(config.size("top_k_experts"), expert_scales=scales)
    norm = builder.weights.vector(f"{name}.router.scale", builder.hidden, torch.float32)
    if not norm.is_meta:
        norm *= builder.hidden**-0.5
    router = replace(builder.router(f"{name}.router.proj", count, gating), norm=norm)
    return builder.experts(f"{name}.experts", router, config.size("moe_intermediate_size"))
