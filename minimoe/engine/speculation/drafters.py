"""The host's side of the drafters. Each request has one of its own."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from minimoe.engine.scheduling.request import Request
from minimoe.engine.speculation.payoff import Acceptance

_MIX = 0x9E3779B97F4A7C15  # an odd multiplier that spreads a token over a hash's high bits
_WORD = 2**64 - 1
_ROOM = 4  # a new index has at least so many places for each entry, and is made again at half of that
_BEHIND = 64  # tokens; for more, NumPy makes a new index sooner than Python extends the old
_MATCH_PRIORS = (0.35, 0.55, 0.8)  # the chance of a draft after a match of under 4, under 8, or more tokens
_LONG_MATCH = 8
_MTP_PRIOR = 0.75  # what others report for Qwen3.6's layer
_MTP_FADING = 0.99  # slower than the lookup's: the layer is steadier, and a try takes three steps to judge


class Guess(NamedTuple):
    """The drafts for one row. Those that the device makes are filled in when it reports them."""

    tokens: list[int]
    acceptance: Acceptance


class Drafter(Protocol):
    on_device: bool

    def guess(self, request: Request, pending: list[int], most: int) -> Guess | None:
        """Up to `most` drafts. `pending` are the request's drafts in the step that is in flight."""


class OnDevice:
    """Stands for the MTP layer."""

    on_device = True

    def __init__(self) -> None:
        self._acceptance = Acceptance(_MTP_PRIOR, _MTP_FADING)

    def guess(self, request: Request, pending: list[int], most: int) -> Guess | None:
        return Guess([0] * most, self._acceptance)


class Lookup:
    """Finds where the request's last tokens have stood before, and drafts what followed them there.

    A hash table has the last place of each run of `sizes` tokens. A match is then followed for as long as it
    holds, so a token costs the same at any length of context.
    """

    on_device = False

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._acceptances = [Acceptance(prior) for prior in _MATCH_PRIORS]
        self._table = np.zeros(0, np.int32).data
        self._shift = 64
        self._length = 0  # of the text that the table has
        self._source = 0  # the token after the match
        self._matched = 0

    def guess(self, request: Request, pending: list[int], most: int) -> Guess | None:
        text = request.tokens
        self._catch_up(text)
        if not self._matched:
            return None
        # The host lacks the tokens of the step in flight. Suppose that they follow the match too.
        period = len(text) - self._source
        following = [text[self._source + i % period] for i in range(len(pending) + 1 + most)]
        agreed = next((i for i, token in enumerate(pending) if token != following[i]), len(pending))
        skipped = request.computed - len(text) + agreed
        kind = min(2 * self._matched // _LONG_MATCH, 2)
        return Guess(following[skipped : skipped + most], self._acceptances[kind])

    def _catch_up(self, text: "array[int]") -> None:
        if len(text) - self._length > _BEHIND or 2 * len(self._table) < _ROOM * len(text) * len(self._sizes):
            self._index(text)
        for end in range(self._length + 1, len(text) + 1):
            holds = self._matched and text[self._source] == text[end - 1]
            self._matched = self._matched + 1 if holds else 0
            self._source += 1
            for size, place in self._places(text, end):
                source = self._table[place]
                self._table[place] = end
                if (
                    size > self._matched
                    and source < end
                    and (matched := _common(text, source, end, size)) >= size
                ):
                    self._source = source
                    self._matched = matched
        self._length = len(text)

    def _places(self, text: "array[int]", end: int) -> Iterator[tuple[int, int]]:
        """The size and the place in the table of each run that ends at `end`."""
        key = 0
        for size in range(1, min(self._sizes.stop, end + 1)):
            key = (key + text[end - size] + 1) * _MIX & _WORD
            if size >= self._sizes.start:
                yield size, key >> self._shift

    def _index(self, text: "array[int]") -> None:
        """Make a table of all runs but those that end with the last token."""
        bits = (_ROOM * (len(text) + _BEHIND) * len(self._sizes)).bit_length()
        table = np.zeros(1 << bits, np.int32)
        self._table = table.data
        self._shift = 64 - bits
        self._length = len(text) - 1
        self._matched = 0
        values = np.array(text, np.uint64)[:-1] + np.uint64(1)
        keys = np.zeros(len(text), np.uint64)  # by end, from `size` on
        for size in range(1, min(self._sizes.stop, len(text))):
            keys = (keys[1:] + values[: len(keys) - 1]) * np.uint64(_MIX)
            if size >= self._sizes.start:
                table[keys >> np.uint64(self._shift)] = np.arange(size, len(text), dtype=np.int32)


def _common(text: "array[int]", source: int, end: int, size: int) -> int:
    """How many tokens before `source` equal those before `end`, as far as that matters."""
    most = min(source, max(size, _LONG_MATCH))
    return next((i for i in range(most) if text[source - 1 - i] != text[end - 1 - i]), most)
