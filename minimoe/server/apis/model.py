"""The model, as the dialects see it."""

from collections.abc import Mapping, Sequence
from typing import Any

from minimoe.engine.limits import Limits
from minimoe.jobs.factory import JobFactory
from minimoe.server.errors import ApiError
from minimoe.text.tokenizer import Tokenizer


class ServedModel(JobFactory):
    tokenizer: Tokenizer
    aliases: Sequence[str] = ()  # further names that a request may use

    def __init__(self, name: str, tokenizer: Tokenizer, limits: Limits, defaults: Mapping[str, Any]) -> None:
        super().__init__(tokenizer, limits)
        self.name = name
        self.defaults = defaults  # of `SamplingParams`

    def check_name(self, name: str | None) -> None:
        if name and name != self.name and name not in self.aliases:
            message = f"there is no model {name!r} here: this server runs {self.name!r}"
            raise ApiError(404, message, "model_not_found", "model")
