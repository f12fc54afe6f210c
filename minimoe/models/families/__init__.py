"""One function for each `model_type`, from a config and a checkpoint to a decoder."""

from collections.abc import Callable

from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.families import deepseek, gemma4, glm4, gpt_oss, granite, mixtral, olmoe, qwen3, qwen3_5

FAMILIES: dict[str, Callable[[Builder], Decoder]] = {
    "deepseek_v2": deepseek.build_v2,
    "deepseek_v3": deepseek.build_v3,
    "gemma4": gemma4.build,
    "gemma4_text": gemma4.build,
    "glm4_moe": glm4.build,
    "glm4_moe_lite": glm4.build_lite,
    "gpt_oss": gpt_oss.build,
    "granitemoe": granite.build,
    "kimi_k2": deepseek.build_v3,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen3_5_moe": qwen3_5.build,
    "qwen3_5_moe_text": qwen3_5.build,
    "qwen3_moe": qwen3.build,
    "qwen3_next": qwen3_5.build_next,
}
