"""The model, as the dialects see it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from minimoe.engine.limits import ContextLengthError, Limits
from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.factory import JobFactory
from minimoe.server import bounds
from minimoe.server.apis.schema import Object
from minimoe.server.errors import ApiError
from minimoe.text.tokenizer import Tokenizer

# On a thread that prepares a request, this tells whether the work is still wanted.
CLIENT_HAS_LEFT: ContextVar[Callable[[], bool]] = ContextVar("client_has_left", default=lambda: False)
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


class ServedModel(JobFactory):
    tokenizer: Tokenizer
    longest_text: int

    def __init__(
        self, names: Sequence[str], tokenizer: Tokenizer, limits: Limits, defaults: Object, variables: Any
    ) -> None:
        super().__init__(tokenizer, limits, variables)
        self.names = names
        self.name = names[0]  # the one that replies give
        self._defaults = defaults
        self.longest_text = max(bounds.TOKENIZED, limits.max_model_len)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"there is no model {name!r} here: this server runs {self.name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def params(self, fields: Object) -> SamplingParams:
        """What is None comes from the checkpoint's defaults. `max_tokens` then is all that fits."""
        given = {name: value for name, value in fields.items() if value is not None}
        if given.get("top_p") == 0:  # no token but the likeliest
            given |= {"top_p": 1, "temperature": 0}
        return SamplingParams(**{"max_tokens": None, **self._defaults, **given})

    def _after_prompt(self, tokens: int) -> None:
        if tokens > bounds.PROMPT_TOKENS:
            raise ValueError(
                f"the prompts are over the limit of {bounds.PROMPT_TOKENS} tokens: split the request"
            )
        _check_client()

    def render(self, chat: Chat, answer: StructuredOutputsParams | None, limit: int | None) -> list[int]:
        _check_client()  # a request that may be truncated is rendered many times
        return super().render(chat, answer, limit)

    def counted(self, tokenize: Callable[[int], list[int]]) -> list[int]:
        """The ids of a text that will not be run. `tokenize` takes the limit, at which it may give up."""
        with suppress(ContextLengthError):
            if len(ids := tokenize(self.longest_text)) <= self.longest_text:
                return ids
        raise ValueError(f"the text is over the limit of {self.longest_text} tokens")

    def check_spelled(self, sequences: Sequence[Sequence[int]], repeats: int = 1) -> None:
        counts = Counter(token for ids in sequences for token in ids)
        size = sum(len(self.tokenizer.token_bytes(token)) * count for token, count in counts.items())
        if size * repeats > bounds.DECODED_BYTES:
            raise ValueError(f"the reply's text would be over the limit of {bounds.DECODED_BYTES} bytes")


def _check_client() -> None:
    if CLIENT_HAS_LEFT.get()():
        raise ApiError(499, "the client has left")


def check_tool_name(name: object, where: str) -> str:
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise ValueError(
            f"{where} needs a name of up to 256 letters, digits and _ . : / -, not {name!r:.300}"
        )
    return name
