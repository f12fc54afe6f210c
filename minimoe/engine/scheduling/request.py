"""One sequence on its way through the engine."""

import random
from collections.abc import Sequence
from hashlib import sha256

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Constraint, TokenLogprobs
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.pages import Lease
from minimoe.engine.scheduling.penalties import Penalties

_entropy = random.SystemRandom()


class Request:
    """Only the scheduler changes it. A request that is not acceptable raises `ValueError`."""

    def __init__(
        self,
        request_id: int,
        prompt: Sequence[int],
        params: SamplingParams,
        limits: Limits,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> None:
        self.id, self.params, self.constraint = request_id, params, constraint
        self.tokens = limits.check(prompt, params)  # the prompt, then each token as the host learns it
        self.prompt_length = len(self.tokens)
        new = limits.max_model_len - self.prompt_length if params.max_tokens is None else params.max_tokens
        self.max_length = self.prompt_length + new
        self.last_computed = max(self.max_length - 1, self.prompt_length)  # no step reads the last token
        self.stop_ids = frozenset((*(params.stop_token_ids or ()), *_end_ids(params, limits)))
        self.seed = _entropy.getrandbits(63) if params.seed is None else _choice_seed(params.seed, choice)
        self.penalties = Penalties(params, self.tokens, self.stop_ids) if Penalties.wanted(params) else None
        self.plain = self.penalties is None and constraint is None and params.logprobs is None

        self.slot = -1  # while it is not running
        self.lease = Lease()
        self.computed = 0  # tokens that are in the cache once the enqueued steps have run
        self.decoding = False  # whether its next input is the slot's last sampled token
        self.cached = -1  # prompt tokens that it found in the cache when it first ran
        self.done = False

        wants_scores = params.prompt_logprobs is not None
        self.scored = 0 if wants_scores else self.prompt_length - 1  # positions that need no scoring
        self.prompt_logprobs: list[TokenLogprobs | None] | None = [None] if wants_scores else None

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not the last, and none whose logits are needed."""
        return self.scored if self.scored < self.prompt_length - 1 else len(self.tokens) - 1


def _end_ids(params: SamplingParams, limits: Limits) -> tuple[int, ...]:
    return () if params.ignore_eos else limits.eos_token_ids


def _choice_seed(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8]) >> 1
