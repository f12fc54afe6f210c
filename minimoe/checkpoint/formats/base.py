"""What a format is, and the plain one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minimoe.checkpoint.formats.source import Source


@dataclass(frozen=True)
class Matrix:
    """A matrix that is read but not yet packed. Each tensor has a row for each of the matrix's."""

    format: "Format"
    values: Tensor  # [rows, columns], or two columns to a byte with the even one in the low nibble
    scales: Tensor | None = None  # [rows, blocks of columns]
    zeros: Tensor | None = None  # [rows, blocks of columns]
    row_scales: Tensor | None = None  # [rows, 1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        """Rearrange the rows of all its tensors alike."""
        others = (None if x is None else function(x) for x in (self.scales, self.zeros, self.row_scales))
        return Matrix(self.format, function(self.values), *others)


@dataclass(frozen=True)
class Format:
    """One way to store a matrix. This class is the plain way, and each quantised format refines it."""

    key: str = "weight"  # the tensor that holds its values
    types: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)  # of that tensor
    block: int = 1  # columns that share a scale
    grain: int = 1  # a width is a multiple of this

    def read(self, source: Source) -> Matrix:
        """Stored bf16 is never widened."""
        narrow = all(source.checkpoint.dtype(part.name) == torch.bfloat16 for part in source.parts)
        dtype = torch.bfloat16 if narrow else source.dtype
        return Matrix(self, source.read(self.key, dtype, scratch=not source.lasting))

    def decode(self, values: Tensor) -> Tensor:
        """[rows, columns] float32: the numbers that the codes stand for, before zero points and scales."""
        return values.float()

    def dequantize(self, matrix: Matrix) -> Tensor:
        """[rows, columns] float32."""
        weights = self.decode(matrix.values)
        blocks = torch.arange(weights.shape[1], device=weights.device) // self.block
        if matrix.zeros is not None:
            weights = weights - matrix.zeros[:, blocks]
        if matrix.scales is not None:
            weights = weights * matrix.scales.float()[:, blocks]
        return weights if matrix.row_scales is None else weights * matrix.row_scales

    def for_packing(self, stack: Matrix) -> tuple[Matrix, tuple[int, int]]:
        """A stack [matrices, rows, ...] as `kernels.pack_weights` takes it, and the block of its scales."""
        row_scales = None if stack.row_scales is None else stack.row_scales[..., 0]
        return replace(stack, row_scales=row_scales), (1, self.block)


PLAIN = Format()
