"""What follows from a `SamplingParams` alone. All sequences that have the same one share this."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Constraint
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.step import Bias

_OWN_ENTRIES = 256  # a longer bias is sent once a step, instead of among each row's own entries


class Rules:
    """Parameters that the engine cannot run raise `ValueError`."""

    def __init__(self, params: SamplingParams, limits: Limits) -> None:
        limits.check_params(params)
        self.params = params
        ends = () if params.ignore_eos else limits.eos_token_ids
        self.stop_ids = frozenset((*params.stop_token_ids, *ends)) if params.stop_token_ids else _shared(ends)
        self.salt = b""
        if params.cache_salt:  # longer than a hash, so that no salt can pass for a prefix
            self.salt = b"salt" + sha256(params.cache_salt.encode(errors="surrogatepass")).digest()

        self.bias: Mapping[int, float] = params.logit_bias or {}
        self.early_bias = self.bias  # until there are `min_tokens`
        if params.min_tokens:
            self.early_bias = {**self.bias, **dict.fromkeys(self.stop_ids, -math.inf)}
        self.penalized = bool(
            self.early_bias
            or params.repetition_penalty != 1
            or params.presence_penalty
            or params.frequency_penalty
        )
        self.long_biases: tuple[Bias, Bias] | None = None  # the early one, and the later
        if len(self.early_bias) > _OWN_ENTRIES:
            self.long_biases = _pack(self.early_bias), _pack(self.bias)
            self.bias = self.early_bias = {}

        self.mask: NDArray[np.int32] | None = None  # of the tokens that may ever be chosen
        self.bad_endings: dict[tuple[int, ...], list[int]] = {}  # what may not follow each run of tokens
        if params.allowed_token_ids or params.bad_words_token_ids:
            for *run, last in params.bad_words_token_ids:
                self.bad_endings.setdefault(tuple(run), []).append(last)
            self.mask = _bits(params.allowed_token_ids, self.bad_endings.pop((), []), limits.vocab_size)
        self.run_lengths = {len(run) for run in self.bad_endings}


class Restriction:
    """`allowed_token_ids` and `bad_words` as a `Constraint`, on top of any that the caller gave."""

    def __init__(self, rules: Rules, inner: Constraint | None) -> None:
        self._rules = rules
        self._inner = inner
        self._answer: list[int] = []

    def fill_mask(self, out: NDArray[np.int32]) -> bool:
        assert self._rules.mask is not None
        if self._inner is not None and self._inner.fill_mask(out):
            out &= self._rules.mask
        else:
            out[:] = self._rules.mask
        for length in self._rules.run_lengths:
            for token in self._rules.bad_endings.get(tuple(self._answer[-length:]), ()):
                out.view(np.uint32)[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
        if not out.any():
            raise ValueError("allowed_token_ids and bad_words leave no token to choose")
        return True

    def advance(self, token: int) -> None:
        self._answer.append(token)
        if self._inner is not None:
            self._inner.advance(token)

    @property
    def finished(self) -> bool:
        return self._inner is not None and self._inner.finished


@lru_cache
def _shared(ids: tuple[int, ...]) -> frozenset[int]:
    """One set for most requests, which then stays in the processor's cache."""
    return frozenset(ids)


def _pack(bias: Mapping[int, float]) -> Bias:
    return Bias(np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32))


def _bits(allowed: Sequence[int] | None, banned: list[int], vocab_size: int) -> NDArray[np.int32]:
    flags = np.zeros(-(-vocab_size // 32) * 32, bool)
    flags[list(allowed) if allowed else slice(vocab_size)] = True
    flags[banned] = False
    return np.packbits(flags, bitorder="little").view(np.int32)
