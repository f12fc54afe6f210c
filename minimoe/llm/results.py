"""What `LLM` returns."""

from dataclasses import dataclass
from typing import Any

from minimoe.engine.outputs import FinishReason


@dataclass(slots=True)
class Logprob:
    """One token under the model's own distribution: before penalties, masks and temperature."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One choice. In a stream: what that choice has gained since its last piece."""

    index: int
    text: str  # of a chat reply, the answer alone
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's form; in a stream, whole and in the last piece
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token that ended it
    error: str | None  # why, if `finish_reason` is "error"


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    """A prompt and its `n` choices."""

    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
