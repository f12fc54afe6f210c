"""What the engine reports, and the hook by which a caller constrains it."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "error"]


class TokenLogprobs(NamedTuple):
    """One position under the model's own distribution, unless `logprobs_mode` asks for the processed one."""

    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest token
    top_ids: list[int]  # best first
    top_logprobs: list[float]


_UNSCORED = TokenLogprobs(0, 0.0, 0, [], [])


class Scores(Sequence[Any]):
    """A list of `TokenLogprobs`, or None where a token has none, in flat arrays: a tenth of the memory."""

    def __init__(self, entries: Iterable[TokenLogprobs | None] = ()) -> None:
        self._token_ids = array("i")
        self._logprobs = array("d")
        self._ranks = array("i")  # 0 stands for None
        self._starts = array("q", [0])  # of each entry's alternatives, and the end of the last
        self._top_ids = array("i")
        self._top_logprobs = array("f")
        self.extend(entries)

    def extend(self, entries: Iterable[TokenLogprobs | None]) -> None:
        if rows := [entry or _UNSCORED for entry in entries]:
            token_ids, logprobs, ranks, top_ids, top_logprobs = zip(*rows, strict=True)
            self._token_ids.extend(token_ids)
            self._logprobs.extend(logprobs)
            self._ranks.extend(ranks)
            self._starts.extend(accumulate(map(len, top_ids), initial=self._starts.pop()))
            self._top_ids.extend(chain.from_iterable(top_ids))
            self._top_logprobs.extend(chain.from_iterable(top_logprobs))

    def prefix(self, count: int) -> "Scores":
        """The first `count` entries, without unpacking them."""
        part = Scores()
        part._token_ids = self._token_ids[:count]
        part._logprobs = self._logprobs[:count]
        part._ranks = self._ranks[:count]
        part._starts = self._starts[: count + 1]
        part._top_ids = self._top_ids[: self._starts[count]]
        part._top_logprobs = self._top_logprobs[: self._starts[count]]
        return part

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Any]:
        return map(self._entry, range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        return list(map(self._entry, chosen)) if isinstance(chosen, range) else self._entry(chosen)

    def _entry(self, i: int) -> TokenLogprobs | None:
        if not self._ranks[i]:
            return None
        top = slice(self._starts[i], self._starts[i + 1])
        tops = self._top_ids[top].tolist(), self._top_logprobs[top].tolist()
        return TokenLogprobs(self._token_ids[i], self._logprobs[i], self._ranks[i], *tops)


class Output(NamedTuple):
    """What one step adds to one request."""

    request_id: int
    token_ids: list[int]  # the new ones; an end token that stops the request is included
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None  # one for each new token
    prompt_logprobs: Scores | None = None  # whole, in the request's first output
    num_cached_tokens: int = 0
    error: str | None = None
    queue_seconds: float = 0.0  # from `add` until its first step, in the request's first output
    routed_experts: NDArray | None = None  # of the tokens before the last that no earlier output had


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
    expert_hits: int = 0  # experts in host memory that a step needed and found on the GPU
    expert_misses: int = 0  # and those that it fetched
    draft_tokens: int = 0  # that steps have verified
    accepted_tokens: int = 0


class Constraint(Protocol):
    """Limits which tokens one request may take. If it raises, that request alone ends with an error.

    Its class may also have `fill_masks({row: constraint}, out)`, to fill many rows side by side.
    """

    def fill_mask(self, out: NDArray[np.int32]) -> bool:
        """Overwrite `out`, where bit `t % 32` of word `t // 32` allows token t. False allows all."""

    def advance(self, token: int) -> None:
        """Take the token that was chosen."""

    @property
    def finished(self) -> bool:
        """Whether the answer is complete, which ends the request."""
