"""Twins of the copies and reorders."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy(dst: Tensor, src: Tensor) -> None:
    dst.copy_(src)


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    if len(x) == 0:
        return x.new_zeros(len(index), *x.shape[1:])
    rows = x.index_select(0, index.clamp(0, len(x) - 1))
    bits(rows)[(index < 0) | (index >= len(x))] = 0
    return rows


def scatter_rows(out: Tensor, index: Tensor, rows: Tensor) -> None:
    kept = (index >= 0) & (index < len(out))
    bits(out)[index[kept]] = bits(rows)[kept]


def last_tokens(x: Tensor, starts: Tensor) -> Tensor:
    return gather_rows(x, torch.where(starts[1:] > starts[:-1], starts[1:] - 1, -1))


def fold(
    x: Tensor,
    tile: tuple[int, int],
    *,
    heights: Sequence[int] | None = None,
    widths: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    count, height, width = x.shape
    rows, down = _places([height] if heights is None else heights, tile[0])
    columns, across = _places([width] if widths is None else widths, tile[1])
    padded = x.new_zeros(count, down * tile[0], across * tile[1], dtype=dtype)
    bits(padded)[:, rows[:, None], columns] = bits(x.to(padded.dtype))
    return padded.view(count, down, tile[0], across, tile[1]).transpose(2, 3).contiguous()


def unfold(
    tiles: Tensor, *, heights: Sequence[int], widths: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    count, down, across, tile_height, tile_width = tiles.shape
    rows, _ = _places(heights, tile_height)
    columns, _ = _places(widths, tile_width)
    padded = tiles.transpose(2, 3).reshape(count, down * tile_height, across * tile_width)
    return bits(padded)[:, rows[:, None], columns].view(tiles.dtype).to(dtype or tiles.dtype)


def _places(segments: Sequence[int], tile: int) -> tuple[Tensor, int]:
    """Where each index lies once every segment is padded to whole tiles, and how many tiles that makes."""
    places: list[int] = []
    tiles = 0
    for length in segments:
        places.extend(range(tiles * tile, tiles * tile + length))
        tiles += -(-length // tile)
    return torch.tensor(places, dtype=torch.int64), tiles


def bits(x: Tensor) -> Tensor:
    """`x` as integers, which torch can index and fill whatever the element type."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
