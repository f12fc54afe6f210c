"""Operators back to back in a CUDA graph, where each may start before the one before it ends.

A replay on new inputs must give the bits that the same calls give one at a time.
"""

from dataclasses import replace

import pytest
import torch

from minimoe import kernels
from minimoe.kernels.types import PAGE_SIZE
from tests.kernels.compare import assert_equal
from tests.kernels.inputs import choose_experts, randn
from tests.kernels.paged import Heads, PagedStep
from tests.kernels.test_linear import make_stack
from tests.kernels.test_rope import rotation_table
from tests.kernels.test_route import make_router


def check_replays(layers, x):
    """`layers` is a generator function that yields after each launch, last of all its result."""
    if x.is_cpu:
        list(layers())
        pytest.skip("a rehearsal cannot capture a graph")
    list(layers())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        *_, replayed = layers()
    for attempt in range(5):
        x.normal_()
        graph.replay()
        for result in layers():
            torch.cuda.synchronize()
            want = result
        assert want.isfinite().all()
        assert_equal(replayed, want, f"replay {attempt}")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens", [1, 64, 1100])
def test_expert_layers(device, tokens, fused):
    router = make_router("gpt-oss-20b", device)
    (gate_up, _), (down, _) = make_stack("gpt-oss-up", 32, device), make_stack("gpt-oss-down", 32, device)
    x, norm = randn(tokens, 2880, device=device), randn(2880, device=device)

    def layers():
        y, residual = x, x
        for _ in range(3):
            y, residual, weights, order = kernels.add_norm_route(
                y, residual, norm, 1e-5, router, prefetch=True
            )
            yield
            if fused:
                y = kernels.grouped_mlp(y, gate_up, down, order.offsets, order.source)
            else:
                y = kernels.grouped_linear(y, gate_up, order.offsets, order.source)
                yield
                y = kernels.grouped_linear(y, down, order.offsets, prefetch=True)
            yield
            y, residual = kernels.unpermute_add_rms_norm(
                y, order.rows, weights, residual, norm, 1e-5, prefetch=True
            )
            yield y

    check_replays(layers, x)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("name", "groups", "tokens"),
    [("gpt-oss", 32, n) for n in (1, 5, 32, 64, 256, 500, 1100, 8300)]
    + [("granite", 32, 2000), ("qwen3-fp8", 128, 64), ("qwen3-fp8", 128, 1000), ("qwen3-fp8", 128, 2000)],
)
def test_an_mlp_gives_the_bits_of_its_two_products(device, name, groups, tokens, skewed):
    """Its second product starts before the first has ended. The rows of the last replay are still there."""
    (gate_up, _), (down, _) = (make_stack(f"{name}-{part}", groups, device) for part in ("up", "down"))
    order = kernels.order_rows(choose_experts(tokens, groups, 4, device, skewed=skewed), groups)
    x = randn(tokens, gate_up.shape[2], device=device)

    def apart():
        hidden = kernels.grouped_linear(x, gate_up, order.offsets, order.source)
        return kernels.grouped_linear(hidden, down, order.offsets)

    assert_equal(kernels.grouped_mlp(x, gate_up, down, order.offsets, order.source), apart())
    if x.is_cpu:
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kernels.grouped_mlp(x, gate_up, down, order.offsets, order.source)
    for attempt in range(20):
        x.normal_()
        graph.replay()
        assert_equal(replayed, apart(), f"replay {attempt}")


@pytest.mark.parametrize("rows", [[(1, 1000)], [(1, 17), (1, 3000)] * 8, [(1, 500), (90, 130)]], ids=len)
def test_attention_layers(device, rows):
    step = PagedStep(Heads(64, 8, 64, sinks=True), rows, device)
    positions = torch.cat([torch.arange(length - new, length) for new, length in rows]).int().to(device)
    slots = step.slots.repeat_interleave(step.starts.diff())
    locations = step.page_table[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    table, x = rotation_table(64, device, 3000), randn(step.live, 2880, device=device)
    qkv, out = randn(5120, 2880, device=device, scale=0.05), randn(2880, 4096, device=device, scale=0.02)

    def layers():
        y, plan = x, step.plan(kernels)
        for _ in range(3):
            y = kernels.linear(y, qkv, prefetch=True)
            yield
            step.q = kernels.rope_and_store(y, positions, table, step.cache, locations, prefetch=True)
            yield
            y = step.attend(kernels, plan, prefetch=True)
            yield
            y = kernels.linear(y.flatten(1), out, prefetch=True)
            yield y

    check_replays(layers, x)


def test_a_product_waits_for_its_first_weights(device):
    """At the head of a graph, a block's tokens can land before its weights have been asked for."""
    if device.type == "cpu":
        pytest.skip("a rehearsal cannot capture a graph")
    x = randn(1, 2816, device=device)
    weight = randn(32768, 2816, device=device)
    packed = replace(kernels.pack_weights(weight[None]), invariant=True)
    want = kernels.linear(x, packed, out_dtype=torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = kernels.linear(x, packed, out_dtype=torch.float32, prefetch=True)
    wrong = 0
    for _ in range(2000):
        kernels.linear(x, weight)  # takes the caches, and the shared memory
        graph.replay()
        wrong += (got != want).any()
    assert wrong == 0
