"""From options as `LLM` and the command line take them to a model's source and the engine's options."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from minimoe.checkpoint.files import read_json
from minimoe.compat.table import IDLE_OFFLINE, NOT_NEEDED, REFUSED, by_name
from minimoe.engine.options import EngineOptions
from minimoe.jobs.source import ModelSource

_log = logging.getLogger("minimoe")
_REFUSED = by_name(REFUSED)
_NOT_NEEDED = by_name(NOT_NEEDED)
_CACHE_DTYPES = {"bfloat16": "auto", "fp8_e4m3": "fp8"}
_DTYPES = {"bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_FLOAT16 = ("float16", "half", "fp16")
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def translate(options: Mapping[str, Any]) -> tuple[ModelSource, EngineOptions]:
    """None counts as absent. One line of the log names the options that are not needed."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    given |= {name: spell(given[name]) for name, spell in _SPELLINGS.items() if name in given}
    if rope := {name: given.pop(name) for name in ("rope_scaling", "rope_theta") if name in given}:
        given["hf_overrides"] = {**given.get("hf_overrides", {}), **rope}
    if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
        given["batch_invariant"] = True
    quantization = given.pop("quantization", None)
    source = ModelSource(**_take(ModelSource, given))
    engine_options = EngineOptions(**_take(EngineOptions, given))
    needless = screen(given)
    if quantization:
        _require_quantized(source, quantization)
    if source.revision and os.path.isdir(source.model):
        needless.append("revision (the model is a folder)")
    if needless:
        _log.info("Accepted, but not needed by minimoe: %s", ", ".join(needless))
    return source, engine_options


def screen(options: Mapping[str, Any]) -> list[str]:
    """Raise for an option that is unknown or refused, and return the names of the rest."""
    for name, value in options.items():
        if row := _REFUSED.get(name):
            if value and not all(
                each in row.harmless for each in (value if isinstance(value, dict) else [value])
            ):
                shown = "" if name == "hf_token" else f"={value!r:.80}"
                raise ValueError(f"{name}{shown} is not supported. {row.note}.")
        elif name not in _NOT_NEEDED and name not in IDLE_OFFLINE:
            raise TypeError(f"there is no option {name!r}: docs/vllm.md lists those of vLLM that are known")
    return list(options)


def _require_quantized(source: ModelSource, quantization: str) -> None:
    """vLLM has several names for each format, and given a plain checkpoint it quantises that."""
    config = read_json(source.folder / "config.json")
    stated = any(part.get("quantization_config") for part in (config, config.get("text_config") or {}))
    if not stated and not (source.folder / "hf_quant_config.json").is_file():
        raise ValueError(
            f"quantization={quantization!r} needs a checkpoint that is stored so, and {source.model} is not: "
            "minimoe does not quantise while it loads"
        )


def _take(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given.pop(field.name) for field in fields(kind) if field.name in given}


def _dtype(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.").lower()
    if name in _FLOAT16:
        _log.warning(
            "Warning: dtype %s runs as bfloat16, the only 16-bit type that minimoe computes in", name
        )
        return "bfloat16"
    return _DTYPES.get(name, name)


def _length(length: object) -> object:
    """What this cannot read is left for `EngineOptions` to refuse."""
    if length in ("auto", "-1", -1):
        return None
    found = (
        re.fullmatch(r"(\d+|\d+\.\d+(?=\D))([kKmM]?)", length.strip()) if isinstance(length, str) else None
    )
    return round(float(found[1]) * _MULTIPLES[found[2]]) if found else length


_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "device": str,
    "dtype": _dtype,
    "kv_cache_dtype": lambda name: _CACHE_DTYPES.get(str(name), name),
    "generation_config": lambda place: None if place == "vllm" else place,
    **dict.fromkeys(("max_model_len", "max_num_batched_tokens", "kv_cache_tokens"), _length),
}
