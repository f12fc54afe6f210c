"""The two smallest parts of a layer."""

from dataclasses import dataclass

from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights


@dataclass(frozen=True)
class Linear:
    weight: Tensor | PackedWeights  # plain [rows, columns], or FP8 with its bias packed in
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, prefetch=True)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm's numbers. It has no forward pass, as it runs fused with its neighbours."""

    weight: Tensor
    eps: float
