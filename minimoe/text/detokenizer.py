"""Text from tokens as they come, and the stop strings in it.

Neither class cares how its input is cut into pieces: the joined output is the same.
"""

from codecs import utf_8_decode
from collections.abc import Iterable

from minimoe.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only. Bytes that can never make one become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool = True) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._pending = b""

    def push(self, ids: Iterable[int]) -> str:
        """The characters that these tokens complete."""
        data = self._pending
        for token in ids:
            if token not in self._skipped:
                data += self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        data, self._pending = self._pending, b""
        return data.decode(errors="replace")


class StopMatcher:
    """Cuts text before the stop string that is complete first, holding back what may begin one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self.matched: str | None = None  # once set, no more text comes out

    def push(self, text: str) -> str:
        """The text that is now known to lie before any stop string."""
        if self.matched is not None:
            return ""
        if not self._held and self._initials.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            return text[:start]
        cut = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, once the text has ended."""
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
