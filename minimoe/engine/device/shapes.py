"""The few sizes that steps are padded to, so that each can replay from a CUDA graph."""

from bisect import bisect_left
from typing import NamedTuple

_LARGEST_MIXED_GRAPH = 2048  # tokens; a larger step outlasts the launching of its kernels


class Shape(NamedTuple):
    tokens: int
    prefill: bool  # whether a row may have several tokens


class Shapes:
    def __init__(self, slots: int, budget: int) -> None:
        self.slots, self.budget = slots, budget
        self.rows = ladder(slots)
        self._mixed = ladder(min(budget, _LARGEST_MIXED_GRAPH), first=16)

    def of(self, tokens: int, rows: int) -> Shape:
        return Shape(pad(tokens, self._mixed if tokens > rows else self.rows), tokens > rows)

    def graphed(self) -> list[Shape]:
        """Largest first, so that the later graphs fit into the memory of the earlier ones."""
        shapes = [Shape(n, False) for n in self.rows] + [Shape(n, True) for n in self._mixed]
        return sorted(shapes, reverse=True)

    def eager(self) -> list[Shape]:
        """A few larger sizes for each doubling, which between them use every kernel that any does."""
        sizes, size = {self.budget}, self._mixed[-1] + 1
        while size < self.budget:
            sizes.add(size)
            size = size * 7 // 5
        return [Shape(n, True) for n in sorted(sizes, reverse=True)]


def ladder(last: int, first: int = 1) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, ... in steps that grow to 128, and then `last` itself."""
    sizes, size = [], first
    while size < last:
        sizes.append(size)
        size += min(size, 8) if size < 32 else min(max(2 ** (size.bit_length() - 3), 16), 128)
    return [*sizes, last]


def pad(count: int, sizes: list[int]) -> int:
    """The first size that holds `count`, or `count` itself if none does."""
    return sizes[bisect_left(sizes, count)] if count <= sizes[-1] else count
