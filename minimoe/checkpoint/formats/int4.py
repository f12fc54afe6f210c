"""4-bit integers, eight to an int32, as compressed-tensors, AWQ and GPTQ each lay them out.

A weight is (code - zero) * scale, with a zero point and a scale for each `block` of columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.formats.base import Format, Matrix
from minimoe.checkpoint.formats.source import Source
from minimoe.checkpoint.spans import held

WHOLE_ROW = 1 << 20  # as a block: wider than any matrix
KERNEL_COLUMNS = 32  # the kernels' blocks are multiples of this
_WORD = 8  # codes in an int32
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight rows lies, from the lowest bits up


def _unpack_rows(words: Tensor, nibbles: tuple[int, ...] = tuple(range(_WORD))) -> Tensor:
    """[matrices, rows / 8, columns] int32 to [matrices, rows, columns] uint8."""
    return torch.stack([(words >> 4 * nibble & 15).to(torch.uint8) for nibble in nibbles], 2).flatten(1, 2)


@dataclass(frozen=True)
class Int4(Format):
    """compressed-tensors' layout: the codes are packed along the columns, and the zeros along the rows."""

    key: str = "weight_packed"
    types: tuple[torch.dtype, ...] = (torch.int32,)
    grain: int = _WORD
    symmetric: bool = False

    def read(self, source: Source) -> Matrix:
        values = source.read(self.key, torch.int32, _WORD).view(torch.uint8)
        zeros = None
        if not self.symmetric:
            zeros = source.empty(torch.uint8, self.block)
            source.convert(zeros, "weight_zero_point", torch.int32, (_WORD, self.block), _unpack_rows)
        return Matrix(self, values, source.read("weight_scale", torch.float32, self.block), zeros)

    def for_packing(self, stack: Matrix) -> tuple[Matrix, tuple[int, int]]:
        columns = 2 * stack.values.shape[2]
        return stack, (1, min(self.block, -(-columns // KERNEL_COLUMNS) * KERNEL_COLUMNS))


@dataclass(frozen=True)
class Awq(Int4):
    """Every tensor is transposed. Codes and zeros are packed along the matrix's rows, in a shuffled order."""

    key: str = "qweight"

    def read(self, source: Source) -> Matrix:
        values = self._values(source)
        scales = source.empty(torch.float32, self.block)
        source.convert(scales, "scales", torch.float32, (1, self.block), lambda x: x, transposed=True)
        zeros = source.empty(torch.uint8, self.block)
        source.convert(zeros, "qzeros", torch.int32, (_WORD, self.block), self._zeros, transposed=True)
        return Matrix(self, values, scales, zeros)

    def _values(self, source: Source) -> Tensor:
        def paired(words: Tensor) -> Tensor:
            codes = _unpack_rows(words, _AWQ_NIBBLES)
            return codes[..., ::2] | codes[..., 1::2] << 4

        out = source.empty(torch.uint8, 2)
        return source.convert(out, self.key, torch.int32, (_WORD, 1), paired, transposed=True)

    def _zeros(self, words: Tensor) -> Tensor:
        return _unpack_rows(words, _AWQ_NIBBLES)


@dataclass(frozen=True)
class Gptq(Awq):
    """AWQ's tensors with no shuffle, and with the codes packed along the matrix's columns."""

    zeros_less_one: bool = True  # as in every version before "gptq_v2"

    def _values(self, source: Source) -> Tensor:
        self._require_order(source)
        out = source.empty(torch.int32, _WORD)
        source.convert(out, self.key, torch.int32, (1, _WORD), lambda x: x, transposed=True)
        return out.view(torch.uint8)

    def _zeros(self, words: Tensor) -> Tensor:
        return _unpack_rows(words + 0x11111111 if self.zeros_less_one else words)

    def _require_order(self, source: Source) -> None:
        """`g_idx` gives each column's block. A config can fail to say that the blocks are scattered."""
        checkpoint = source.checkpoint
        parts = [part for part in source.parts if checkpoint.has(part.tensor("g_idx"))]
        width = held(source.parts[0].columns)
        blocks = checkpoint.empty((len(parts), width), torch.int32, scratch=True)
        checkpoint.fill(blocks, [(part.tensor("g_idx"), (part.columns,)) for part in parts])
        if not blocks.is_meta and (scattered := (blocks.diff() < 0).any(1).nonzero()).numel():
            name = parts[int(scattered[0])].tensor("g_idx")
            raise CheckpointError(
                f"the tensor {name} reorders the columns (desc_act), which is not supported"
            )
