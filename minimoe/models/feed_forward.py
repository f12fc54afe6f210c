"""A layer's feed-forward: one MLP, or a mixture of experts. A rank computes its own part of the sum."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights, Router, RowOrder


@dataclass(frozen=True)
class MLP:
    """Two products with a gated activation between them: of one MLP, or of a stack of experts."""

    gate_up: PackedWeights
    down: PackedWeights

    def __call__(
        self,
        x: Tensor,
        offsets: Tensor | None = None,
        source: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if offsets is not None:  # this waits for the router, so the final sum may read its weights early
            return kernels.grouped_mlp(x, self.gate_up, self.down, offsets, source, out=out)
        x = kernels.grouped_linear(x, self.gate_up, source=source, prefetch=True)  # [tokens, inner]
        return kernels.grouped_linear(x, self.down, out=out, prefetch=True)  # [tokens, hidden]


class Choices(NamedTuple):
    """The experts' results before their weighted sum, as `kernels.unpermute` takes them."""

    rows: Tensor  # [tokens * choices, hidden], sorted by expert
    places: Tensor  # [tokens, choices]: each choice's row
    weights: Tensor  # [tokens, choices]


@dataclass(frozen=True)
class Experts:
    router: Router
    stack: MLP  # this rank's experts; shared ones follow the routed ones
    apart: MLP | None = None  # the shared experts instead, if their width or format is not the others'

    def __call__(self, x: Tensor, weights: Tensor, order: RowOrder) -> Choices:
        count = self.stack.down.shape[0]
        rows = self.stack(x, order.offsets[: count + 1], order.source)
        if self.apart:  # its rows follow the others'
            self.apart(x, order.offsets[count:], order.source, rows)
        return Choices(rows, order.rows, weights)
