"""The sampling settings that a checkpoint recommends."""

from pathlib import Path
from typing import Any

from minimoe.checkpoint.files import CheckpointError, read_json
from minimoe.engine.params import SamplingParams

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(folder: str | Path) -> dict[str, Any]:
    """The `SamplingParams` fields that `generation_config.json` sets, for when the user does not."""
    path = Path(folder) / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    defaults = {name: config[name] for name in SAMPLING_DEFAULTS if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return defaults
