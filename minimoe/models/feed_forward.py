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
        # For experts, the first product must lack prefetch. It is the launch that waits for the router, whose
        # offsets and weights the second product and the final sum read ahead of their own waits.
        x = kernels.grouped_linear(
            x, self.gate_up, offsets, source, prefetch=offsets is None
        )  # [rows, inner]
        return kernels.grouped_linear(x, self.down, offsets, out=out, prefetch=True)  # [rows, hidden]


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
