import random

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.compare import assert_equal
from tests.kernels.inputs import FP8, randn, random_bits, sanitized

BF16, F32 = torch.bfloat16, torch.float32
TYPES = [(FP8, FP8), sanitized(BF16, BF16), (F32, F32), (torch.int64, torch.int64), (BF16, F32), (F32, BF16)]
VIEWS = {  # the views of two [6, 80, 208] tensors that are written and read
    "contiguous": lambda to, source: (to, source),
    "ragged-end": lambda to, source: (to.flatten()[:5003], source.flatten()[:5003]),
    "ragged-rows": lambda to, source: (to.flatten(1)[:, :1501], source.flatten(1)[:, :1501]),
    "unaligned": lambda to, source: (to.flatten()[1:], source.flatten()[:-1]),
    "columns": lambda to, source: (to[..., :64], source[..., 128:192]),
    "every-other": lambda to, source: (to[..., ::2], source[..., 1::2]),
    "broadcast": lambda to, source: (to, source[:, :1].expand(to.shape)),
    "one-element": lambda to, source: (to[1, 2, 3], source[3, 2, 1]),
    "transpose": lambda to, source: (to[0], source[1].view(208, 80).T),
    "batched-transpose": lambda to, source: (to.view(6, 208, 80).mT, source),
    "ragged-transpose": lambda to, source: (to[::2, :67, 1:78], source[:3, :77, :67].mT),
    "narrow-transpose": lambda to, source: (to.view(-1, 3), source.view(3, -1).T),
}


def check_copy(views, shape, dst_type, src_type, device):
    """Compares the whole destination, so that a write beside the view shows."""
    if dst_type == src_type:
        source = random_bits(*shape, device=device, dtype=src_type)
    else:
        source = randn(*shape, device=device, dtype=src_type)
    got = random_bits(*shape, device=device, dtype=dst_type)
    want = got.clone()
    kernels.copy(*views(got, source))
    reference.copy(*views(want, source))
    assert_equal(
        got, want, str([(list(t.shape), t.stride(), t.storage_offset()) for t in views(got, source)])
    )


@pytest.mark.parametrize(("dst_type", "src_type"), TYPES, ids=str)
def test_copy(device, dst_type, src_type):
    for views in VIEWS.values():
        check_copy(views, (6, 80, 208), dst_type, src_type, device)


@pytest.mark.parametrize("seed", range(3))
def test_random_views(device, seed):
    chance = random.Random(seed)

    def random_view(shape):
        """Dimensions in any order, with gaps between them and an offset."""
        strides, step = [0] * len(shape), chance.choice([1, 1, 1, 2])
        for dim in chance.sample(range(len(shape)), len(shape)):
            strides[dim], step = step, step * shape[dim] + chance.choice([0, 0, 1, 8])
        return shape, strides, chance.choice([0, 0, 1, 8])

    for _ in range(40):
        shape = [chance.choice([1, 2, 3, 8, 16, 24, 67]) for _ in range(chance.randint(1, 3))]
        shape += [2] * chance.choice([0, 0, 2])
        to, source = random_view(shape), random_view(shape)
        size = 9 + max(sum((n - 1) * s for n, s in zip(*view[:2], strict=True)) for view in (to, source))

        def views(dst, src, to=to, source=source):
            return dst.as_strided(*to), src.as_strided(*source)

        check_copy(views, (size,), BF16, BF16, device)


@pytest.mark.also_on_cpu
def test_the_cast_rounds_to_nearest_even(device):
    source = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 3.4e38], device=device)
    out = torch.zeros(4, dtype=BF16, device=device)
    kernels.copy(out, source)
    assert out.tolist() == [1, 1 + 2**-6, 1 + 2**-7, float("inf")]


@pytest.mark.also_on_cpu
def test_empty(device):
    x = torch.ones(3, 8, device=device)
    kernels.copy(x[:, :0], torch.zeros(3, 0, device=device))
    assert (x == 1).all()
