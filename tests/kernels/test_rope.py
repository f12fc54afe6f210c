import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.types import PAGE_SIZE
from tests.kernels.compare import assert_close, assert_equal
from tests.kernels.inputs import FP8, NAN, ints, randn, sanitized, strided

POSITIONS = 131_072


def rotation_table(size, device, positions=POSITIONS):
    rates = 150_000 ** -torch.linspace(0, 1, size // 2, device=device)
    angles = torch.arange(positions, device=device)[:, None] * rates
    return 1.35 * torch.cat([angles.cos(), angles.sin()], dim=1)


def place_tokens(live, padding, device):
    """Positions, distinct cache locations and the pages they need. The cache's last location stays unused."""
    pages = live // PAGE_SIZE + 2
    positions = torch.randint(POSITIONS, (live + padding,), device=device, dtype=torch.int32)
    locations = torch.randperm(pages * PAGE_SIZE - 1, device=device)[: live + padding].int()
    positions[live:], locations[live:] = 0, -1
    return positions, locations, pages


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "norm", "clip"),
    [
        sanitized(64, 8, 64, None, None),  # gpt-oss
        (16, 8, 64, None, None),  # Granite
        sanitized(32, 4, 128, "head", None),  # Qwen3
        sanitized(16, 16, 128, "whole", 1.5),  # OLMoE
        (3, 1, 64, "head", 2.0),
    ],
)
def test_rope_and_store(device, heads, kv_heads, size, norm, clip):
    table = rotation_table(size, device)
    options = {"clip": clip}
    if norm:
        q_norm = randn(size * (heads if norm == "whole" else 1), device=device)
        k_norm = randn(size * (kv_heads if norm == "whole" else 1), device=device)
        options |= {"q_norm": q_norm, "k_norm": k_norm, "eps": 1e-6}
    for live, padding in ((1, 0), (5, 3), (1100, 4)):
        positions, locations, pages = place_tokens(live, padding, device)
        qkv = strided(randn(live + padding, (heads + 2 * kv_heads) * size, device=device, scale=3.0))
        qkv[live:] = NAN
        cache = randn(pages, 2, kv_heads, PAGE_SIZE, size, device=device)
        want_cache, before = cache.clone(), qkv.clone()
        q = kernels.rope_and_store(qkv, positions, table, cache, locations, **options)
        assert_equal(qkv, before, "qkv")
        want = reference.rope_and_store(qkv, positions, table, want_cache, locations, **options)
        assert_close(q[:live], want[:live], name="q")
        assert_close(cache, want_cache, name="cache")


@pytest.mark.parametrize(
    ("kv_heads", "size", "turned", "options"),
    [
        sanitized(2, 256, 64, {"rotary_dim": 64}),  # Qwen3.5
        (8, 128, 64, {"rotary_dim": 64}),  # GLM-4.5
        (8, 256, 256, {"norm_values": True}),  # Gemma 4's two kinds of layer
        sanitized(2, 512, 128, {"rotary_dim": 512, "norm_values": True, "keys_are_values": True}),
    ],
)
def test_partial_rotation_and_wide_heads(device, kv_heads, size, turned, options):
    table = rotation_table(turned, device)
    q_norm, k_norm = randn(2, size, device=device, dtype=torch.float32)
    options = options | {"q_norm": q_norm, "k_norm": k_norm, "eps": 1e-6}
    positions, locations, pages = place_tokens(70, 3, device)
    qkv = strided(
        randn(73, (16 + kv_heads * (1 if "keys_are_values" in options else 2)) * size, device=device)
    )
    cache = randn(pages, 2, kv_heads, PAGE_SIZE, size, device=device)
    want_cache = cache.clone()
    q = kernels.rope_and_store(qkv, positions, table, cache, locations, **options)
    assert_close(
        q, reference.rope_and_store(qkv, positions, table, want_cache, locations, **options), name="q"
    )
    assert_close(cache, want_cache, name="cache")


