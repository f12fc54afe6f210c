"""Text that is still arriving, read as if it were all there.

A reading is a generator that yields when it needs more text, so a parser is plain code with `yield from`.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

LONGEST_GAP = 64  # characters of white space that may stand before a tag


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # has arrived, and is not read yet
        self.ended = False
        self.log: list[str] | None = None  # what has been read since `record`

    def record(self) -> None:
        self.log = []

    def rewind(self) -> None:
        self.text = self.forget() + self.text
        self.record()

    def forget(self) -> str:
        """Stop recording, and return what was read."""
        text = "".join(self.log or ())
        self.log = None
        return text

    def read(self, length: int) -> str:
        text = self.text[:length]
        self.text = self.text[length:]
        if self.log is not None:
            self.log.append(text)
        return text

    def stream(self, marks: tuple[str, ...], emit: Callable[[str], object]) -> Reading[str]:
        """Emit the text before the first mark, and return that mark, unread. At the text's end, return ""."""
        while True:
            match = _pattern(marks, self.ended).search(self.text)
            if length := match.start() if match else len(self.text):
                emit(self.read(length))
            if self.ended or (match and match["whole"]):
                return match["whole"] if match else ""
            yield

    def ahead(self, marks: tuple[str, ...], limit: int) -> Reading[str | None]:
        """The text before the first mark, unread. None if no mark comes within `limit` characters."""
        while not (match := _pattern(marks, True).search(self.text, 0, limit)):
            if self.ended or len(self.text) >= limit:
                return None
            yield
        return self.text[: match.start()]

    def until(self, marks: tuple[str, ...], limit: int) -> Reading[str]:
        """As `ahead`, and the text is read. It is empty if no mark comes."""
        return self.read(len((yield from self.ahead(marks, limit)) or ""))

    def skip(self, *characters: str) -> Reading[str]:
        """Read the next character if it is one of these."""
        return "" if (yield from self.ahead(characters, 1)) is None else self.read(1)

    def peek(self, *marks: str, skip: int = 0) -> Reading[str]:
        """The mark that comes next, after `skip` characters and any white space; or "". Nothing is read."""
        while True:
            rest = self.text[skip : skip + 2 * LONGEST_GAP]
            gap = len(rest) - len(rest.lstrip())
            match = _pattern(marks, self.ended).match(rest, gap)
            if gap > LONGEST_GAP or not (match or (gap == len(rest) and not self.ended)):
                return ""
            if match and match["whole"]:
                return match["whole"]
            yield

    def take(self, *marks: str) -> Reading[str]:
        """As `peek`, and the mark is read."""
        if mark := (yield from self.peek(*marks)):
            self.read(self.text.index(mark) + len(mark))
        return mark


@cache
def _pattern(marks: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches a whole mark or, while more text may come, the start of one at the very end."""
    starts = [] if ended else [mark[:length] for mark in marks for length in range(1, len(mark))]
    whole, partial = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (marks, starts))
    return re.compile(rf"(?P<whole>{whole})|(?:{partial})\Z")
