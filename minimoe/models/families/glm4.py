"""GLM-4.5 to 4.7: DeepSeek-V3's feed-forwards, after GQA with partial RoPE, or after its MLA in "lite"."""

from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.families import deepseek
from minimoe.models.mixers.attention import GQA

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}


def build(builder: Builder) -> Decoder:
    builder.config.setdefaults(**_DEFAULTS, routed_scaling_factor=1.0, partial_rotary_factor=0.5)
    return deepseek.build_v3(builder, _attention)


def build_lite(builder: Builder) -> Decoder:
    builder.config.setdefaults(**_DEFAULTS, routed_scaling_factor=1.8)
    return deepseek.build_v3(builder)


def _attention(builder: Builder, name: str) -> GQA:
    normed = builder.config.flag("use_qk_norm")
    return builder.attention(name, qk_norm="head" if normed else None, output_bias=False, partial_rope=True)
