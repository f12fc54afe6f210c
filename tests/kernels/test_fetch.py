"""The cache of experts keeps the most recently used, and products read its copies."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.inputs import choose_experts, expert_weights, ints, randn, random_bits, sanitized

START = 48  # of the slots in the pool


def pinned(x, device):
    return x.cpu().pin_memory() if device.type == "cuda" else x.cpu()


def tables(home, slots, device):
    """A cache that holds the first experts: the tensors, and the other arguments."""
    experts, size = home.shape
    pool = torch.zeros(START + experts * size, dtype=torch.uint8, device=device)
    pool[START : START + slots * size] = home[:slots].flatten()
    queue = torch.arange(experts, dtype=torch.int32, device=device)
    counts = torch.zeros(3, dtype=torch.int64, device=device)
    sizes = {"slots": slots, "overflow": START + slots * size}
    return [pool, home, queue, START + size * queue.long(), counts], sizes


def offsets_of(needed, experts, device):
    rows = torch.zeros(experts + 1, dtype=torch.int32)
    rows[1:][needed] = 2
    return ints((3 + rows.cumsum(0)).tolist(), device)


@pytest.mark.parametrize(
    ("experts", "slots", "size"),
    [
        sanitized(6, 2, 16),
        (1, 0, 48),
        (1, 1, 48),
        (33, 0, 2064),
        (128, 21, 70_000),
        (257, 256, 4096),
        (1024, 300, 32),
    ],
)
def test_the_kernel_leaves_the_twins_tables_and_bytes(device, experts, slots, size):
    home = pinned(random_bits(experts, size, device="cpu", dtype=torch.uint8), device)
    own, sizes = tables(home, slots, device)
    twin, _ = tables(home, slots, "cpu")
    for count in [1, 4, 0, 4, slots, slots + 1, None, 8, experts, experts // 2, 2, 2, 2]:
        needed = None if count is None else torch.randperm(experts)[:count]
        offsets = None if needed is None else offsets_of(needed, experts, device)
        kernels.fetch_experts(*own, offsets, **sizes)
        reference.fetch_experts(*twin, offsets, **sizes)
        for got, want in zip(own, twin, strict=True):
            assert torch.equal(got.cpu(), want)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("k", [1, 3, 9])
def test_the_policy_is_lru_and_every_needed_expert_is_in_place(device, k):
    experts, slots, size = 12, 5, 32
    home = pinned(random_bits(experts, size, device="cpu", dtype=torch.uint8), device)
    (pool, _, queue, places, counts), sizes = tables(home, slots, device)
    last_used = OrderedDict.fromkeys(reversed(range(experts)))
    hits = 0
    for needed in choose_experts(60, experts, k, "cpu").tolist():
        hits += len(set(needed) & set(list(last_used)[-slots:]))
        for expert in [expert for expert in last_used if expert in needed]:
            last_used.move_to_end(expert)
        kernels.fetch_experts(pool, home, queue, places, counts, offsets_of(needed, experts, device), **sizes)
        for expert in {*needed, *list(last_used)[-slots:]}:
            assert torch.equal(pool[places[expert] :][:size].cpu(), home[expert])
    assert counts.tolist() == [hits, 60 * k - hits, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9, 700])
@pytest.mark.parametrize("format", ["plain", "mxfp4", "fp8"])
def test_a_product_reads_the_copies(format, tokens):
    device = torch.device("cuda", 0)
    weights = kernels.pack_weights(*expert_weights(format, 16, 384, 256, device), activation=kernels.SwiGLU())
    (pool, home, queue, places, counts), sizes = tables(pinned(weights.data.flatten(1), device), 3, device)
    cached = replace(weights, data=home, pool=pool, places=places)
    x = randn(tokens, 256, device=device)
    for _ in range(4):
        offsets, source, _ = kernels.order_rows(choose_experts(tokens, 16, 4, device), 16)
        kernels.fetch_experts(pool, home, queue, places, counts, offsets, **sizes)
        got = kernels.grouped_linear(x, cached, offsets, source)
        assert torch.equal(got, kernels.grouped_linear(x, weights, offsets, source))


@pytest.mark.gpu
def test_pageable_memory_is_refused():
    tensors, sizes = tables(torch.zeros(4, 16, dtype=torch.uint8), 2, "cuda")
    with pytest.raises(ValueError, match="home must lie in pinned memory"):
        kernels.fetch_experts(*tensors, **sizes)
