"""The cache's tensors, and which layers share a page table."""

import math
from collections import Counter

import torch
from torch import Tensor

from minimoe.engine.scheduling.paging import Table
from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.batch import CacheSpec, StateSpec
from minimoe.models.decoder import Decoder


class CacheLayout:
    """Layers with equal specs, cut into tables of equally many layers.

    There is one tensor for each place in a table, and the layers at that place in all tables share it. Where
    layers keep less for each token, their table's page is a run of several of the kernels' pages. So a page
    number stands for the same bytes whichever table takes it, and one pool serves them all.
    """

    def __init__(self, model: Decoder) -> None:
        self._specs = model.cache_specs
        self._dtype = model.dtype
        self._device = model.device
        counts = Counter(spec for spec in self._specs if isinstance(spec, CacheSpec))
        if not counts:
            raise ValueError("the model has no attention layer")
        self._places = math.gcd(*counts.values())
        self._page_values = math.lcm(*(math.prod(spec.page_shape) for spec in counts))
        self.page_bytes = self._places * self._page_values * model.dtype.itemsize
        self.state_bytes = sum(4 * spec.size for spec in self._specs if isinstance(spec, StateSpec))

        self.tables: list[Table] = []
        self.layer_tables = [-1] * len(self._specs)
        self._layer_places = [-1] * len(self._specs)
        for spec in counts:
            layers = [layer for layer, own in enumerate(self._specs) if own == spec]
            for number, layer in enumerate(layers):
                if number % self._places == 0:
                    span = self._page_values // math.prod(spec.page_shape)
                    self.tables.append(Table(span * PAGE_SIZE, spec.window))
                self.layer_tables[layer] = len(self.tables) - 1
                self._layer_places[layer] = number % self._places

    def allocate(self, pages: int, states: int) -> list[Tensor]:
        """Each layer's cache, not initialized."""
        shape = (pages, self._page_values)
        tensors = [torch.empty(shape, dtype=self._dtype, device=self._device) for _ in range(self._places)]
        return [
            tensors[place].view(-1, *spec.page_shape)
            if isinstance(spec, CacheSpec)
            else torch.empty(states, spec.size, dtype=torch.float32, device=self._device)
            for spec, place in zip(self._specs, self._layer_places, strict=True)
        ]
