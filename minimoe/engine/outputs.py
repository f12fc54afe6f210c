"""What the engine reports, and the hook by which a caller constrains it."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "error"]


class TokenLogprobs(NamedTuple):
    """One position under the model's own distribution: before penalties, masks and temperature."""

    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest token
    top_ids: list[int]  # best first
    top_logprobs: list[float]


class Output(NamedTuple):
    """What one step adds to one request."""

    request_id: int
    token_ids: list[int]  # the new ones; an end token that stops the request is included
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None  # one for each new token
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # whole, in the request's first output
    num_cached_tokens: int = 0
    error: str | None = None
    queue_seconds: float = 0.0  # from `add` until its first step, in the request's first output


class Stats(NamedTuple):
    """The engine's load now, and its totals since the start."""

    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages_total: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Constraint(Protocol):
    """Limits which tokens one request may take. If it raises, that request alone ends with an error."""

    def fill_mask(self, out: NDArray[np.int32]) -> bool:
        """Overwrite `out`, where bit `t % 32` of word `t // 32` allows token t. False allows all."""

    def advance(self, token: int) -> None:
        """Take the token that was chosen."""

    @property
    def finished(self) -> bool:
        """Whether the answer is complete, which ends the request."""
