"""Asked to be invariant, an operator gives a token the same bits whatever else is in the call."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch

from minimoe import kernels
from minimoe.kernels.types import Gating, Router, SwiGLU
from tests.kernels.compare import assert_equal
from tests.kernels.inputs import FP8, ints, randn, sanitized
from tests.kernels.paged import PagedStep
from tests.kernels.test_attention import DRAFTS, SHAPES, STEPS, check

COUNTS = [1, 2, 4, 8, 13, 33, 70, 300, 1100]
LENGTH = 1700  # several segments of keys, and more than any window


@pytest.mark.parametrize("shape", [sanitized(n) if n in ("gpt-oss", "gemma-4") else n for n in SHAPES])
def test_invariant_attention_is_right(device, shape):
    for rows in STEPS["decode-edges"], [*STEPS["chunks"], *STEPS["mixed"], *DRAFTS]:
        check(PagedStep(SHAPES[shape], rows, device, padding=3, row_tokens=4, invariant=True))


def test_more_segments_than_the_list_holds(device):
    check(PagedStep(SHAPES["deepseek-v3"], [(1, 40_000)] * 7 + [(1, 90_000)], device, invariant=True))


def pieces_of(whole, spans, row_tokens):
    """A step whose rows are these spans of the tokens of `whole`'s one row, and those tokens' places."""
    device = whole.q.device
    step = copy.copy(whole)
    places = torch.tensor([place for span in spans for place in range(*span)], device=device)
    step.starts = ints([0, *itertools.accumulate(end - start for start, end in spans)], device)
    step.lengths = ints([end for _, end in spans], device)
    step.slots = whole.slots.repeat(len(spans))
    step.q, step.live, step.row_tokens = whole.q[places], len(places), row_tokens
    step.gate = None if whole.gate is None else whole.gate[places]
    step.prefill = any(end - start > row_tokens for start, end in spans)
    return step, places


@pytest.mark.parametrize("shape", [*SHAPES, "qwen3/fp8", "glm-4.7-flash/fp8"])
def test_attention(device, shape):
    name, _, fp8 = shape.partition("/")
    whole = PagedStep(SHAPES[name], [(LENGTH, LENGTH)], device, sharpness=3.0, invariant=True)
    want = (whole.to_fp8() if fp8 else whole).attend(kernels)
    cuts = [0, 1, 18, 21, 511, 513, 600, 1025, 1029, 1699, LENGTH]
    for spans, row_tokens in (
        *(([(end - 1, end)], 1) for end in (1, 512, 513, 561, 1200, LENGTH)),  # cut at each segment
        ([(start, start + 1) for start in range(0, LENGTH, 5)], 1),  # too many to be cut
        *(([(end - 4, end)], 4) for end in (4, 514, 562, 1538)),
        (list(itertools.pairwise(cuts)), 1),
        (list(itertools.pairwise(cuts)), 4),
    ):
        step, places = pieces_of(whole, spans, row_tokens)
        assert_equal(step.attend(kernels), want[places], f"rows {spans[:4]}")


def stack(kind, groups, device):
    def codes(*shape):
        return torch.randint(256, (groups, *shape), dtype=torch.uint8, device=device)

    if kind == "mxfp4":
        return {"weight": codes(640, 1440), "scales": codes(640, 90) % 4 + 118, "activation": SwiGLU()}
    weight = randn(groups, 640, 2048, device=device)
    if kind == "fp8":
        return {"weight": weight.to(FP8), "scales": torch.rand(groups, 5, 16, device=device)}
    return {"weight": weight, "bias": randn(groups, 640, device=device)}


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("kind", ["plain", "fp8", "mxfp4"])
def test_products(device, kind, groups):
    weights = replace(kernels.pack_weights(**stack(kind, groups, device)), invariant=True)
    x = randn(2100, weights.shape[2], device=device)
    experts = torch.randint(groups, (len(x), 1), dtype=torch.int32, device=device)

    def product(count):
        order = kernels.order_rows(experts[:count], groups)
        return kernels.grouped_linear(x[:count], weights, order.offsets, order.source)[order.rows[:, 0]]

    want = product(len(x))
    for count in COUNTS:
        assert_equal(product(count), want[:count], f"{count} tokens")


@pytest.mark.sanitize
def test_head_products(device):
    x, weight = randn(1200, 20, 512, device=device), randn(20, 256, 512, device=device, scale=0.05)
    want = kernels.head_linear(x, weight, invariant=True)
    torch.testing.assert_close(want, kernels.head_linear(x, weight))
    for count in COUNTS:
        assert_equal(
            kernels.head_linear(x[-count:], weight, invariant=True), want[-count:], f"{count} tokens"
        )


@pytest.mark.parametrize("family", [sanitized("gpt-oss"), "qwen3.5", "gemma-4", "deepseek"])
def test_routing(device, family):
    width, logits, gating = {
        "gpt-oss": (2880, 32, Gating(4)),
        "qwen3.5": (2048, 257, Gating(8, shared=1, gated_shared=True)),
        "gemma-4": (2816, 128, Gating(8, expert_scales=torch.rand(128, device=device))),
        "deepseek": (2048, 64, Gating(4, "sigmoid", bias=torch.rand(64, device=device), groups=2, shared=1)),
    }[family]
    x, residual = (randn(1200, width, device=device) for _ in range(2))
    gain, own_gain = (randn(width, device=device) for _ in range(2))
    weight = randn(logits, width, device=device, scale=0.03)
    bias = randn(logits, device=device) if family == "gpt-oss" else None
    router = Router(weight, bias, gating, range(logits + 1), own_gain if family == "gemma-4" else None, True)

    def routed(start, end):
        *values, order = kernels.add_norm_route(
            x[start:end], residual[start:end], gain, 1e-6, router, scale=0.3
        )
        return *values, torch.searchsorted(order.offsets, order.rows, right=True)

    want = routed(0, len(x))
    for start, end in [(0, count) for count in COUNTS] + [(start, start + 8) for start in range(8, 800, 8)]:
        for got, expected in zip(routed(start, end), want, strict=True):
            assert_equal(got, expected[start:end], f"tokens {start} to {end}")
