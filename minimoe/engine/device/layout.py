"""The cache's tensors, and which layers share a page table."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from minimoe.engine.scheduling.cache.paging import Table
from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.batch import CacheSpec, StateSpec


class CacheLayout:
    """Layers with equal specs, cut into tables of equally many layers.

    There is one tensor for each place in a table, and the layers at that place in all tables share it. Where
    layers keep less for each token, their table's page is a run of several of the kernels' pages. So a page
    number stands for the same bytes whichever table takes it, and one pool serves them all.
    """

    def __init__(
        self, specs: Sequence[CacheSpec | StateSpec], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._specs = specs
        self._dtype = dtype
        self._device = device
        counts = Counter(spec for spec in specs if isinstance(spec, CacheSpec))
        if not counts:
            raise ValueError("the model has no attention layer")
        self._places = math.gcd(*counts.values())
        values = {spec: math.prod(spec.page_shape) for spec in counts}
        self._page_values = max(values.values())
        if not all(_span(Fraction(self._page_values, own)) for own in values.values()):
            self._page_values *= 2
        self.page_bytes = self._places * self._page_values * dtype.itemsize
        self.state_bytes = sum(4 * spec.size for spec in specs if isinstance(spec, StateSpec))

        self.tables: list[Table] = []
        self.strides: list[
            Fraction
        ] = []  # by table: the pool's page p starts at the kernels' ceil(p * stride)
        self.layer_tables = [-1] * len(self._specs)
        self._layer_places = [-1] * len(self._specs)
        for spec in counts:
            layers = [layer for layer, own in enumerate(self._specs) if own == spec]
            for number, layer in enumerate(layers):
                if number % self._places == 0:
                    self.strides.append(Fraction(self._page_values, values[spec]))
                    self.tables.append(Table(_span(self.strides[-1]) * PAGE_SIZE, spec.window))
                self.layer_tables[layer] = len(self.tables) - 1
                self._layer_places[layer] = number % self._places

    def allocate(self, pages: int, states: int) -> list[Tensor]:
        """Each layer's cache, not initialized."""
        values = pages * self._page_values
        tensors = [torch.empty(values, dtype=self._dtype, device=self._device) for _ in range(self._places)]
        return [
            _as_pages(tensors[place], spec.page_shape)
            if isinstance(spec, CacheSpec)
            else torch.empty(states, spec.size, dtype=torch.float32, device=self._device)
            for spec, place in zip(self._specs, self._layer_places, strict=True)
        ]


def _span(stride: Fraction) -> int:
    """How many of the kernels' pages lie whole within any of the pool's. Published models leave no gap."""
    return (stride.numerator + 1) // stride.denominator - 1


def _as_pages(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor[: len(tensor) - len(tensor) % math.prod(shape)].view(-1, *shape)
