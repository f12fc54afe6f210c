"""The option `speculative_config`, in vLLM's words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from minimoe.engine.params import check_integer

_MOST_DRAFTS = 7  # attention's decoding kernels take rows of up to eight tokens
_LONGEST_LOOKUP = 32  # each length costs every token an entry in the index
_MTP_NAMES = ("mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "qwen3_next_mtp", "qwen3_5_mtp")


class SpeculativeConfig(NamedTuple):
    method: str = ""  # "mtp" or "ngram"; empty for plain decoding
    num_speculative_tokens: int = 3
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5


def parse_speculation(given: Mapping[str, Any] | None) -> SpeculativeConfig:
    """A bad value raises `ValueError`."""
    default = SpeculativeConfig()
    if given is None:
        return default
    if not isinstance(given, Mapping):
        raise ValueError(f'speculative_config must be a dict such as {{"method": "ngram"}}, not {given!r}')
    values = {key: value for key, value in given.items() if value is not None}
    name = values.pop("method", None)
    if name != "ngram" and name not in _MTP_NAMES:
        raise ValueError(f'speculative_config\'s method must be "mtp" or "ngram", not {name!r}')
    keys = default._fields if name == "ngram" else default._fields[:2]
    for key, value in values.items():
        if key not in keys:
            raise ValueError(f"speculative_config takes {', '.join(keys)} for {name}, and no {key!r}")
        most = _MOST_DRAFTS if key == "num_speculative_tokens" else _LONGEST_LOOKUP
        check_integer(f"speculative_config's {key}", value, 1, most)
        values[key] = int(value)
    shortest = values.setdefault(
        "prompt_lookup_min", min(default.prompt_lookup_min, values.get("prompt_lookup_max", _LONGEST_LOOKUP))
    )
    longest = values.setdefault("prompt_lookup_max", max(default.prompt_lookup_max, shortest))
    if shortest > longest:
        raise ValueError(f"speculative_config's prompt_lookup_min is {shortest}, above its prompt_lookup_max")
    return SpeculativeConfig("ngram" if name == "ngram" else "mtp", **values)
