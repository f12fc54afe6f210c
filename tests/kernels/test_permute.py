import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.compare import assert_close, assert_equal, assert_same_order
from tests.kernels.inputs import NAN, choose_experts, ints, randn, sanitized, strided

F32 = torch.float32


@pytest.mark.parametrize(("count", "k"), [sanitized(128, 4), (32, 8), (257, 9), (512, 16), (3, 1)])
@pytest.mark.parametrize("tokens", [1, 7, 64, 257, 2500])
def test_order_rows(device, tokens, count, k):
    for skewed in (False, True):
        experts = choose_experts(tokens, count, k, device, skewed=skewed)
        assert_same_order(kernels.order_rows(experts, count), reference.order_rows(experts, count))


@pytest.mark.parametrize("tokens", [19_456, 131_073])
def test_order_many_rows(device, tokens):
    experts = choose_experts(tokens, 128, 4, device, skewed=True)
    assert_same_order(kernels.order_rows(experts, 128), reference.order_rows(experts, 128))


@pytest.mark.parametrize("tokens", [3, 2500])
@pytest.mark.parametrize("first", [0, 128, 384])
def test_padding_and_experts_held_elsewhere_are_skipped(device, tokens, first):
    experts = choose_experts(tokens, 300, 4, device)
    experts[-2:] = -1
    got = kernels.order_rows(experts, 128, first=first)
    assert_same_order(got, reference.order_rows(experts, 128, first=first))


@pytest.mark.also_on_cpu
def test_order_by_example(device):
    order = kernels.order_rows(ints([[4], [2], [-1], [4], [5], [1]], device), 3, first=2)
    assert order.offsets.tolist() == [0, 1, 1, 3]
    assert order.source[:3].tolist() == [1, 0, 3]
    assert order.rows.tolist() == [[1], [0], [-1], [2], [-1], [-1]]


@pytest.mark.parametrize(("width", "dtype"), [sanitized(2880, torch.bfloat16), (1001, F32)], ids=str)
@pytest.mark.parametrize("tokens", [1, 301, 5003])
def test_permute(device, tokens, width, dtype):
    x = strided(randn(tokens, width, device=device, dtype=dtype))
    experts = choose_experts(tokens, 160, 4, device, skewed=True)
    rows, order = kernels.permute(x, experts, 128, first=1)
    want_rows, want_order = reference.permute(x, experts, 128, first=1)
    assert_same_order(order, want_order)
    assert rows.shape == (tokens * 4, width)
    used = int(order.offsets[-1])
    assert_equal(rows[:used], want_rows[:used])


def scattered_rows(tokens, k, width, dtype, device):
    """Rows, index and weights in which a fifth of the choices, and all of the last token's, are skipped."""
    index = torch.randperm(tokens * k, device=device).int().view(tokens, k)
    rows = randn(tokens * k, width, device=device, dtype=dtype, scale=30.0)
    weights = torch.rand(tokens, k, device=device)
    skipped = torch.rand(tokens, k, device=device) < 0.2
    skipped[-1] = tokens > 1
    rows[index[skipped]] = NAN
    return strided(rows), index.masked_fill(skipped, -1), weights


UNPERMUTES = [
    sanitized(2880, 4, torch.bfloat16),
    (1024, 8, torch.bfloat16),
    (7168, 9, torch.bfloat16),
    (1001, 16, F32),
]


@pytest.mark.parametrize(("width", "k", "dtype"), UNPERMUTES, ids=str)
@pytest.mark.parametrize("tokens", [1, 301])
def test_unpermute(device, tokens, width, k, dtype):
    inputs = scattered_rows(tokens, k, width, dtype, device)
    out = kernels.unpermute(*inputs)
    assert_close(out, reference.unpermute(*inputs))
    assert_equal(kernels.unpermute(*inputs), out, "a second run")


@pytest.mark.parametrize(("width", "k", "dtype"), UNPERMUTES, ids=str)
@pytest.mark.parametrize("tokens", [1, 301])
def test_unpermute_add_rms_norm(device, tokens, width, k, dtype):
    residual = randn(tokens, width, device=device, dtype=dtype)
    weight = randn(width, device=device, dtype=F32 if k == 8 else dtype)
    inputs = (*scattered_rows(tokens, k, width, dtype, device), residual, weight, 1e-5)
    y, total = kernels.unpermute_add_rms_norm(*inputs, scale=0.22)
    assert_close(total, reference.unpermute_add_rms_norm(*inputs, scale=0.22)[1], name="residual")
    assert_close(y, reference.rms_norm(total, weight, 1e-5), name="y")


@pytest.mark.also_on_cpu
def test_round_trip_scales_each_token_by_its_weights(device):
    x = randn(33, 1001, device=device, dtype=F32)
    weights = torch.rand(33, 16, device=device)
    rows, order = kernels.permute(x, choose_experts(33, 512, 16, device), 512)
    assert_close(kernels.unpermute(rows, order.rows, weights), x * weights.sum(1, keepdim=True))


@pytest.mark.also_on_cpu
def test_empty(device):
    x, weights = randn(0, 2880, device=device), torch.ones(0, 4, device=device)
    rows, order = kernels.permute(x, choose_experts(0, 128, 4, device), 128)
    assert order.offsets.tolist() == [0] * 129
    assert kernels.unpermute(rows, order.rows, weights).shape == (0, 2880)
    y, total = kernels.unpermute_add_rms_norm(rows, order.rows, weights, x, randn(2880, device=device), 1e-5)
    assert y.shape == total.shape == (0, 2880)
