"""Penalties, logit bias and `min_tokens`, as sparse entries for `adjust_logits`."""

from array import array
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from copy import copy

from minimoe.engine.scheduling.rules import Rules
from minimoe.engine.scheduling.step import Bias


class Penalties:
    """One request's entries: token i's logit is divided by `divisors[i]`, then moved by `offsets[i]`.

    (A negative logit is multiplied instead.) A new token changes one entry.
    """

    def __init__(self, rules: Rules, prompt: Sequence[int]) -> None:
        self._rules = rules
        self._params = params = rules.params
        seen = list(dict.fromkeys(prompt)) if params.repetition_penalty != 1 else []
        self.tokens = array("i", seen)
        self.divisors = array("f", [params.repetition_penalty]) * len(seen)
        self.offsets = array("f", [0.0]) * len(seen)
        self.long_bias: Bias | None = rules.long_biases[0] if rules.long_biases else None
        self._bias = rules.early_bias
        self._entries: MutableMapping[int, int] = {token: entry for entry, token in enumerate(seen)}
        self._counts: MutableMapping[int, int] = {}  # of generated tokens
        self._generated = 0
        for token in self._bias:
            self._update(token)

    def add(self, token: int) -> None:
        """Take a generated token into account."""
        self._generated += 1
        self._counts[token] = self._counts.get(token, 0) + 1
        self.divisors[self._update(token)] = self._params.repetition_penalty
        if self._generated == self._params.min_tokens:
            rules = self._rules
            self._bias = rules.bias
            self.long_bias = rules.long_biases[1] if rules.long_biases else None
            for token in rules.early_bias:
                self._update(token)

    def branch(self, token: int) -> "Penalties":
        """What these would be after `token`."""
        other = copy(self)
        other.tokens = self.tokens[:]
        other.divisors = self.divisors[:]
        other.offsets = self.offsets[:]
        other._entries = ChainMap({}, self._entries)
        other._counts = ChainMap({}, self._counts)
        other.add(token)
        return other

    def _update(self, token: int) -> int:
        entry = self._entries.setdefault(token, len(self.tokens))
        if entry == len(self.tokens):
            self.tokens.append(token)
            self.divisors.append(1.0)
            self.offsets.append(0.0)
        offset = self._bias.get(token, 0.0)
        if count := self._counts.get(token):
            offset -= self._params.presence_penalty + count * self._params.frequency_penalty
        self.offsets[entry] = offset
        return entry
