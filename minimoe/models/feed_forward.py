"""A layer's feed-forward half: dense, or a mixture of experts.

Both fuse with the residual additions and norms on either side of them. So each takes the attention's
result `x`, not yet added to `residual`, and returns the next layer's normed input and the new residual.
`scale` multiplies whatever is added to the residual. In a split model, each rank computes a part of the
result, and `communicator` sums the parts before that addition.
"""

from dataclasses import dataclass

from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights, Router
from minimoe.models.communicator import Communicator
from minimoe.models.parts import Norm


@dataclass(frozen=True)
class Dense:
    gate_up: PackedWeights
    down: PackedWeights

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        before: Norm,
        after: Norm,
        scale: float,
        live: Tensor,
        communicator: Communicator | None,
    ) -> tuple[Tensor, Tensor]:
        x, residual = kernels.add_rms_norm(x, residual, before.weight, before.eps, scale=scale)
        x = kernels.grouped_linear(x, self.gate_up, prefetch=True)
        x = kernels.grouped_linear(x, self.down, prefetch=True)
        return kernels.add_rms_norm(
            communicator.sum(x) if communicator else x, residual, after.weight, after.eps, scale=scale
        )


@dataclass(frozen=True)
class Experts:
    router: Router
    gate_up: PackedWeights  # one group an expert; shared experts follow the routed ones
    down: PackedWeights

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        before: Norm,
        after: Norm,
        scale: float,
        live: Tensor,
        communicator: Communicator | None,
    ) -> tuple[Tensor, Tensor]:
        x, residual, weights, order = kernels.add_norm_route(
            x, residual, before.weight, before.eps, self.router, scale=scale, live=live, prefetch=True
        )
        # No prefetch: this launch must wait for the router, since the later ones read its results early.
        x = kernels.grouped_linear(x, self.gate_up, order.offsets, order.source)
        x = kernels.grouped_linear(x, self.down, order.offsets, prefetch=True)
        if communicator:
            x = communicator.sum(kernels.unpermute(x, order.rows, weights))
            return kernels.add_rms_norm(x, residual, after.weight, after.eps, scale=scale)
        return kernels.unpermute_add_rms_norm(
            x, order.rows, weights, residual, after.weight, after.eps, scale=scale, prefetch=True
        )
