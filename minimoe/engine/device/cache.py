"""The KV cache's tensors, and which layers share a page table."""

import math
from collections import Counter

import torch
from torch import Tensor

from minimoe.models.decoder import Decoder


class CacheLayout:
    """Layers with equal specs, cut into tables of equal size.

    There is one tensor for each place in a table, and the layers at that place in all tables share it.
    So a page number stands for the same bytes whichever table takes it, and one pool serves them all.
    """

    def __init__(self, model: Decoder) -> None:
        specs = model.cache_specs
        if len({spec.page_shape for spec in specs}) != 1:
            raise ValueError("the model's layers have cache pages of different shapes")
        self._page_shape, self._dtype, self._device = specs[0].page_shape, model.dtype, model.device
        self._table_layers = math.gcd(*Counter(specs).values())
        self.page_bytes = self._table_layers * math.prod(self._page_shape) * model.dtype.itemsize
        cuts = [divmod(specs[:layer].count(spec), self._table_layers) for layer, spec in enumerate(specs)]
        keys = [(spec, number) for spec, (number, _) in zip(specs, cuts, strict=True)]
        tables = list(dict.fromkeys(keys))
        self.windows = [spec.window for spec, _ in tables]
        self.layer_tables = [tables.index(key) for key in keys]
        self._places = [place for _, place in cuts]

    def allocate(self, pages: int) -> list[Tensor]:
        """Each layer's cache, not initialized."""
        shape = (pages, *self._page_shape)
        tensors = [
            torch.empty(shape, dtype=self._dtype, device=self._device) for _ in range(self._table_layers)
        ]
        return [tensors[place] for place in self._places]
