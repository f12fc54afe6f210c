"""Layers of one kind launch the same kernels, so one of each is enough to compile them or to check them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

from minimoe.models.decoder import Decoder
from minimoe.models.layer import Ending, Layer


def first_of_each_kind(model: Decoder) -> list[int]:
    firsts: dict[str, int] = {}
    for index, layer in enumerate(model.layers):
        firsts.setdefault(repr(_outline(layer)), index)
    return list(firsts.values())


@contextmanager
def skipping_repeats(model: Decoder) -> Iterator[None]:
    """Within this, a layer of a kind that has run does nothing. Ranks run all: their kinds may differ."""
    layers: Any = model.layers
    whole = list(layers)
    if not model.communicator:
        # The last layer ends in another norm, and skips tokens.
        for index in set(range(len(whole) - 1)) - set(first_of_each_kind(model)):
            layers[index] = _Skipped(whole[index])
    try:
        yield
    finally:
        layers[:] = whole


class _Skipped:
    def __init__(self, layer: Layer) -> None:
        self.norm = layer.norm
        self.mixer = layer.mixer

    def __call__(self, x: Tensor, residual: Tensor, *others: Any) -> Ending:
        return lambda weight, eps: (x, residual)


def _outline(part: object) -> object:
    """All that shapes a layer's kernels. Numbers that are only arguments do not."""
    if isinstance(part, Tensor):
        return part.shape, part.dtype
    if is_dataclass(part):
        return type(part), _outline(list(vars(part).values()))
    if isinstance(part, list | tuple):
        return list(map(_outline, part))
    return part if isinstance(part, int | str | None) else type(part)
