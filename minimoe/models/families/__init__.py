"""One function for each `model_type`, from a config and a checkpoint to a decoder."""

from collections.abc import Callable

from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.families import deepseek, gpt_oss, granite, mixtral, olmoe, qwen3

FAMILIES: dict[str, Callable[[Builder], Decoder]] = {
    "deepseek_v2": deepseek.build_v2,
    "deepseek_v3": deepseek.build_v3,
    "gpt_oss": gpt_oss.build,
    "granitemoe": granite.build,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen3_moe": qwen3.build,
}
