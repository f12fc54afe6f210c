"""Reading matrices in whichever format a checkpoint stores them, and handing them to the kernels."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minimoe import kernels
from minimoe.checkpoint.config import Config
from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Checkpoint, Parts
from minimoe.kernels.types import PackedWeights, SwiGLU
from minimoe.models.parts import Linear

FP8_BLOCK = 128  # rows and columns that share a scale in a checkpoint
_FP8_ROWS = 8  # rows that share one once read: finer, so that matrices can be joined


class Matrix(NamedTuple):
    """A matrix or a stack of them, read but not yet packed."""

    values: Tensor  # [..., rows, columns]
    scales: Tensor | None = None  # FP8: [..., rows / 8, columns / 128]; MXFP4: [..., rows, columns / 32]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        """Rearrange the values and their scales alike."""
        return Matrix(function(self.values), None if self.scales is None else function(self.scales))

    def stack(self, groups: int) -> "Matrix":
        """See the rows as `groups` matrices."""
        return self.map(lambda tensor: tensor.view(groups, -1, tensor.shape[-1]))


def read_quantization(config: Config) -> str | None:
    """Return "fp8", "mxfp4" or None, and refuse any other scheme."""
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    method = section.choice("quant_method", ["fp8", "mxfp4"])
    if method == "fp8":
        section.choice("weight_block_size", [[FP8_BLOCK, FP8_BLOCK]])
        section.choice("fmt", ["e4m3"], "e4m3")
        section.choice("activation_scheme", ["dynamic"], "dynamic")
    elif config.text("model_type") != "gpt_oss":
        raise section.error("quant_method", "only gpt_oss is supported in MXFP4")
    return method


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    dtype: torch.dtype  # of activations
    quantization: str | None
    survey: bool = False  # only checking and sizing: no device's layout, or its limits, applies
    fp8_activations: bool = False  # for the FP8 matrices whose width is whole blocks

    def vector(self, name: str, size: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return self.checkpoint.read(name, (size,), dtype or self.dtype)

    def plain(self, parts: Parts, *, spare_rows: int = 0, scratch: bool = False) -> Tensor:
        """Read unquantised matrices, one below the other. Stored bf16 is never widened."""
        narrow = all(self.checkpoint.dtype(name) == torch.bfloat16 for name in parts)
        return self._join(parts, torch.bfloat16 if narrow else self.dtype, spare_rows, scratch)

    def matrix(self, parts: Parts, *, spare_rows: int = 0, scratch: bool = True) -> Matrix:
        """Read plain or FP8 matrices, one below the other. `scratch` says that they will be packed."""
        first = next(iter(parts))
        stored = self.checkpoint.dtype(first)
        if not (stored == torch.float8_e4m3fn if stored else self.quantization == "fp8"):
            return Matrix(self.plain(parts, spare_rows=spare_rows, scratch=scratch))
        if self.quantization != "fp8":
            raise CheckpointError(
                f"the tensor {first} is FP8, but config.json has no FP8 quantization_config"
            )
        values = self._join(parts, torch.float8_e4m3fn, spare_rows, scratch=True)
        return Matrix(values, self._fp8_scales(parts, spare_rows))

    def dequantized(self, name: str, rows: Dim, columns: int) -> Tensor:
        """Read a matrix in the activations' type, for a product that torch does."""
        values, scales = self.matrix({name: (rows, columns)})
        out = self.checkpoint.empty((held(rows), columns), self.dtype)
        if scales is not None and not out.is_meta:
            scales = scales.repeat_interleave(_FP8_ROWS, 0).repeat_interleave(FP8_BLOCK, 1)
            values = values.float() * scales[:, :columns]
        return out.copy_(values)

    def copy(self, dst: Tensor, src: Tensor) -> None:
        """Move weights between two views, on their way to the layout that the kernels read."""
        if not self.survey:
            kernels.copy(dst, src)

    def pack(
        self, stack: Matrix, bias: Tensor | None = None, activation: SwiGLU | None = None
    ) -> PackedWeights:
        values, scales = stack
        if self.survey or (scales is None and self.dtype == torch.float32):  # packing serves bf16 products
            groups, rows, columns = values.shape
            return PackedWeights("plain", (groups, rows, columns), activation, values, scales, bias)
        rounds = self.fp8_activations and scales is not None and values.shape[2] % FP8_BLOCK == 0
        return kernels.pack_weights(
            values, scales, bias, activation=activation, block=(_FP8_ROWS, FP8_BLOCK), fp8_activations=rounds
        )

    def projection(self, modules: Mapping[str, Dim], columns: Dim) -> Matrix:
        """Read modules that share an input, given with their rows, as one matrix for `linear`."""
        return self.matrix(
            {f"{name}.weight": (rows, columns) for name, rows in modules.items()}, scratch=False
        )

    def bias(self, modules: Mapping[str, Dim]) -> Tensor:
        """Read the modules' biases, end to end."""
        bias = self.checkpoint.empty((sum(map(held, modules.values())),), self.dtype)
        self.checkpoint.fill(bias, {f"{name}.bias": (rows,) for name, rows in modules.items()})
        return bias

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        """Plain matrices stay as they are, for cuBLAS. FP8 ones are packed."""
        if matrix.scales is None:
            return Linear(matrix.values, bias)
        return Linear(self.pack(matrix.stack(1), None if bias is None else bias[None]))

    def _join(self, parts: Parts, dtype: torch.dtype, spare_rows: int, scratch: bool) -> Tensor:
        rows = sum(math.prod(map(held, shape[:-1])) for shape in parts.values())
        columns = held(next(iter(parts.values()))[-1])
        out = self.checkpoint.empty((rows + spare_rows, columns), dtype, scratch=scratch)
        self.checkpoint.fill(out, parts)
        return out

    def _fp8_scales(self, parts: Parts, spare_rows: int) -> Tensor:
        shapes, repeats = {}, []
        for name, (*groups, height, width) in parts.items():
            if (rows := held(height)) % _FP8_ROWS:
                raise CheckpointError(f"the FP8 tensor {name} has {rows} rows, not a multiple of {_FP8_ROWS}")
            span = Span.of(height)
            blocks = span.blocks(FP8_BLOCK)
            shapes[f"{name}_scale_inv"] = (*groups, blocks, Span.of(width).blocks(FP8_BLOCK))
            edges = [span.start, *(block * FP8_BLOCK for block in blocks.indices[1:]), span.stop]
            heights = [(end - start) // _FP8_ROWS for start, end in itertools.pairwise(edges) if end > start]
            repeats += heights * math.prod(map(held, groups))
        stored = self._join(shapes, torch.float32, 0, scratch=True)
        repeats.append(spare_rows // _FP8_ROWS)  # these gather a row past the last, which gives zeros
        if self.survey:
            return stored.new_empty(sum(repeats), stored.shape[1])
        index = np.arange(len(repeats), dtype=np.int32).repeat(repeats)
        return kernels.gather_rows(stored, torch.from_numpy(index).to(stored.device))
