import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.compare import assert_equal
from tests.kernels.inputs import FP8, ints, randn, random_bits, sanitized

BF16, F32 = torch.bfloat16, torch.float32
ROWS = [  # a row's shape and type
    sanitized((2880,), BF16),
    sanitized((), torch.int32),
    ((), torch.int64),
    ((3,), F32),
    ((1001,), FP8),
    ((33,), BF16),
    ((2, 8, 16, 72), BF16),
]


@pytest.mark.parametrize(("row", "dtype"), ROWS, ids=str)
@pytest.mark.parametrize("count", [1, 301])
def test_gather_rows(device, row, dtype, count):
    x = random_bits(100, *row, device=device, dtype=dtype)[::2]
    index = torch.randint(-3, 53, (count,), device=device, dtype=torch.int32)
    index[0] = 49
    assert_equal(kernels.gather_rows(x, index), reference.gather_rows(x, index))


@pytest.mark.parametrize(("row", "dtype"), ROWS, ids=str)
@pytest.mark.parametrize("count", [1, 301])
def test_scatter_rows(device, row, dtype, count):
    got = random_bits(640, *row, device=device, dtype=dtype)
    want, rows = got.clone(), random_bits(count, *row, device=device, dtype=dtype)
    index = torch.randperm(330, device=device)[:count].int() - 10
    kernels.scatter_rows(got[10:610:2], index, rows)
    reference.scatter_rows(want[10:610:2], index, rows)
    assert_equal(got, want)


@pytest.mark.sanitize
@pytest.mark.also_on_cpu
def test_rows_by_example(device):
    x = ints([10, 11, 12, 13, 14], device)
    assert kernels.gather_rows(x, ints([4, -1, 0, 5, 4], device)).tolist() == [14, 0, 10, 0, 14]
    assert kernels.last_tokens(x[:, None], ints([0, 0, 3, 3, 4, 5, 5], device)).tolist() == [
        [value] for value in (0, 12, 0, 13, 14, 0)
    ]
    kernels.scatter_rows(x, ints([-1, 2, 5], device), ints([7, 8, 9], device))
    assert x.tolist() == [10, 11, 8, 13, 14]


def test_last_tokens(device):
    starts = torch.randint(4, (1793,), device=device).cumsum(0).int()
    x = randn(int(starts[-1]), 2880 + 64, device=device)[:, 64:]
    assert_equal(kernels.last_tokens(x, starts), reference.last_tokens(x, starts))


FOLDS = {  # matrices, heights, widths, tile
    "one-tile": (1, [16], [64], (16, 64)),
    "padded": (3, [37], [100], (16, 64)),
    "segments": (2, [5, 0, 32, 41], [64, 3, 136], (16, 64)),
    "odd-tile": (2, [7, 8], [9], (3, 5)),
    "large": (4, [2880, 2880], [2880], (128, 128)),
}


@pytest.mark.parametrize("name", [sanitized(n) if n == "segments" else n for n in FOLDS])
@pytest.mark.parametrize(("dtype", "tile_type"), [(BF16, BF16), (BF16, F32), (FP8, FP8)], ids=str)
def test_fold_and_unfold(device, name, dtype, tile_type):
    count, heights, widths, tile = FOLDS[name]
    segments = {"heights": heights, "widths": widths}
    x = randn(count, sum(heights), sum(widths), device=device, dtype=dtype)
    tiles = kernels.fold(x, tile, dtype=tile_type, **segments)
    assert_equal(tiles, reference.fold(x, tile, dtype=tile_type, **segments), "tiles")
    assert_equal(kernels.unfold(tiles, dtype=dtype, **segments), x, "the round trip")


def test_fold_a_transposed_view(device):
    x = randn(2, 200, 72, device=device).mT
    assert_equal(kernels.fold(x, (32, 64)), reference.fold(x, (32, 64)))


@pytest.mark.also_on_cpu
def test_fold_by_example(device):
    x = ints([[[1, 2, 3], [4, 5, 6], [7, 8, 9]]], device)
    tiles = kernels.fold(x, (2, 2), heights=[1, 2])
    assert tiles.flatten(3).tolist() == [[[[1, 2, 0, 0], [3, 0, 0, 0]], [[4, 5, 7, 8], [6, 0, 9, 0]]]]
    assert_equal(kernels.unfold(tiles, heights=[1, 2], widths=[3]), x)


@pytest.mark.also_on_cpu
def test_empty(device):
    x, none = randn(3, 8, device=device), ints([], device)
    assert kernels.gather_rows(x, none).shape == (0, 8)
    assert kernels.gather_rows(x[:0], ints([0], device)).tolist() == [[0] * 8]
    assert kernels.gather_rows(x[:, :0], ints([0], device)).shape == (1, 0)
    assert kernels.last_tokens(x, ints([0], device)).shape == (0, 8)
    kernels.scatter_rows(x, none, x[:0])
    tiles = kernels.fold(x[None, :0], (2, 8))
    assert tiles.shape == (1, 0, 1, 2, 8)
    assert kernels.unfold(tiles, heights=[0], widths=[8]).shape == (1, 0, 8)
