"""The part of a tensor's dimension that is to be read."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """Indices `start` to `stop` of a dimension of size `whole`. In a shape, it has only those read."""

    whole: int
    start: int
    stop: int

    @staticmethod
    def of(dim: "Dim") -> "Span":
        return dim if isinstance(dim, Span) else Span(dim, 0, dim)

    @staticmethod
    def joined(*spans: "Span") -> list["Span"]:
        """Spans of dimensions that lie end to end, as spans of the one that they make."""
        *starts, whole = itertools.accumulate((span.whole for span in spans), initial=0)
        return [Span(whole, at + span.start, at + span.stop) for at, span in zip(starts, spans, strict=True)]

    def __mul__(self, factor: int) -> "Span":
        return Span(self.whole * factor, self.start * factor, self.stop * factor)

    @property
    def indices(self) -> range:
        return range(self.start, self.stop)

    def within(self, first: int, count: int) -> "Span":
        """The overlap with `count` indices from `first` on, as a span of those."""
        return Span(count, *(min(max(index - first, 0), count) for index in (self.start, self.stop)))

    def blocks(self, size: int) -> "Span":
        """The blocks of `size` indices that it touches."""
        first = self.start // size
        return Span(-(-self.whole // size), first, -(-self.stop // size) if self.indices else first)


Dim = int | Span


def held(dim: Dim) -> int:
    return dim.stop - dim.start if isinstance(dim, Span) else dim
