"""The formats of 4-bit floats (E2M1): MXFP4 and NVFP4."""

from dataclasses import dataclass

import torch

from minimoe.checkpoint.formats.base import Format, Matrix
from minimoe.checkpoint.formats.source import Source
from minimoe.checkpoint.spans import Span


@dataclass(frozen=True)
class Mxfp4(Format):
    """A power of two for each 32 columns, stored as its exponent plus 127."""

    key: str = "weight_blocks"
    types: tuple[torch.dtype, ...] = (torch.uint8,)
    block: int = 32
    grain: int = 32

    def read(self, source: Source) -> Matrix:
        values = source.empty(torch.uint8, 2)
        shapes = [
            (p.tensor(self.key), (*p.stack, p.rows, Span.of(p.columns).blocks(self.block), self.block // 2))
            for p in source.parts
        ]
        source.checkpoint.fill(values, shapes)
        return Matrix(self, values, source.read("weight_scales", torch.uint8, self.block))


@dataclass(frozen=True)
class Nvfp4(Format):
    """An FP8 scale for each 16 columns, and a float32 one for the matrix. The defaults are ModelOpt's."""

    types: tuple[torch.dtype, ...] = (torch.uint8,)
    block: int = 16
    grain: int = 16
    scalar_key: str = "weight_scale_2"
    divides: bool = False  # the matrix's scale is a divisor

    def read(self, source: Source) -> Matrix:
        values = source.read(self.key, torch.uint8, 2)
        scales = source.read("weight_scale", torch.float8_e4m3fn, self.block)
        row_scales = source.row_scales(self.scalar_key, inverted=self.divides)
        return Matrix(self, values, scales, row_scales=row_scales)
