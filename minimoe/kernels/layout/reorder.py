"""Reorders: rows by an index, and matrices into tiles and back."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.kernels.layout.copy import WORDS, check_cast, check_movable, copy
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import check, require, vector_bytes
from minimoe.kernels.runtime.dispatch import divert_cpu, operator

_THREADS = 256
_PARTS = 4  # words that each thread has in flight


@operator
def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`out[i] = x[index[i]]`, or zeros where the index is negative or past the last row.

    `x` has any element type and any number of dimensions; each `x[r]` is contiguous. `index` is int32.
    """
    _check_rows("x", x)
    check("index", index, torch.int32, (None,), x.device)
    divert_cpu(x)
    out = x.new_empty((len(index), *x.shape[1:]))
    _move_rows("kGather", out, x, index, len(out), len(x))
    return out


@operator
def scatter_rows(out: Tensor, index: Tensor, rows: Tensor) -> None:
    """`out[index[i]] = rows[i]`, skipping an index that is negative or past the last row.

    The other indices must be distinct. Types and layouts are as for `gather_rows`.
    """
    _check_rows("out", out)
    check("index", index, torch.int32, (None,), out.device)
    _check_rows("rows", rows)
    shape = [len(index), *out.shape[1:]]
    require(list(rows.shape) == shape, f"rows must have the shape {shape}, not {list(rows.shape)}")
    require(rows.dtype == out.dtype, f"rows must be {out.dtype}, not {rows.dtype}")
    require(rows.device == out.device, f"rows must be on {out.device}, not on {rows.device}")
    divert_cpu(out)
    _move_rows("kScatter", out, rows, index, len(rows), len(out))


@operator
def last_tokens(x: Tensor, starts: Tensor) -> Tensor:
    """The last row of each sequence `x[starts[i] : starts[i + 1]]`, or zeros if it is empty."""
    _check_rows("x", x)
    check("starts", starts, torch.int32, (None,), x.device)
    require(len(starts) > 0, "starts must hold one more entry than there are sequences")
    divert_cpu(x)
    out = x.new_empty((len(starts) - 1, *x.shape[1:]))
    _move_rows("kLastToken", out, x, starts, len(out), len(x))
    return out


def _check_rows(name: str, x: Tensor) -> None:
    check_movable(name, x)
    require(x.ndim > 0, f"{name} must have at least one dimension")
    require(x.is_cpu or x.is_contiguous() or x[0].is_contiguous(), f"{name} must have contiguous rows")


def _move_rows(kind: str, dst: Tensor, src: Tensor, index: Tensor, count: int, limit: int) -> None:
    elements = math.prod(dst.shape[1:])
    if elements == 0:
        return
    dst, src = (t.as_strided((len(t), elements), (t.stride(0), 1)) for t in (dst, src))
    word = vector_bytes(dst, src)
    width = elements * dst.element_size() // word
    across = width if width <= 32 else min(_THREADS, -(-width // (32 * _PARTS)) * 32)
    block = (across, _THREADS // across)
    stretches = -(-width // (across * _PARTS))
    blocks = -(-count // block[1]) * stretches
    to, source = (struct.pack("Qq", t.data_ptr(), t.stride(0) * t.element_size() // word) for t in (dst, src))
    kernel = jit.Kernel("layout/reorder.cu", f"move_rows<{WORDS[word]}, Move::{kind}, {_PARTS}>")
    jit.launch(kernel, dst.device, blocks, block, to, source, index, count, limit, width, stretches)


@operator
def fold(
    x: Tensor,
    tile: tuple[int, int],
    *,
    heights: Sequence[int] | None = None,
    widths: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Cut `[N, H, W]` into zero-padded tiles: `[N, tiles down, tiles across, *tile]`.

    `heights` and `widths` split H and W into segments, each of which starts a new tile; by default
    there is one. `dtype` casts between float32 and bf16.
    """
    check_movable("x", x)
    check_cast("dtype", dtype or x.dtype, x.dtype)
    require(x.ndim == 3, f"x must have the shape [N, H, W], not {list(x.shape)}")
    require(len(tile) == 2 and min(tile) > 0, f"tile must be a positive height and width, not {tile}")
    heights, widths = [x.shape[1]] if heights is None else heights, [x.shape[2]] if widths is None else widths
    require(sum(heights) == x.shape[1], f"heights must add up to {x.shape[1]}, not {sum(heights)}")
    require(sum(widths) == x.shape[2], f"widths must add up to {x.shape[2]}, not {sum(widths)}")
    (rows, down), (columns, across) = _runs("heights", heights, tile[0]), _runs("widths", widths, tile[1])
    divert_cpu(x)
    tiles = x.new_empty((len(x), down, across, *tile), dtype=dtype)
    for run in rows:
        tiles[:, run.tiles, :, run.filled :].zero_()
    for run in columns:
        tiles[:, :, run.tiles, :, run.filled :].zero_()
    for plain, tiled in _pieces(x, tiles, rows, columns):
        copy(tiled, plain)
    return tiles


@operator
def unfold(
    tiles: Tensor, *, heights: Sequence[int], widths: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """Reverse `fold` with the same segments, giving `[N, sum(heights), sum(widths)]`."""
    check_movable("tiles", tiles)
    check_cast("dtype", dtype or tiles.dtype, tiles.dtype)
    shape = list(tiles.shape)
    require(len(shape) == 5 and min(shape[3:]) > 0, f"tiles must have the shape that fold gives, not {shape}")
    (rows, down), (columns, across) = _runs("heights", heights, shape[3]), _runs("widths", widths, shape[4])
    require(down == shape[1], f"heights must fill {shape[1]} tiles, not {down}")
    require(across == shape[2], f"widths must fill {shape[2]} tiles, not {across}")
    divert_cpu(tiles)
    x = tiles.new_empty((len(tiles), sum(heights), sum(widths)), dtype=dtype)
    for plain, tiled in _pieces(x, tiles, rows, columns):
        copy(plain, tiled)
    return x


class _Run(NamedTuple):
    """Consecutive tiles along one axis, each of which holds `filled` of the matrix's indices."""

    indices: slice
    tiles: slice
    filled: int


def _runs(name: str, segments: Sequence[int], side: int) -> tuple[list[_Run], int]:
    """Each segment's whole tiles and its padded one, and the number of tiles in all."""
    require(all(length >= 0 for length in segments), f"{name} must not be negative: {list(segments)}")
    runs, index, tile = [], 0, 0
    for length in segments:
        for count, filled in (length // side, side), (1, length % side):
            if count and filled:
                runs.append(_Run(slice(index, index + count * filled), slice(tile, tile + count), filled))
                index, tile = index + count * filled, tile + count
    return runs, tile


def _pieces(
    x: Tensor, tiles: Tensor, rows: list[_Run], columns: list[_Run]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the matrices and of their tiles that hold the same elements in the same order."""
    for row, column in itertools.product(rows, columns):
        tiled = tiles[:, row.tiles, column.tiles, : row.filled, : column.filled].transpose(2, 3)
        yield x[:, row.indices, column.indices].view(tiled.shape), tiled
