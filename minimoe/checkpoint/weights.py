"""Reading matrices in whichever format a checkpoint stores them, and handing them to the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.formats.base import PLAIN, Format, Matrix
from minimoe.checkpoint.formats.fp8 import Fp8Blocks
from minimoe.checkpoint.formats.schemes import Quantization
from minimoe.checkpoint.formats.source import Part, Source
from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.kernels import reference
from minimoe.kernels.reference.linear import dequantize
from minimoe.kernels.types import PackedWeights, SwiGLU


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    dtype: torch.dtype  # of activations
    quantization: Quantization
    survey: bool = False  # only checking and sizing: no device's layout, or its limits, applies
    fp8_activations: bool = False  # for the FP8 matrices whose width is whole blocks
    invariant: bool = False  # whether a token's results must have the same bits in any step

    def cache_scale(self, attention: str, kind: str) -> float:
        """The FP8 cache's scale for "k" or "v", or 1 if none is stored. Of one for each head, the largest."""
        name = self.checkpoint.pick(*cache_scale_names(attention, kind))
        shape = self.checkpoint.shape(name)
        if shape is None or self.checkpoint.device.type == "meta":
            return 1.0
        return largest_scale(self.checkpoint.read(name, shape, torch.float32))

    def vector(self, name: str, size: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return self.checkpoint.read(name, (size,), dtype or self.dtype)

    def bias(self, parts: Sequence[Part]) -> Tensor:
        """Read the parts' biases, end to end."""
        bias = self.checkpoint.empty((sum(part.height for part in parts),), self.dtype)
        self.checkpoint.fill(bias, [(part.tensor("bias"), (part.rows,)) for part in parts])
        return bias

    def format(self, part: Part) -> Format:
        """The format that the stored tensors show. Where they leave a choice, the config makes it."""

        def stored(format: Format) -> bool:
            return self.checkpoint.dtype(part.tensor(format.key)) in format.types

        if stored(PLAIN):
            return PLAIN
        implied = self.quantization.format(part.name)
        format = next(filter(stored, (implied, *self.quantization.formats)), implied)
        if stored(Fp8Blocks()) and not stored(format):
            raise CheckpointError(
                f"the tensor {part.name} is FP8, but config.json has no FP8 quantization_config"
            )
        return format

    def matrix(self, parts: Sequence[Part], *, spare_rows: int = 0, lasting: bool = False) -> Matrix:
        """Read parts, one below the other. One product takes one format, so a mix is dequantised.

        `lasting` says that a plain result will be used as it is, and not packed.
        """
        source = Source(self.checkpoint, parts, self.dtype, spare_rows, lasting and not self.invariant)
        format, *others = set(map(self.format, parts))
        if others:
            return Matrix(PLAIN, self._dequantized(source))
        if format != PLAIN:
            for part in parts:
                _check_columns(part, format)
        return format.read(source)

    def plain(self, parts: Sequence[Part], *, spare_rows: int = 0, lasting: bool = True) -> Tensor:
        """Read parts for an operator that takes no quantised weights."""
        source = Source(self.checkpoint, parts, self.dtype, spare_rows, lasting)
        if all(self.format(part) == PLAIN for part in parts):
            return PLAIN.read(source).values
        return self._dequantized(source)

    def contiguous(self, view: Tensor, *, scratch: bool = False) -> Tensor:
        """A copy of a view of weights, in the layout that the kernels read."""
        out = self.checkpoint.empty(tuple(view.shape), view.dtype, scratch=scratch)
        if not self.survey:
            kernels.copy(out, view)
        return out

    def reorder(self, rows: Tensor, order: Tensor) -> Tensor:
        """`rows[order]`, where `order` is a permutation on the CPU."""
        return rows if self.survey else kernels.gather_rows(rows, order.int().to(rows.device))

    def pack(
        self, matrix: Matrix, count: int = 1, bias: Tensor | None = None, activation: SwiGLU | None = None
    ) -> PackedWeights:
        """Hand the rows to the kernels as `count` matrices. `bias` is [count, rows]."""
        format = matrix.format
        stack = matrix.stacked(count)
        stack.update(bias=bias, activation=activation)
        if self.survey or (format == PLAIN and self.dtype == torch.float32):  # packing serves bf16 products
            return reference.pack_weights(**stack)
        rounds = self.fp8_activations and isinstance(format, Fp8Blocks)
        whole_blocks = matrix.values.shape[1] % format.block == 0
        packed = kernels.pack_weights(**stack, fp8_activations=rounds and whole_blocks)
        return replace(packed, invariant=True) if self.invariant else packed

    def dense(self, matrix: Matrix, bias: Tensor | None = None) -> Tensor | PackedWeights:
        """A lone matrix for `kernels.linear`. A plain one stays as it is, for cuBLAS, without the bias."""
        if matrix.format == PLAIN and not self.invariant:
            return matrix.values
        return self.pack(matrix, 1, None if bias is None else bias[None])

    def _dequantized(self, source: Source) -> Tensor:
        out = source.empty(self.dtype, scratch=not source.lasting)
        start = 0
        for part in source.parts:
            matrix = self.matrix([part])
            if part.height and not out.is_meta:
                stack = reference.pack_weights(**matrix.stacked(1))
                out[start : start + part.height] = dequantize(stack, 0)
            start += part.height
        return out


def cache_scale_names(attention: str, kind: str) -> list[str]:
    return [f"{attention}.{key}" for key in (f"{kind}_scale", f"{kind}_proj.{kind}_scale", "kv_scale")]


def largest_scale(scales: Tensor) -> float:
    largest = float(scales.float().max()) if scales.numel() else 0.0
    return largest if 0 < largest < math.inf else 1.0  # tools leave zeros where they did not calibrate


def _check_columns(part: Part, format: Format) -> None:
    span = Span.of(part.columns)
    if held(span) % format.grain:
        raise CheckpointError(
            f"config.json gives {part.name} {held(span)} columns, "
            f"and its format needs a multiple of {format.grain}"
        )
    if span.start % format.block and held(span.blocks(format.block)) > 1:
        raise CheckpointError(
            f"{part.name} cannot be cut at column {span.start}: blocks of {format.block} share a scale"
        )
