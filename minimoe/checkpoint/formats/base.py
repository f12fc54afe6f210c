"""What a format is, and the plain one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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

    def stacked(self, count: int) -> dict[str, Any]:
        """The arguments of `kernels.pack_weights`, for these rows as `count` matrices."""
        stack, block = self.format.for_packing(self.map(lambda rows: rows.unflatten(0, (count, -1))))
        row_scales = None if stack.row_scales is None else stack.row_scales[..., 0]
        scaling = {"scales": stack.scales, "zeros": stack.zeros, "row_scales": row_scales}
        return {"weight": stack.values, "block": block, **scaling}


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

    def for_packing(self, stack: Matrix) -> tuple[Matrix, tuple[int, int]]:
        """A stack [matrices, rows, ...] with the scales that the kernels take, and the block of those."""
        return stack, (1, self.block)


PLAIN = Format()
