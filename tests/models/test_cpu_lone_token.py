"""A lone token's short cuts on the CPU give what the oracle gives."""

import pytest
import torch

from minimoe import kernels
from minimoe.kernels.types import PAGE_SIZE

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
HEADS, KV_HEADS, DIM = 6, 2, 32


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@DTYPES
@pytest.mark.parametrize("location", [-1, 0, PAGE_SIZE + 3])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary_dim": DIM},
        {"rotary_dim": DIM // 2},
        {"clip": 0.5},
        {"norm_values": True},
        {"keys_are_values": True},
        {"q_norm": torch.ones(DIM), "k_norm": torch.ones(DIM)},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_rope_has_the_oracles_bits(dtype, location, fp8, options):
    torch.manual_seed(0)
    qkv = torch.randn(1, (HEADS + 2 * KV_HEADS) * DIM).to(dtype)
    table = torch.randn(9, options.get("rotary_dim", DIM))
    results = []
    for module in kernels, kernels.reference:
        given = qkv.clone()
        cache = torch.zeros(2, 2, KV_HEADS, PAGE_SIZE, DIM, dtype=torch.float8_e4m3fn if fp8 else dtype)
        q = module.rope_and_store(given, ints(7), table, cache, ints(location), **options)
        results.append((q, cache.float(), given))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@DTYPES
@pytest.mark.parametrize("window", [None, 5, PAGE_SIZE + 1])
@pytest.mark.parametrize("sinks", [None, torch.ones(HEADS)], ids=["plain", "sinks"])
def test_attention_has_the_oracles_bits(dtype, window, sinks):
    torch.manual_seed(0)
    q = torch.randn(2, HEADS, DIM).to(dtype)
    cache = torch.randn(6, 2, KV_HEADS, PAGE_SIZE, DIM).to(dtype)
    rows = ints(0, 1, 2), ints(1, 2 * PAGE_SIZE + 3), ints(1, 0), ints(4, 2, 0, 5, 3, 1).view(2, 3)
    plan = kernels.plan_attention(*rows, tokens=2, heads=HEADS, kv_heads=KV_HEADS, window=window)
    got, want = (m.attention(q, cache, plan, scale=0.2, sinks=sinks) for m in (kernels, kernels.reference))
    torch.testing.assert_close(got, want, atol=0, rtol=0)
