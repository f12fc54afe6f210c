"""Stop strings, found in time that is linear in the text, by Aho and Corasick's automaton."""

from collections import deque
from collections.abc import Iterable
from typing import Any


class Prefix:
    """A state: the text ends in the first `length` characters of these stop strings, and in no longer prefix.

    A state is built when a text first reaches it, so stop strings that nothing resembles cost nothing.
    """

    __slots__ = ("_longer", "_shorter", "length", "match")

    def __init__(self, stops: Iterable[str], length: int = 0, shorter: "Prefix | None" = None) -> None:
        self.length = length
        self.match: str | None = shorter.match if shorter else None  # the longest stop string that ends here
        self._shorter = shorter  # the next longest prefix that the text ends in
        self._longer: dict[str, Any] = {}  # by the next character: a state or, until then, its stop strings
        for stop in stops:
            if len(stop) == length:
                self.match = stop
            else:
                self._longer.setdefault(stop[length], []).append(stop)

    def after(self, char: str) -> "Prefix":
        state = self
        unbuilt = []
        while not isinstance(state._longer.get(char), Prefix):
            if char in state._longer:
                unbuilt.append(state)
            if state._shorter is None:
                break
            state = state._shorter
        else:
            state = state._longer[char]
        for parent in reversed(unbuilt):
            state = parent._longer[char] = Prefix(parent._longer[char], parent.length + 1, state)
        return state


class StopMatcher:
    """Cuts text at the stop string that is complete first, holding back what may begin one."""

    def __init__(self, start: Prefix, include_stop: bool = False) -> None:
        self._start = start
        self._state = start
        self._include_stop = include_stop
        self._held: deque[str] = deque()  # for each character of the prefix, what it adds to the text
        self.matched: str | None = None  # once set, no more text comes out

    def push(self, text: str, shown: bool = True) -> str:
        """The text that is now known to lie before the cut. Text that is not `shown` is only matched."""
        if self.matched is not None:
            return ""
        state = self._state
        for char in text:
            state = state.after(char)
            self._held.append(char if shown else "")
            if state.match:
                self.matched = state.match
                kept = self._release(len(state.match))
                self._held.clear()
                return kept + state.match if self._include_stop else kept
        self._state = state
        return self._release(state.length)

    def flush(self) -> str:
        """What was held back, once the text has ended or is interrupted."""
        self._state = self._start
        return self._release(0)

    def _release(self, but_last: int) -> str:
        return "".join([self._held.popleft() for _ in range(len(self._held) - but_last)])
