import math
from dataclasses import replace

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.types import Gating, Router
from tests.kernels.compare import assert_close, assert_equal, assert_same_order
from tests.kernels.inputs import NAN, ints, randn, sanitized, strided

F32 = torch.float32
GATINGS = {  # experts, gating, whether it has a selection bias
    "gpt-oss-120b": (128, Gating(4), False),
    "gpt-oss-20b": (32, Gating(4), False),
    "granite": (32, Gating(8), False),
    "qwen3": (128, Gating(8), False),
    "deepseek-v2-lite": (64, Gating(6, renormalize=False, shared=2), False),
    "deepseek-v2": (160, Gating(6, renormalize=False, groups=8, top_groups=3, scale=16.0, shared=2), False),
    "deepseek-v3": (
        256,
        Gating(8, "sigmoid", groups=8, top_groups=4, group_top=2, scale=2.5, shared=1),
        True,
    ),
    "qwen3.5": (256, Gating(8, shared=1, gated_shared=True), False),
    "qwen3-next": (512, Gating(10, shared=1, gated_shared=True), False),
    "gemma-4": (128, Gating(8), False),
    "largest": (512, Gating(16, "sigmoid", renormalize=False), False),
    "odd": (333, Gating(5), True),
    "all-chosen": (3, Gating(3), False),
}


def make_gating(name, device):
    count, gating, biased = GATINGS[name]
    bias = randn(count, device=device, dtype=F32, scale=0.1) if biased else None
    scales = 1 + torch.rand(count, device=device) if name == "gemma-4" else None
    return count + gating.gated_shared, replace(gating, bias=bias, expert_scales=scales)


