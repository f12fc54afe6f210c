"""One sequence on its way through the engine."""

import random
import time
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from weakref import WeakValueDictionary

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Constraint, FinishReason, Output, Scores, TokenLogprobs
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.cache.lease import Lease
from minimoe.engine.scheduling.penalties import Penalties
from minimoe.engine.scheduling.rules import Restriction, Rules

_NO_SCORES = Scores()  # shared by the requests that ask for none


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """What every step reads comes first, so that it lies together in memory."""

    slot: int = -1  # while it is not running
    computed: int = 0  # tokens that are in the cache once the enqueued steps have run
    last_computed: int  # no step reads an answer's last token
    plain: bool  # without penalties, masks and logprobs
    done: bool = False
    id: int
    tokens: "array[int]"  # the prompt, and then each token as the host learns it
    prompt_length: int
    max_length: int
    stop_ids: frozenset[int]
    cached: int = 0  # prompt tokens that it found in the cache when it first ran

    params: SamplingParams
    rules: Rules
    seed: int
    constraint: Constraint | None
    penalties: Penalties | None = None
    lease: Lease = field(init=False)  # given by the planner
    scored: int  # positions whose prompt logprobs are enqueued, or not wanted
    scores: Scores  # those that have arrived

    client: Hashable
    due: float = 0.0  # on the clock of `Waiting`
    awaited: int = 0  # the hit that it was last held back for
    prefix_key: bytes | None = None  # while it is decoding
    started: bool = False
    added_at: float = field(default_factory=time.perf_counter)
    queue_seconds: float = 0.0

    @property
    def lacks_scores(self) -> bool:
        return self.scored < self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not the last, and none whose logits are needed."""
        return self.scored if self.lacks_scores else len(self.tokens) - 1

    def start(self, cached: int) -> None:
        """Make what a request that only waits has no need of. Until now, its prompt was shared."""
        self.started = True
        self.cached = cached
        self.queue_seconds = time.perf_counter() - self.added_at
        self.tokens = self.lease.tokens = self.tokens[:]
        if self.rules.penalized:
            self.penalties = Penalties(self.rules, self.tokens)

    def answer(self, token: int, entry: TokenLogprobs | None) -> Output:
        """Take a sampled token. Only a constraint can make this raise."""
        if self.max_length == self.prompt_length:
            return self._first_output([], "length", None)
        self.tokens.append(token)
        length = len(self.tokens)
        reason: FinishReason | None = "length" if length == self.max_length else None
        if token in self.stop_ids or (not self.plain and self._observe(token)):
            reason = "stop"
        logprobs = [self._own_top(entry)] if entry else None
        if length - self.prompt_length == 1:
            return self._first_output([token], reason, logprobs)
        # Output's own constructor would take half of this function's time.
        return tuple.__new__(Output, (self.id, [token], reason, logprobs, None, self.cached, None, 0.0, None))

    def _first_output(
        self, tokens: list[int], reason: FinishReason | None, logprobs: list[TokenLogprobs] | None
    ) -> Output:
        scores = None if self.params.prompt_logprobs is None else self.scores
        return Output(self.id, tokens, reason, logprobs, scores, self.cached, None, self.queue_seconds)

    def _observe(self, token: int) -> bool:
        """Tell the penalties and the constraint of a token. True if that completes the answer."""
        if self.penalties:
            self.penalties.add(token)
        if self.constraint is None:
            return False
        self.constraint.advance(token)
        return self.constraint.finished

    def _own_top(self, entry: TokenLogprobs) -> TokenLogprobs:
        """Cut a row's alternatives, which were computed for the most demanding row, to its own count."""
        top = self.params.logprobs
        if len(entry.top_ids) == top:
            return entry
        return TokenLogprobs(*entry[:3], entry.top_ids[:top], entry.top_logprobs[:top])


class RequestFactory:
    """Checks and builds a prompt or a `SamplingParams` once, however many sequences come with that object."""

    def __init__(self, limits: Limits, seed: int | None = None) -> None:
        self._limits = limits
        self._random = random.Random(None if seed is None else int(seed))  # for requests without a seed
        self._rules: WeakValueDictionary[int, Rules] = WeakValueDictionary()  # by the id of their params
        self.forget_prompt()

    def forget_prompt(self) -> None:
        """After this, the caller may change the last prompt's list."""
        self._prompt: Sequence[int] | None = None
        self._packed = array("I")

    def make(
        self,
        request_id: int,
        prompt: Sequence[int],
        params: SamplingParams,
        choice: int = 0,
        constraint: Constraint | None = None,
        client: Hashable = None,
    ) -> Request:
        """A request that is not acceptable raises `ValueError`."""
        limits = self._limits
        limits.check_length(len(prompt), params)
        if prompt is not self._prompt or len(prompt) != len(self._packed):
            self._packed = limits.pack("the prompt", prompt)
            self._prompt = prompt
        if (rules := self._rules.get(id(params))) is None:
            rules = self._rules[id(params)] = Rules(params, limits)
        length = limits.max_model_len if params.max_tokens is None else len(prompt) + params.max_tokens
        seed = self._random.getrandbits(63) if params.seed is None else _choice_seed(params.seed, choice)
        if rules.mask is not None:
            constraint = Restriction(rules, constraint)
        return Request(
            id=request_id,
            tokens=self._packed,
            prompt_length=len(prompt),
            max_length=length,
            last_computed=max(length - 1, len(prompt)),
            plain=not rules.penalized and constraint is None and params.logprobs is None,
            stop_ids=rules.stop_ids,
            params=params,
            rules=rules,
            seed=seed,
            constraint=constraint,
            scored=len(prompt) - 1 if params.prompt_logprobs is None else 0,
            scores=_NO_SCORES if params.prompt_logprobs is None else Scores([None]),
            client=client,
        )


def _choice_seed(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8]) >> 1
