"""Where a model's weights, tokenizer, chat template and defaults come from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from minimoe.checkpoint.files import CheckpointError, read_json, resolve
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.text.tokenizer import Tokenizer

_RECOMMENDED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSource:
    """By default, all from `model`: a folder or a Hub name."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # a file, or the template itself
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: str | None = "auto"  # a folder or Hub name that holds one; "auto": the model's
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def folder(self) -> Path:
        """With the small files alone, since what is quick to fail comes before the weights."""
        return resolve(self.model, weights=False, revision=self.revision, cache=self.download_dir)

    def for_engine(self, options: EngineOptions) -> str:
        """What an engine is given. A plain name is left to it, and each of its ranks, to fetch."""
        if self.revision is None and self.download_dir is None:
            return self.model
        found = resolve(
            self.model, check=lambda _: self.check(options), revision=self.revision, cache=self.download_dir
        )
        return str(found)

    def check(self, options: EngineOptions) -> None:
        """Without this first, transformers would trip over a bad config and blame the tokenizer."""
        from minimoe.models.loader import check_config  # imports torch

        check_config(self.folder, overrides=options.hf_overrides)

    def load_tokenizer(self) -> Tokenizer:
        folder = self.folder
        if self.tokenizer not in (None, self.model) or self.tokenizer_revision:
            folder = resolve(
                self.tokenizer or self.model,
                weights=False,
                revision=self.tokenizer_revision,
                cache=self.download_dir,
                needs="tokenizer.json",
            )
        return Tokenizer(folder, self.chat_template and read_template(self.chat_template))

    def sampling_defaults(self) -> dict[str, Any]:
        """The `SamplingParams` fields that `generation_config.json` sets, for when the user does not."""
        overrides = self.override_generation_config
        if unknown := overrides.keys() - set(_RECOMMENDED):
            raise ValueError(
                f"override_generation_config takes {', '.join(_RECOMMENDED)}, not {min(unknown)}"
            )
        SamplingParams(**overrides)
        if self.generation_config is None:
            return dict(overrides)
        folder = self.folder
        if self.generation_config != "auto":
            folder = resolve(self.generation_config, weights=False, needs="generation_config.json")
        return {**recommended_sampling(folder), **overrides}


def recommended_sampling(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    defaults = {name: config[name] for name in _RECOMMENDED if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return defaults


def read_template(template: str) -> str:
    """The text of a chat template that is given as that, or as a file's name."""
    if "{{" in template or "{%" in template:
        return template
    try:
        data = Path(template).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ValueError(f"chat_template is no Jinja text, and cannot be read as a file: {error}") from None
