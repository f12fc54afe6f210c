"""One sequence on its way through the engine."""

import random
import time
from array import array
from collections.abc import Hashable, Sequence
from hashlib import sha256
from weakref import WeakValueDictionary

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Constraint, FinishReason, Output, TokenLogprobs
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.lease import Lease
from minimoe.engine.scheduling.penalties import Penalties
from minimoe.engine.scheduling.rules import Restriction, Rules


class Request:
    lease: Lease  # given by the scheduler

    def __init__(
        self,
        request_id: int,
        prompt: "array[int]",
        rules: Rules,
        max_length: int,
        seed: int,
        constraint: Constraint | None,
        client: Hashable,
    ) -> None:
        self.id = request_id
        self.tokens = prompt  # and then each token as the host learns it
        self.prompt_length = len(prompt)
        self.max_length = max_length
        self.last_computed = max(max_length - 1, len(prompt))  # no step reads the last token
        self.rules = rules
        self.params = rules.params
        self.seed = seed
        self.constraint = constraint if rules.mask is None else Restriction(rules, constraint)
        self.penalties: Penalties | None = None
        self.plain = not rules.penalized and self.constraint is None and self.params.logprobs is None

        self.client = client
        self.due = 0.0  # on the clock of `Waiting`
        self.awaited = 0  # the hit that it was last held back for
        self.slot = -1  # while it is not running
        self.computed = 0  # tokens that are in the cache once the enqueued steps have run
        self.decoding = False  # whether its next input is the slot's last sampled token
        self.started = False
        self.done = False
        self.cached = 0  # prompt tokens that it found in the cache when it first ran
        self._added = time.perf_counter()
        self._queue_seconds = 0.0

        self.scores: list[TokenLogprobs | None] = [None]  # its prompt logprobs so far
        self.scored = len(prompt) - 1 if self.params.prompt_logprobs is None else 0  # with those enqueued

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
        self._queue_seconds = time.perf_counter() - self._added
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
        if token in self.rules.stop_ids or (not self.plain and self._observe(token)):
            reason = "stop"
        logprobs = [self._own_top(entry)] if entry else None
        if length == self.prompt_length + 1:
            return self._first_output([token], reason, logprobs)
        return Output(self.id, [token], reason, logprobs, None, self.cached)

    def _first_output(
        self, tokens: list[int], reason: FinishReason | None, logprobs: list[TokenLogprobs] | None
    ) -> Output:
        scores = None if self.params.prompt_logprobs is None else self.scores
        return Output(self.id, tokens, reason, logprobs, scores, self.cached, None, self._queue_seconds)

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
        return Request(request_id, self._packed, rules, length, seed, constraint, client)


def _choice_seed(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8]) >> 1
