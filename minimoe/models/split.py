"""Which part of each dimension a rank holds, and how many ranks a model can be split over."""

from collections.abc import Callable

from minimoe.checkpoint.spans import Span
from minimoe.models.communicator import Communicator


class Split:
    """Cuts dimensions for one rank, and notes what each cut demands of the number of ranks."""

    def __init__(self, communicator: Communicator | None) -> None:
        self.communicator = communicator
        self.rank = communicator.rank if communicator else 0
        self.size = communicator.size if communicator else 1
        self._demands: dict[str, Callable[[int], bool]] = {}
        self._most = 1

    def demand(self, works: Callable[[int], bool], otherwise: str) -> None:
        self._demands[otherwise] = works

    def heads(self, count: int, name: str = "attention heads") -> Span:
        self.demand(lambda size: count % size == 0, f"the {count} {name} do not divide evenly")
        self._most = max(self._most, count)
        return self._cut(count)

    def kv_heads(self, count: int) -> Span:
        """Those that this rank's query heads use: with more ranks than heads, several hold the same one."""
        self.demand(
            lambda size: count % size == 0 or size % count == 0,
            f"the {count} KV heads can be neither divided nor repeated evenly",
        )
        first = count * self.rank // self.size
        return Span(count, first, first + max(count // self.size, 1))

    def deal(self, count: int, name: str, unit: int = 1) -> Span:
        """A run of whole `unit`s, as even as can be."""
        units = -(-count // unit)
        self.demand(lambda size: size <= units, f"the {count} {name} would leave a rank with none")
        return (self._cut(units) * unit).within(0, count)

    def objection(self, size: int) -> str | None:
        """Why the model that was built cannot be split over `size` ranks, if it cannot."""
        return next((reason for reason, works in self._demands.items() if not works(size)), None)

    def sizes(self) -> list[int]:
        return [size for size in range(1, self._most + 1) if not self.objection(size)]

    def _cut(self, count: int) -> Span:
        """The first ranks take what is left over: the last has the shared experts, which work the most."""
        return Span(count, *(-(-count * rank // self.size) for rank in (self.rank, self.rank + 1)))
