"""Penalties, logit bias and `min_tokens`, as sparse entries for `adjust_logits`."""

import math
from array import array
from collections.abc import Collection, Sequence

from minimoe.engine.params import SamplingParams


class Penalties:
    """One request's entries: token i's logit is divided by `divisors[i]`, then moved by `offsets[i]`.

    (A negative logit is multiplied instead.) A new token changes one entry.
    """

    @staticmethod
    def wanted(p: SamplingParams) -> bool:
        penalized = p.repetition_penalty != 1 or p.presence_penalty or p.frequency_penalty
        return bool(penalized or p.logit_bias or p.min_tokens)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], stop_ids: Collection[int]) -> None:
        self._params = params
        seen = list(dict.fromkeys(prompt)) if params.repetition_penalty != 1 else []
        self.tokens = array("i", seen)
        self.divisors = array("f", [params.repetition_penalty]) * len(seen)
        self.offsets = array("f", [0.0]) * len(seen)
        self._entries = {token: entry for entry, token in enumerate(seen)}
        self._counts: dict[int, int] = {}  # of generated tokens
        self._banned = stop_ids if params.min_tokens else ()
        self._generated = 0
        for token in (*(params.logit_bias or ()), *self._banned):
            self._update(token)

    def add(self, token: int) -> None:
        """Take a generated token into account."""
        self._generated += 1
        self._counts[token] = self._counts.get(token, 0) + 1
        self.divisors[self._update(token)] = self._params.repetition_penalty
        if self._generated == self._params.min_tokens:
            freed, self._banned = self._banned, ()
            for token in freed:
                self._update(token)

    def _update(self, token: int) -> int:
        entry = self._entries.setdefault(token, len(self.tokens))
        if entry == len(self.tokens):
            self.tokens.append(token)
            self.divisors.append(1.0)
            self.offsets.append(0.0)
        p = self._params
        offset = p.logit_bias.get(token, 0.0) if p.logit_bias else 0.0
        if count := self._counts.get(token):
            offset -= p.presence_penalty + count * p.frequency_penalty
        self.offsets[entry] = -math.inf if token in self._banned else offset
        return entry
