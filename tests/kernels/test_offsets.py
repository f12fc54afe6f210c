"""Offsets past 2^31 elements. Only the far end of each tensor holds data, and only it is compared."""

import math

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.types import PAGE_SIZE, Gating
from tests.kernels.compare import BF16_OPERAND, TENSOR_CORES, assert_close, assert_equal
from tests.kernels.inputs import expert_weights, ints, randn, random_bits
from tests.kernels.paged import Heads, PagedStep
from tests.kernels.test_rope import rotation_table
from tests.kernels.test_sample import SETTINGS, sampling

pytestmark = pytest.mark.huge
FAR = 2**31


def behind_zeros(tail):
    """`tail` as the last rows of a tensor whose other rows hold more than 2^31 zeros."""
    whole = tail.new_zeros(FAR // math.prod(tail.shape[1:]) + 1 + len(tail), *tail.shape[1:])
    whole[-len(tail) :] = tail
    return whole


def far_apart(x):
    """`x`, with a row stride that puts its last row past 2^31 elements."""
    stride = FAR // (len(x) - 1) // 64 * 64 + 64
    return x.new_zeros((len(x) - 1) * stride + x.shape[1]).as_strided(x.shape, (stride, 1)).copy_(x)


def test_norm(device):
    x, weight = randn(3, 2880, device=device), randn(2880, device=device)
    assert_close(kernels.rms_norm(behind_zeros(x), weight, 1e-5)[-3:], reference.rms_norm(x, weight, 1e-5))


def test_route(device):
    logits = randn(3, 128, device=device)
    assert_equal(kernels.route(far_apart(logits), Gating(4))[1], reference.route(logits, Gating(4))[1])


def test_permute_and_unpermute(device):
    x = torch.randn(FAR // (4 * 2880) + 9, 2880, device=device, dtype=torch.bfloat16)
    experts = ints([0, 5, 77, 127], device).repeat(len(x), 1)
    rows, order = kernels.permute(x, experts, 128)
    assert_equal(rows[-9:], x[-9:])
    assert torch.equal(kernels.unpermute(rows, order.rows, torch.full(experts.shape, 0.25, device=device)), x)


def test_copy(device):
    source = random_bits(2**16 + 48, 2**15, device=device, dtype=torch.uint8)
    out = torch.zeros_like(source)
    kernels.copy(out, source)
    assert_equal(out[-64:], source[-64:], "contiguous")
    assert_equal(out[::1001], source[::1001], "contiguous")
    kernels.copy(out[:, 100:164], source[:, :64])
    assert_equal(out[:, 100:164], source[:, :64], "columns")
    kernels.copy(out.view(source.T.shape)[:, -64:], source[-64:].T)
    assert_equal(out.view(source.T.shape)[:, -64:], source[-64:].T, "a transpose")


def test_gather_and_scatter(device):
    rows = random_bits(3, 1001, device=device, dtype=torch.uint8)
    x = behind_zeros(rows)
    assert_equal(kernels.gather_rows(x, ints([len(x) - 1, len(x) - 3], device)), rows[[2, 0]])
    kernels.scatter_rows(x, ints([len(x) - 1], device), rows[:1])
    assert_equal(x[-3:], rows[[0, 1, 0]])


@pytest.mark.parametrize("tokens", [1, 600])
def test_the_last_expert(device, tokens):
    last, scales = expert_weights("mxfp4", 1, 2880, 8192, device)
    weight = behind_zeros(last)
    packed = kernels.pack_weights(weight, scales.repeat(len(weight), 1, 1))
    x = randn(tokens, 8192, device=device)
    out = kernels.grouped_linear(x, packed, ints([0] * len(weight) + [tokens], device))
    assert_close(out, reference.grouped_linear(x, reference.pack_weights(last, scales)), TENSOR_CORES)


def test_the_last_rows_of_a_product(device):
    weight, x = randn(1, 1024, 1024, device=device), randn(3, 1024, device=device)
    out = kernels.grouped_linear(behind_zeros(x), kernels.pack_weights(weight))
    assert_close(out[-3:], reference.linear(x, weight[0]), TENSOR_CORES)


def test_the_last_rows_of_a_dense_matrix(device):
    weight, x = randn(63, 1024, device=device), randn(1, 1024, device=device)
    assert_close(kernels.linear(x, behind_zeros(weight))[:, -63:], reference.linear(x, weight), TENSOR_CORES)


@pytest.mark.parametrize(
    "shape", [Heads(64, 8, 64, sinks=True), Heads(16, 1, 576)], ids=["grouped", "latent"]
)
def test_attention_to_the_last_pages(device, shape):
    step = PagedStep(shape, [(1, 300), (70, 90)], device)
    want, pages = step.attend(reference), len(step.cache)
    step.cache = behind_zeros(step.cache)
    step.page_table += len(step.cache) - pages
    assert_close(step.attend(kernels), want, BF16_OPERAND)


def test_store_in_the_last_page(device):
    page = randn(1, 2, 8, PAGE_SIZE, 64, device=device)
    cache = behind_zeros(page)
    inputs = (randn(1, 80 * 64, device=device), ints([5], device), rotation_table(64, device, 8))
    kernels.rope_and_store(*inputs, cache, ints([len(cache) * PAGE_SIZE - 1], device))
    reference.rope_and_store(*inputs, page, ints([PAGE_SIZE - 1], device))
    assert_close(cache[-1:], page)


def test_the_last_row_of_logits(device):
    near = randn(len(SETTINGS), 49_155, device=device, dtype=torch.float32, scale=3.0)
    far, row, one = far_apart(near), ints([len(near) - 1], device), torch.ones(1, device=device)
    allowed = random_bits(1, 1537, device=device, dtype=torch.int32)
    for operators, logits in (kernels, far), (reference, near):
        operators.mask_logits(logits, row, allowed)
        operators.adjust_logits(logits, row, row, 2 * one, one)
    assert_equal(far, near, "logits")
    arguments = sampling(SETTINGS, device)
    tokens = kernels.sample(far, *arguments)
    assert_equal(tokens, reference.sample(near, *arguments), "tokens")
    assert_equal(kernels.logprobs(far, tokens, 5)[3], reference.logprobs(near, tokens, 5)[3], "top tokens")
