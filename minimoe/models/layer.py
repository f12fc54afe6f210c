"""A layer: a mixer and a feed-forward, each after a norm and each added to the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from minimoe import kernels
from minimoe.models.batch import Batch, CacheSpec, StateSpec
from minimoe.models.communicator import Communicator
from minimoe.models.feed_forward import MLP, Experts
from minimoe.models.parts import Norm

# A layer's last addition to the residual, not yet launched, since it fuses with whichever norm follows.
# Given that norm's weight and eps, it returns the normed rows and the residual.
Ending = Callable[[Tensor, float], tuple[Tensor, Tensor]]


class Mixer(Protocol):
    """What lets a token see those before it. A rank's result is its part of a sum."""

    @property
    def cache_spec(self) -> CacheSpec | StateSpec: ...

    def plan(self, batch: Batch, table: int) -> Any:
        """What a step needs worked out once, for all the layers that share a page table."""

    def __call__(self, x: Tensor, cache: Tensor, plan: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    norm: Norm  # before the mixer; the decoder applies it
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: MLP | Experts
    scale: float  # multiplies whatever is added to the residual
    communicator: Communicator | None  # the ranks, if this is one rank's share

    def __call__(
        self, x: Tensor, residual: Tensor, cache: Tensor, plan: Any, live: Tensor, wanted: Tensor | None
    ) -> Ending:
        """`x` is `residual` after `self.norm`. Both are [tokens, hidden]."""
        x = self.sum(self.mixer(x, cache, plan))
        norm = self.feed_forward_norm
        if isinstance(self.feed_forward, MLP):
            x, residual = kernels.add_rms_norm(x, residual, *norm, scale=self.scale)
            return partial(kernels.add_rms_norm, self.sum(self.feed_forward(x)), residual, scale=self.scale)

        x, residual, weights, order = kernels.add_norm_route(
            x,
            residual,
            *norm,
            self.feed_forward.router,
            scale=self.scale,
            live=live,
            wanted=wanted,
            prefetch=True,
        )
        choices = self.feed_forward(x, weights, order)
        if self.communicator:
            x = self.sum(kernels.unpermute(*choices))
            return partial(kernels.add_rms_norm, x, residual, scale=self.scale)
        return partial(kernels.unpermute_add_rms_norm, *choices, residual, scale=self.scale, prefetch=True)

    def sum(self, x: Tensor) -> Tensor:
        """The sum of all ranks' `x`."""
        return self.communicator.sum(x) if self.communicator else x
