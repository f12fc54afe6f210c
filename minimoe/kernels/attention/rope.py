"""Rotary embeddings, fused with the store into the paged cache."""

import math
import struct

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PAGE_SIZE


@operator
def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    locations: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    clip: float | None = None,
    prefetch: bool = False,
) -> Tensor:
    """Norm, clip and rotate, store keys and values in `cache`, and return queries `[tokens, heads, dim]`.

    `qkv` is `[tokens, (heads + 2 * kv_heads) * dim]` and `cache` is `[pages, 2, kv_heads, PAGE_SIZE, dim]`.
    A row of the float32 `cos_sin` holds a position's `dim / 2` cosines and then its sines; value `i` of a
    head turns with value `i + dim / 2`. A token goes to `page * PAGE_SIZE + offset` in `locations`, or
    nowhere if that is negative. Norm weights of `dim` values norm each head, and longer ones all heads.
    `prefetch` covers every input but `qkv`.
    """
    device, types = qkv.device, activation_types(qkv)
    check("qkv", qkv, types, (None, None), device, strided=True, aligned=True)
    check("cache", cache, qkv.dtype, (None, 2, None, PAGE_SIZE, None), device, aligned=True)
    tokens, kv_heads, dim = len(qkv), cache.shape[2], cache.shape[4]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    require(
        heads > 0 and qkv.shape[1] % dim == 0,
        f"qkv must hold whole heads of {dim}, {2 * kv_heads} of them for the cache",
    )
    _check_places(tokens, positions, cos_sin, dim, locations, device)
    require((q_norm is None) == (k_norm is None), "q_norm and k_norm must be given together")
    whole = q_norm is not None and q_norm.numel() == heads * dim
    check("q_norm", q_norm, types, (heads * dim if whole else dim,), device, aligned=True)
    check("k_norm", k_norm, types, (kv_heads * dim if whole else dim,), device, aligned=True)
    divert_cpu(qkv)

    require(dim in (64, 128), f"cache must have heads of 64 or 128 on the GPU, not {dim}")
    needed = -(-qkv.shape[1] // 512) * 32  # each thread takes 16 values
    require(not whole or needed <= 1024, "qkv must be at most 16,384 wide for a norm over all heads")
    threads = needed if needed <= 1024 else 256
    norm = "kNone" if q_norm is None else "kWhole" if whole else "kEachHead"
    kernel = jit.Kernel(
        "attention/rope.cu", f"rope_and_store<{heads}, {kv_heads}, {dim}, QkNorm::{norm}, {threads}>"
    )
    q = qkv.new_empty(tokens, heads, dim)
    numbers = (float(eps), math.inf if clip is None else float(clip))
    arguments = (jit.rows(qkv), positions, cos_sin, locations, q_norm, k_norm, *numbers, q, cache, prefetch)
    jit.launch(kernel, device, (tokens, -(-needed // threads)), threads, *arguments)
    return q


@operator
def rope_and_store_latent(
    q_latent: Tensor,
    q_rope: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    locations: Tensor,
    *,
    norm: Tensor,
    eps: float,
) -> Tensor:
    """`rope_and_store` for latent attention, whose cache is `[pages, PAGE_SIZE, latent + rope]`.

    Stores `[rms_norm(kv[:, :latent]), rope(kv[:, latent:])]`, and returns `[q_latent, rope(q_rope)]` for
    each token and head. On the GPU, latent is 512 and rope is 64.
    """
    device, types = kv.device, activation_types(kv)
    check("q_latent", q_latent, types, (None, None, None), device, strided=True, aligned=True)
    tokens, heads, latent = q_latent.shape
    check("q_rope", q_rope, q_latent.dtype, (tokens, heads, None), device, strided=True, aligned=True)
    rope = q_rope.shape[2]
    check("kv", kv, q_latent.dtype, (tokens, latent + rope), device, strided=True, aligned=True)
    check("cache", cache, kv.dtype, (None, PAGE_SIZE, latent + rope), device, aligned=True)
    check("norm", norm, types, (latent,), device, aligned=True)
    _check_places(tokens, positions, cos_sin, rope, locations, device)
    divert_cpu(kv)

    require(
        (latent, rope) == (512, 64),
        f"q_latent and q_rope must be 512 and 64 wide on the GPU, not {latent} and {rope}",
    )
    q = kv.new_empty(tokens, heads, latent + rope)
    latent_view, rope_view = (struct.pack("Qqq", t.data_ptr(), *t.stride()[:2]) for t in (q_latent, q_rope))
    arguments = (
        latent_view,
        rope_view,
        jit.rows(kv),
        positions,
        cos_sin,
        locations,
        norm,
        float(eps),
        q,
        cache,
    )
    kernel = jit.Kernel("attention/rope.cu", f"rope_and_store_latent<{heads}>")
    jit.launch(kernel, device, (tokens, heads // 4 + 1), 128, *arguments)
    return q


def _check_places(
    tokens: int, positions: Tensor, cos_sin: Tensor, dim: int, locations: Tensor, device: torch.device
) -> None:
    check("positions", positions, torch.int32, (tokens,), device)
    check("locations", locations, torch.int32, (tokens,), device)
    check("cos_sin", cos_sin, torch.float32, (None, dim), device, aligned=True)