@pytest.mark.parametrize("heads", [sanitized(16), 128])
def test_rope_and_store_latent(device, heads):
    table, norm = rotation_table(64, device), randn(512, device=device)
    for live, padding in ((1, 0), (5, 3), (300, 4)):
        tokens = live + padding
        positions, locations, pages = place_tokens(live, padding, device)
        q_latent = randn(heads, tokens, 512, device=device).transpose(0, 1)  # as a product by head leaves it
        q_rope = randn(tokens, heads, 192, device=device)[..., 128:]
        kv = strided(randn(tokens, 576, device=device, scale=50.0))
        kv[live:] = NAN
        cache = randn(pages, PAGE_SIZE, 576, device=device)
        want_cache = cache.clone()
        inputs = (q_latent, q_rope, kv, positions, table)
        q = kernels.rope_and_store_latent(*inputs, cache, locations, norm=norm, eps=1e-6)
        want = reference.rope_and_store_latent(*inputs, want_cache, locations, norm=norm, eps=1e-6)
        assert_close(q[:live], want[:live], name="q")
        assert_close(cache, want_cache, name="cache")
        out = torch.cat([q_latent, q_rope], 2).contiguous()
        kernels.rope_and_store_latent(
            out[..., :512], *inputs[1:], cache, locations, norm=norm, eps=1e-6, out=out
        )
        assert_equal(out[:live], q[:live], "q in place")


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("latent", [False, True])
def test_an_fp8_cache_holds_scaled_entries_and_saturates(device, latent):
    positions, locations, pages = place_tokens(40, 3, device)
    table, entries = (
        rotation_table(64, device),
        randn(43, 576 if latent else 12 * 64, device=device, scale=3.0),
    )
    shape = (pages, PAGE_SIZE, 576) if latent else (pages, 2, 2, PAGE_SIZE, 64)
    narrow, wide = (torch.zeros(shape, dtype=dtype, device=device) for dtype in (FP8, torch.bfloat16))
    if latent:
        inputs = randn(43, 2, 512, device=device), randn(43, 2, 64, device=device), entries, positions, table
        options = {"norm": randn(512, device=device), "eps": 1e-6}
        kernels.rope_and_store_latent(*inputs, narrow, locations, **options, cache_scale=0.01)
        reference.rope_and_store_latent(*inputs, wide, locations, **options)
        want = wide.float() / 0.01
    else:
        kernels.rope_and_store(entries, positions, table, narrow, locations, cache_scales=(0.01, 0.5))
        reference.rope_and_store(entries, positions, table, wide, locations)
        want = wide.float() / torch.tensor([0.01, 0.5], device=device).view(2, 1, 1, 1)
    assert want.abs().max() > 448
    torch.testing.assert_close(narrow.float(), want.clamp(-448, 448), rtol=2**-4 + 2**-7, atol=2**-9)


@pytest.mark.also_on_cpu
def test_rotation_is_a_complex_product(device):
    def as_complex(x):
        return torch.complex(*x.double().chunk(2, dim=-1))

    table, qkv = rotation_table(64, device, 100), randn(1, 32 * 64, device=device)
    cache = torch.zeros(3, 2, 8, PAGE_SIZE, 64, dtype=torch.bfloat16, device=device)
    q = kernels.rope_and_store(qkv, ints([77], device), table, cache, ints([2 * PAGE_SIZE + 5], device))
    heads = qkv.view(32, 64)
    turned = as_complex(heads[:24]) * as_complex(table[77])
    want = torch.cat([turned.real, turned.imag], dim=1).bfloat16()
    assert_close(q[0], want[:16], name="q")
    assert_close(cache[2, 0, :, 5], want[16:], name="k")
    assert_equal(cache[2, 1, :, 5], heads[24:], "v")


@pytest.mark.also_on_cpu
def test_empty(device):
    none, table = ints([], device), rotation_table(64, device, 100)
    cache = randn(1, 2, 8, PAGE_SIZE, 64, device=device)
    assert kernels.rope_and_store(randn(0, 32 * 64, device=device), none, table, cache, none).shape == (
        0,
        16,
        64,
    )
    inputs = [randn(*shape, device=device) for shape in ((0, 16, 512), (0, 16, 64), (0, 576))]
    cache, norm = randn(1, PAGE_SIZE, 576, device=device), randn(512, device=device)
    q = kernels.rope_and_store_latent(*inputs, none, table, cache, none, norm=norm, eps=1e-6)
    assert q.shape == (0, 16, 576)
