"""The two smallest parts of a layer."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights


@dataclass(frozen=True)
class Linear:
    weight: Tensor | PackedWeights  # plain [rows, columns], or quantised with its bias packed in
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, prefetch=True)


class Norm(NamedTuple):
    """An RMSNorm's numbers, in the operators' order. It has no forward pass, as it runs fused."""

    weight: Tensor
    eps: float
