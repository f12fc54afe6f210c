"""Numbered places of equal size, pages or states, which requests share by reference count."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

_FEW = 32  # places: below this, a call into NumPy costs more than it saves


class Pool:
    """A free place stays findable in its index until it is used again.

    Blank places are used first, then those that were dropped as spare, then the rest: oldest first.
    """

    def __init__(self, total: int, indexes: int = 1) -> None:
        self.total = total
        self.indexes: list[dict[bytes, int]] = [{} for _ in range(indexes)]  # from a prefix's hash
        self.clear()

    def clear(self) -> None:
        """Forget every holder and prefix."""
        self.indexes = [{} for _ in self.indexes]
        self.holders = array("i", [0]) * self.total
        self._blank = list(range(self.total - 1, -1, -1))
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._keys = [b""] * self.total  # each findable place's hash
        self._homes = [0] * self.total  # and its index

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._spare) + len(self._idle)

    def count_held(self, places: list[int]) -> int:
        return len(places) - len(self._count(places, 0, 0))

    def take(self, count: int) -> list[int]:
        """Hold `count` free places to write to, or none if there are fewer."""
        blank = self._blank
        while len(blank) < count:
            if not (findable := self._spare or self._idle):
                return []
            place, _ = findable.popitem(False)
            del self.indexes[self._homes[place]][self._keys[place]]
            self._keys[place] = b""
            blank.append(place)
        places = blank[-count:]
        del blank[-count:]
        for place in places:
            self.holders[place] = 1
        return places

    def hold(self, places: list[int]) -> None:
        """Hold places that an index gave, to read them."""
        for place in self._count(places, +1, 1):
            del (self._idle if place in self._idle else self._spare)[place]

    def drop(self, places: list[int], spare: bool = False) -> None:
        findable = self._spare if spare else self._idle
        for place in self._count(places, -1, 0):
            if self._keys[place]:
                findable[place] = None
            else:
                self._blank.append(place)

    def _count(self, places: list[int], change: int, sought: int) -> list[int]:
        """Add `change` to each place's holders. Return those that then have `sought`, in order."""
        if len(places) < _FEW:
            for place in places:
                self.holders[place] += change
            return [place for place in places if self.holders[place] == sought]
        holders = np.frombuffer(self.holders, np.int32)
        index = np.frombuffer(array("L", places), np.int_)  # several times quicker than `np.array`
        holders[index] += change
        return index[holders[index] == sought].tolist()

    def publish(self, home: int, keys: Iterable[bytes], places: list[int]) -> None:
        """Make held places findable. Each replaces a free twin, which would be evicted sooner."""
        index = self.indexes[home]
        for number, key in enumerate(keys):
            if key in index:
                if self.holders[index[key]]:
                    continue
                self.forget(home, [key])
            index[key] = place = places[number]
            self._keys[place] = key
            self._homes[place] = home

    def forget(self, home: int, keys: Iterable[bytes]) -> None:
        """Take these keys out of an index, if they are there. Holders keep their places."""
        for key in keys:
            if (place := self.indexes[home].pop(key, None)) is not None:
                self.hold([place])
                self._keys[place] = b""
                self.drop([place])