def clear_cut(logits, gating):
    """The tokens whose choice and order do not hang on the last bits of a float32 score."""

    def apart(keys, places):
        best = keys.topk(min(places + 1, keys.shape[1])).values
        gaps = best[:, :-1] - best[:, 1:]
        return ((gaps == 0) | (gaps > 1e-5 * best[:, :-1].abs())).all(1)

    logits = logits[:, : logits.shape[1] - gating.gated_shared]
    keys = logits.double().softmax(1) if gating.scoring == "softmax" else logits.double().sigmoid()
    keys = keys if gating.bias is None else keys + gating.bias
    grouped = keys.unflatten(1, (gating.groups, -1))
    ranks = grouped.topk(gating.group_top).values.sum(2)
    losers = ranks.argsort(dim=1, descending=True, stable=True)[:, gating.top_groups :, None]
    allowed = grouped.scatter(1, losers.expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    padding = logits.isnan().all(1)
    clear = padding | apart(ranks, gating.top_groups) & apart(allowed, gating.k)
    assert (~clear).sum() <= 1 + 0.05 * len(logits), "these inputs leave too little to check"
    return clear


def check_route(logits, gating, live=None):
    weights, experts = kernels.route(logits, gating, live=live)
    want_weights, want_experts = reference.route(logits, gating, live=live)
    clear = clear_cut(logits, gating)
    assert_equal(experts[clear], want_experts[clear], "experts")
    assert_close(weights[clear], want_weights[clear], name="weights")


@pytest.mark.parametrize(
    "name", [sanitized(n) if n in ("gpt-oss-120b", "deepseek-v3") else n for n in GATINGS]
)
def test_route(device, name):
    count, gating = make_gating(name, device)
    for tokens in (1, 7, 1793):
        check_route(randn(tokens, count, device=device, dtype=F32), gating)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_strided_half_precision_logits(device, dtype):
    check_route(strided(randn(19_456, 128, device=device, dtype=dtype, scale=4.0)), Gating(4))


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("name", ["gpt-oss-120b", "deepseek-v2", "largest"])
def test_ties_go_to_the_lower_expert(device, name):
    count, gating = make_gating(name, device)
    _, experts = kernels.route(torch.zeros(2, count, device=device), gating)
    assert experts[:, : gating.k].tolist() == [list(range(gating.k))] * 2
    check_route(torch.randint(3, (200, count), device=device).float(), gating)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("name", ["gpt-oss-120b", "deepseek-v2", "deepseek-v3", "odd", "all-chosen"])
def test_any_input_gives_distinct_experts_in_range(device, name):
    count, gating = make_gating(name, device)
    values = torch.tensor([NAN, -math.inf, math.inf, 3e38, -3e38, 0.0], device=device)
    mixed = values[torch.randint(len(values), (60, count), device=device)]
    _, experts = kernels.route(torch.cat([values[:, None].expand(-1, count), mixed]), gating)
    for chosen in experts[:, : gating.k].tolist():
        assert len(set(chosen)) == gating.k and min(chosen) >= 0 and max(chosen) < count, chosen


@pytest.mark.also_on_cpu
def test_nan_ranks_last_and_far_logits_keep_their_order(device):
    logits = torch.full((2, 128), NAN, device=device)
    logits[1] = -1000.0
    logits[:, [100, 7, 64, 33]] = torch.tensor([900.0, 0.0, -300.0, -600.0], device=device)
    weights, experts = kernels.route(logits, Gating(4))
    assert experts.tolist() == [[100, 7, 64, 33]] * 2
    assert weights[1].tolist() == pytest.approx([1, 0, 0, 0])


@pytest.mark.parametrize("live", [0, 5, 9])
def test_padding_tokens_get_no_expert(device, live):
    count, gating = make_gating("deepseek-v3", device)
    logits = randn(9, count, device=device, dtype=F32)
    logits[live:] = NAN
    check_route(logits, gating, ints([live], device))


@pytest.mark.also_on_cpu
def test_formula(device):
    logits = randn(50, 128, device=device, dtype=F32)
    weights, experts = kernels.route(logits, Gating(4))
    best = logits.topk(4)
    assert_equal(experts, best.indices.int(), "experts")
    assert_close(weights, best.values.softmax(1), name="weights")


@pytest.mark.also_on_cpu
def test_empty(device):
    weights, experts = kernels.route(torch.ones(0, 128, device=device), Gating(4))
    assert weights.shape == experts.shape == (0, 4)
    x, weight, router = (
        randn(0, 1024, device=device),
        randn(1024, device=device),
        make_router("granite", device),
    )
    y, total, weights, order = kernels.add_norm_route(x, x, weight, 1e-5, router)
    assert y.shape == total.shape == (0, 1024) and weights.shape == order.rows.shape == (0, 8)
    assert order.offsets.tolist() == [0] * 33


WIDTHS = {
    "gpt-oss-120b": 2880,
    "gpt-oss-20b": 2880,
    "granite": 1024,
    "qwen3": 2048,
    "deepseek-v2-lite": 2048,
    "deepseek-v3": 7168,
    "qwen3.5": 2048,
    "qwen3-next": 2048,
    "gemma-4": 2816,
}


def make_router(name, device, held=None):
    count, gating = make_gating(name, device)
    weight = randn(count, WIDTHS[name], device=device, scale=WIDTHS[name] ** -0.5)
    bias = randn(count, device=device) if name.startswith("gpt-oss") else None
    norm = randn(WIDTHS[name], device=device) if name == "gemma-4" else None
    return Router(weight, bias, gating, held or range(count - gating.gated_shared + gating.shared), norm)


def check_add_norm_route(router, tokens, live=None, prefetch=False):
    """Checks each stage on the kernel's own result of the stage before, so that roundings do not add up."""
    device, width, held = router.weight.device, router.weight.shape[1], router.held
    x, residual = randn(2, tokens, width, device=device, scale=20.0)
    weight = 1 + randn(width, device=device, scale=0.2)
    real = slice(live)
    if live is not None:
        x[live:] = NAN
    count = None if live is None else ints([live], device)
    y, total, weights, order = kernels.add_norm_route(
        x, residual, weight, 1e-5, router, scale=0.22, live=count, prefetch=prefetch
    )
    want_total = reference.add_rms_norm(x, residual, weight, 1e-5, scale=0.22)[1]
    assert_close(total[real], want_total[real], name="residual")
    assert_close(y[real], reference.rms_norm(total[real], weight, 1e-5), name="y")

    seen = y if router.norm is None else kernels.rms_norm(total, router.norm, 1e-5)
    logits = seen.double() @ router.weight.double().T + (0 if router.bias is None else router.bias.double())
    want_weights, want_experts = reference.route(logits.float(), router.gating, live=count)
    want_experts[(want_experts < held.start) | (want_experts >= held.stop)] = -1
    experts = torch.searchsorted(order.offsets, order.rows.contiguous(), right=True).int() - 1
    experts = torch.where(order.rows < 0, -1, experts + held.start)
    clear = clear_cut(logits, router.gating)
    assert_equal(experts[clear], want_experts[clear], "experts")
    assert_close(weights[clear], want_weights[clear], noise=1e-4, name="weights")  # exp of a long sum
    assert_same_order(order, reference.order_rows(experts, len(held), first=held.start))


@pytest.mark.sanitize
def test_add_norm_route_in_one_launch(device):
    router = make_router("gpt-oss-120b", device)
    for tokens in (1, 2, 17, 32, 70, 1):
        check_add_norm_route(router, tokens)


@pytest.mark.parametrize("name", WIDTHS)
def test_add_norm_route(device, name):
    router = make_router(name, device)  # one router throughout: each launch must leave its counters at zero
    for tokens in (1, 2, 7, 16, 17, 64, 111, 256, 257, 1001, 2100, 1):
        check_add_norm_route(router, tokens)


@pytest.mark.parametrize(("tokens", "live"), [(1, 0), (8, 5), (64, 33), (256, 1), (2048, 1999)])
def test_add_norm_route_with_padding(device, tokens, live):
    check_add_norm_route(make_router("gpt-oss-120b", device), tokens, live, prefetch=True)


@pytest.mark.parametrize("tokens", [1, 64, 2100])
def test_add_norm_route_with_experts_held_elsewhere(device, tokens):
    check_add_norm_route(make_router("gpt-oss-120b", device, held=range(64, 128)), tokens)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("tokens", [5, 2100])
def test_tokens_that_are_not_wanted_take_no_expert(device, tokens):
    router, x, weight = (
        make_router("qwen3.5", device),
        randn(tokens, 2048, device=device),
        randn(2048, device=device),
    )
    wanted = torch.arange(tokens, device=device).int() % 3 - 1
    _, _, every, _ = kernels.add_norm_route(x, None, weight, 1e-5, router)
    _, _, weights, order = kernels.add_norm_route(x, None, weight, 1e-5, router, wanted=wanted)
    assert_equal(weights, every * (wanted >= 0)[:, None])
    assert_equal(order.rows >= 0, (wanted >= 0)[:, None].expand(-1, 9))
