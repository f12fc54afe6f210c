"""FP8 E4M3, with a scale for each block, or for each tensor or row."""

from dataclasses import dataclass, replace

import torch

from minimoe.checkpoint.formats.base import Format, Matrix
from minimoe.checkpoint.formats.source import Source

_KERNEL_ROWS = 8  # the fewest rows that share a scale in the kernels


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """A scale for each square block."""

    types: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)
    block: int = 128
    scale_key: str = "weight_scale_inv"  # a multiplier, in spite of its name

    def read(self, source: Source) -> Matrix:
        values = source.read(self.key, torch.float8_e4m3fn)
        scales = source.convert(
            source.empty(torch.float32, self.block),
            self.scale_key,
            torch.float32,
            (self.block, self.block),
            lambda stored: stored.repeat_interleave(self.block, 1),
        )
        return Matrix(self, values, scales)

    def for_packing(self, stack: Matrix) -> tuple[Matrix, tuple[int, int]]:
        """Joining and reordering have broken up the blocks, but at real sizes no run of 8 rows."""
        scales = stack.scales
        assert scales is not None
        if scales.shape[1] % _KERNEL_ROWS == 0:
            runs = scales.unflatten(1, (-1, _KERNEL_ROWS))
            if scales.is_meta or torch.equal(runs, runs[:, :, :1].expand(runs.shape)):
                return replace(stack, scales=runs[:, :, 0].contiguous()), (_KERNEL_ROWS, self.block)
        return stack, (1, self.block)


@dataclass(frozen=True)
class Fp8Rows(Format):
    """A scale for the whole matrix, or for each row."""

    types: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)

    def read(self, source: Source) -> Matrix:
        values = source.read(self.key, torch.float8_e4m3fn)
        return Matrix(self, values, row_scales=source.row_scales("weight_scale"))
