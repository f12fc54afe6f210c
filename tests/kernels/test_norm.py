import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.compare import assert_close, assert_equal
from tests.kernels.inputs import NAN, randn, sanitized, strided

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EPS = 1e-5
CASES = [
    sanitized(2880, BF16, BF16),
    (1024, BF16, F32),
    (7168, BF16, BF16),
    (16384, F32, F32),
    (128, F16, F16),
    sanitized(1001, F16, F32),
    (1, F32, F32),
]


@pytest.mark.parametrize(("width", "dtype", "weight_dtype"), CASES, ids=str)
@pytest.mark.parametrize("tokens", [1, 301])
def test_rms_norm(device, tokens, width, dtype, weight_dtype):
    x = randn(tokens, width, device=device, dtype=dtype)
    weight = randn(width, device=device, dtype=weight_dtype)
    assert_close(kernels.rms_norm(x, weight, EPS), reference.rms_norm(x, weight, EPS))


def check_add_rms_norm(x, residual, weight, scale=1.0):
    y, total = kernels.add_rms_norm(x, residual, weight, EPS, scale=scale)
    assert_close(total, reference.add_rms_norm(x, residual, weight, EPS, scale=scale)[1], name="residual")
    assert_close(y, reference.rms_norm(total, weight, EPS), name="y")


@pytest.mark.parametrize(("width", "dtype", "weight_dtype"), CASES, ids=str)
@pytest.mark.parametrize("tokens", [1, 301])
def test_add_rms_norm(device, tokens, width, dtype, weight_dtype):
    x, residual = randn(2, tokens, width, device=device, dtype=dtype)
    weight = randn(width, device=device, dtype=weight_dtype)
    before = torch.stack([x, residual])
    check_add_rms_norm(x, residual, weight, scale=0.22)
    assert_equal(torch.stack([x, residual]), before, "inputs")


def test_no_residual_is_zero(device):
    check_add_rms_norm(randn(5, 2880, device=device), None, randn(2880, device=device), scale=12.0)


def test_many_strided_rows(device):
    x, residual = randn(2, 70_000, 128, device=device, dtype=F16)
    weight = randn(128, device=device, dtype=F16)
    assert_equal(kernels.rms_norm(strided(x), weight, EPS), kernels.rms_norm(x, weight, EPS))
    check_add_rms_norm(strided(x), strided(residual, 16), weight)


@pytest.mark.parametrize(("width", "dtype"), [(2880, BF16), (128, F16)], ids=str)
def test_large_tiny_and_zero_rows(device, width, dtype):
    x = randn(4, width, device=device, dtype=dtype)
    x[0, ::61] = 1380  # its square overflows float16
    x[1] *= 1e-3  # below eps
    x[2] = 0
    check_add_rms_norm(x, x.clone(), randn(width, device=device, dtype=dtype))


def test_nan_stays_in_its_row(device):
    x, weight = randn(9, 2880, device=device), randn(2880, device=device)
    x[1::2] = NAN
    assert_close(kernels.rms_norm(x, weight, EPS)[::2], reference.rms_norm(x[::2], weight, EPS))


@pytest.mark.also_on_cpu
def test_formula(device):
    x, residual = randn(2, 3, 16384, device=device, dtype=F32)
    weight = randn(16384, device=device, dtype=F32)
    total = residual.double() + 0.5 * x.double()
    want = torch.nn.functional.rms_norm(total, (16384,), weight.double(), EPS)
    assert_close(kernels.add_rms_norm(x, residual, weight, EPS, scale=0.5)[0], want.float())


@pytest.mark.also_on_cpu
def test_empty(device):
    x, weight = randn(0, 2880, device=device), randn(2880, device=device)
    outputs = (kernels.rms_norm(x, weight, EPS), *kernels.add_rms_norm(x, x, weight, EPS))
    assert [out.shape for out in outputs] == [(0, 2880)] * 3


@pytest.mark.parametrize(("width", "dtype", "weight_dtype"), CASES[:2], ids=str)
def test_a_norm_before_the_sum(device, width, dtype, weight_dtype):
    x, residual = randn(2, 9, width, device=device, dtype=dtype, scale=30.0)
    weight, pre_norm = randn(2, width, device=device, dtype=weight_dtype)
    y, total = kernels.add_rms_norm(x, residual, weight, EPS, pre_norm=pre_norm, prefetch=True)
    assert_close(
        total, reference.add_rms_norm(x, residual, weight, EPS, pre_norm=pre_norm)[1], name="residual"
    )
    assert_close(y, reference.rms_norm(total, weight, EPS), name="y")


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("width", "dtype", "weight_dtype"), CASES[:2], ids=str)
def test_join_branches(device, summed, width, dtype, weight_dtype):
    dense, residual, total = randn(3, 9, width, device=device, dtype=dtype, scale=30.0)
    gains = randn(4, width, device=device, dtype=weight_dtype)
    index = torch.randperm(72, device=device).int().view(9, 8) - 3  # a few are skipped
    rows = randn(72, width, device=device, dtype=dtype), index, torch.rand(9, 8, device=device)
    inputs = (*((total, None, None) if summed else rows), dense, residual, gains[:3], gains[3], EPS)
    y, total = kernels.join_branches(*inputs, scale=0.7, prefetch=True)
    assert_close(total, reference.join_branches(*inputs, scale=0.7)[1], name="residual")
    assert_close(y, reference.rms_norm(total, gains[3], EPS), name="y")
