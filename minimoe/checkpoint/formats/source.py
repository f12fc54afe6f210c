"""The stored matrices that make one product, and the reading of their tensors row by row."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Checkpoint

_CONVERTED_BYTES = 8 << 20  # at a time, so that torch's temporaries leave no large holes among the weights


class Part(NamedTuple):
    """A stored matrix or a stack of them. Of a dimension that is a `Span`, only that part is read."""

    name: str  # of its tensor when it is not quantised
    rows: Dim
    columns: Dim
    stack: tuple[Dim, ...] = ()

    @property
    def height(self) -> int:
        return math.prod(map(held, self.stack)) * held(self.rows)

    def tensor(self, key: str) -> str:
        """The name of one of its tensors, such as "weight_scale". A stack's name may lack the ".weight"."""
        if self.name.endswith(".weight"):
            return self.name.removesuffix("weight") + key
        return self.name + key.removeprefix("weight")


@dataclass(frozen=True)
class Source:
    """Parts of one width, one below the other. Whatever is read from them has a row for each of theirs."""

    checkpoint: Checkpoint
    parts: Sequence[Part]
    dtype: torch.dtype  # of activations
    spare_rows: int = 0  # of zeros, below the parts
    lasting: bool = False  # plain values will be used as they are read, and not packed

    def empty(self, dtype: torch.dtype, columns: int = 1, *, scratch: bool = True) -> Tensor:
        """Room for an element for each row and each `columns` columns."""
        height = sum(part.height for part in self.parts)
        width = held(Span.of(self.parts[0].columns).blocks(columns))
        out = self.checkpoint.empty((height + self.spare_rows, width), dtype, scratch=scratch)
        if self.spare_rows:
            out[height:].view(torch.uint8).zero_()
        return out

    def read(self, key: str, dtype: torch.dtype, columns: int = 1, *, scratch: bool = True) -> Tensor:
        """Read the tensors that store an element for each row and each `columns` columns."""
        out = self.empty(dtype, columns, scratch=scratch)
        shapes = [(p.tensor(key), (*p.stack, p.rows, Span.of(p.columns).blocks(columns))) for p in self.parts]
        self.checkpoint.fill(out, shapes)
        return out

    def convert(
        self,
        out: Tensor,
        key: str,
        dtype: torch.dtype,
        block: tuple[int, int],
        expand: Callable[[Tensor], Tensor],
        *,
        transposed: bool = False,
    ) -> Tensor:
        """Fill and return `out`, from tensors that store an element for each `block` of rows and columns.

        `expand` takes [matrices, blocks of rows, blocks of columns] to [matrices, rows, out's width].
        """
        for parts, target in self._runs(out):
            rows = Span.of(parts[0].rows)
            blocks = rows.blocks(block[0]), Span.of(parts[0].columns).blocks(block[1])
            stored = self._read_alike(parts, key, dtype, blocks[::-1] if transposed else blocks)
            if out.is_meta:
                continue
            skipped = rows.start % block[0]
            step = max(1, _CONVERTED_BYTES // max(1, stored[:1].nbytes))
            for goal, piece in zip(target.split(step), stored.split(step), strict=True):
                goal.copy_(expand(piece.mT if transposed else piece)[:, skipped : skipped + held(rows)])
        return out

    def row_scales(self, key: str, *, inverted: bool = False) -> Tensor:
        """[rows, 1] float32, from tensors that hold a scale for each matrix or for each row."""
        out = self.empty(torch.float32, Span.of(self.parts[0].columns).whole)
        for parts, target in self._runs(out, key):
            shape = (self.checkpoint.shape(parts[0].tensor(key)) or ())[len(parts[0].stack) :]
            dims = (parts[0].rows, *[1] * (len(shape) - 1)) if math.prod(shape) != 1 else shape
            stored = self._read_alike(parts, key, torch.float32, dims)
            if target.numel() and not out.is_meta:
                target.copy_((stored.reciprocal() if inverted else stored).view(len(target), -1, 1))
        return out

    def _runs(self, out: Tensor, key: str = "") -> Iterator[tuple[list[Part], Tensor]]:
        """Parts of one shape, as experts are, are read together. Each run has its [matrices, rows, width]."""

        def shapes(part: Part) -> object:
            return part[1:], key and self.checkpoint.shape(part.tensor(key))

        start = 0
        for _, run in itertools.groupby(self.parts, shapes):
            parts = list(run)
            count = len(parts) * math.prod(map(held, parts[0].stack))
            end = start + len(parts) * parts[0].height
            yield parts, out[start:end].view(count, held(parts[0].rows), out.shape[1])
            start = end

    def _read_alike(self, parts: list[Part], key: str, dtype: torch.dtype, dims: tuple[Dim, ...]) -> Tensor:
        count = len(parts) * math.prod(map(held, parts[0].stack))
        stored = self.checkpoint.empty((count, *map(held, dims)), dtype, scratch=True)
        self.checkpoint.fill(stored, [(part.tensor(key), (*part.stack, *dims)) for part in parts])
        return stored
