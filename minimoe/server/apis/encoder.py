"""JSON in pieces, so that a large reply is never whole in memory and never holds up the event loop."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

import orjson

LongList = Callable[[], Iterable[object]]  # stands in a value for the list of what it yields

_MARK = b"\0"  # which JSON never holds
_BATCH = 8  # items: a few milliseconds, if each is a token with all its alternatives


class Encoder:
    """`dumps` leaves a numbered hole for each `LongList`, and `expand` fills the holes."""

    def __init__(self) -> None:
        self.holes: dict[int, LongList] = {}
        self._hole_numbers = count()

    def dumps(self, value: object) -> bytes:
        return orjson.dumps(value, self._leave_hole, orjson.OPT_SERIALIZE_NUMPY)

    def _leave_hole(self, items: LongList) -> orjson.Fragment:
        number = next(self._hole_numbers)
        self.holes[number] = items
        return orjson.Fragment(b"%b%d%b" % (_MARK, number, _MARK))

    def expand(self, data: bytes) -> Iterator[bytes]:
        for i, part in enumerate(data.split(_MARK)):
            if i % 2:
                yield from self._list(iter(self.holes.pop(int(part))()))
            else:
                yield part

    def _list(self, items: Iterator[object]) -> Iterator[bytes]:
        yield b"["
        comma = b""
        while batch := list(islice(items, _BATCH)):
            yield from self.expand(comma + self.dumps(batch)[1:-1])
            comma = b","
        yield b"]"
