"""Prompts and sampling settings, as vLLM's programs write them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from typing import Any, NotRequired, TypedDict, TypeGuard

from minimoe.engine import params


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only comes back in the result
    cache_salt: NotRequired[str]


PromptType = str | list[int] | Mapping[str, Any]


class RequestOutputKind(Enum):
    """What each result of `AsyncLLMEngine.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams(params.SamplingParams):
    """How to choose tokens and when to stop. A bad value raises `ValueError`; a bad edit does at its use."""

    spaces_between_special_tokens: bool = True  # not needed: the text is always the tokens' own
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    __hash__ = params.SamplingParams.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output_kind, RequestOutputKind):
            raise ValueError(f"output_kind must be a RequestOutputKind, not {self.output_kind!r}")


def is_token_ids(prompt: object) -> TypeGuard[list[int]]:
    """Whether a list is one prompt's ids, and not a list of prompts or messages."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Integral)


def read_prompt(prompt: object) -> tuple[str | list[int], Mapping[str, Any]]:
    """The text or the token ids, and whatever else came with them."""
    if isinstance(prompt, str) or is_token_ids(prompt):
        return prompt, {}
    if isinstance(prompt, Mapping):
        given = {key: value for key, value in prompt.items() if value is not None}
        if "multi_modal_data" in given:
            raise ValueError("multi_modal_data is not supported: minimoe takes text only")
        if given.keys() <= TokensPrompt.__annotations__.keys():
            if (ids := given.get("prompt_token_ids")) is not None:
                ids = ids.tolist() if hasattr(ids, "tolist") else ids
                if not isinstance(ids, list | tuple | range):
                    raise ValueError(f"prompt_token_ids must be a list of integers, not {type(ids).__name__}")
                return ids if isinstance(ids, list) else list(ids), given
            if isinstance(given.get("prompt"), str):
                return given["prompt"], given
    raise ValueError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}')
