"""Rotary embeddings, fused with the store into the paged cache."""

import math

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, cache_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import HEAD_DIMS, PAGE_SIZE

_MOST_THREADS = 512  # with more, an SM would hold a single block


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
    rotary_dim: int | None = None,
    norm_values: bool = False,
    keys_are_values: bool = False,
    cache_scales: tuple[float, float] = (1.0, 1.0),
    prefetch: bool = False,
) -> Tensor:
    """Norm, clip and rotate, store keys and values in `cache`, and return queries `[tokens, heads, dim]`.

    `qkv` is `[tokens, (heads + 2 * kv_heads) * dim]` and `cache` is `[pages, 2, kv_heads, PAGE_SIZE, dim]`.
    A row of the float32 `cos_sin` holds a position's `dim / 2` cosines and then its sines; value `i` of a
    head turns with value `i + dim / 2`. A token goes to `page * PAGE_SIZE + offset` in `locations`, or
    nowhere if that is negative. Norm weights of `dim` values norm each head, and longer ones all heads.

    With `rotary_dim`, value `i` turns with `i + rotary_dim / 2`, and the table may be narrower than that: the
    other values stay. `norm_values` norms each value head, with no weight. With `keys_are_values`, `qkv`
    holds no values: they are the keys as they come. A float8_e4m3fn cache holds the keys and the values
    divided by their `cache_scales`. `prefetch` covers every input but `qkv`.
    """
    device, types = qkv.device, activation_types(qkv)
    check("qkv", qkv, types, (None, None), device, strided=True, aligned=True)
    check(
        "cache",
        cache,
        cache_types(qkv, *cache_scales),
        (None, 2, None, PAGE_SIZE, None),
        device,
        aligned=True,
    )
    tokens, kv_heads, dim = len(qkv), cache.shape[2], cache.shape[4]
    cached = kv_heads if keys_are_values else 2 * kv_heads
    heads = qkv.shape[1] // dim - cached
    require(
        heads > 0 and qkv.shape[1] % dim == 0,
        f"qkv must hold whole heads of {dim}, {cached} of them for the cache",
    )
    _check_places(tokens, positions, cos_sin, dim if rotary_dim is None else None, locations, device)
    span = dim if rotary_dim is None else rotary_dim
    turned = cos_sin.shape[1]
    require(0 < span <= dim and span % 2 == 0, f"rotary_dim must be even and at most {dim}, not {span}")
    require(turned <= span and turned % 2 == 0, f"cos_sin must have an even width up to {span}, not {turned}")
    require((q_norm is None) == (k_norm is None), "q_norm and k_norm must be given together")
    whole = q_norm is not None and q_norm.numel() == heads * dim
    check("q_norm", q_norm, (*types, torch.float32), (heads * dim if whole else dim,), device, aligned=True)
    gains = torch.bfloat16 if q_norm is None else q_norm.dtype
    check(
        "k_norm",
        k_norm,
        (*types, torch.float32) if qkv.is_cpu else gains,
        (kv_heads * dim if whole else dim,),
        device,
        aligned=True,
    )
    divert_cpu(qkv)

    require(dim in HEAD_DIMS, f"cache must have heads of {HEAD_DIMS} on the GPU, not {dim}")
    require(span % 16 == turned % 16 == 0, "rotary_dim and cos_sin must be multiples of 16 wide on the GPU")
    needed = -(-(heads + 2 * kv_heads) * dim // 512) * 32  # each thread takes 16 values
    require(not whole or needed <= 1024, "qkv must be at most 16,384 wide for a norm over all heads")
    threads = needed if whole or needed <= _MOST_THREADS else 256
    norm = "kNone" if q_norm is None else "kWhole" if whole else "kEachHead"
    variant = f"{jit.ctype(gains)}, {span}, {turned}, {int(norm_values)}, {int(keys_are_values)}"
    variant += f", {jit.ctype(cache.dtype)}"
    name = f"rope_and_store<{heads}, {kv_heads}, {dim}, QkNorm::{norm}, {threads}, {variant}>"
    kernel = jit.Kernel("attention/rope.cu", name)
    q = qkv.new_empty(tokens, heads, dim)
    numbers = (float(eps), math.inf if clip is None else float(clip))
    arguments = (jit.rows(qkv), positions, cos_sin, locations, q_norm, k_norm, *numbers, q, cache, prefetch)
    factors = (1 / scale for scale in cache_scales)
    jit.launch(kernel, device, (tokens, -(-needed // threads)), threads, *arguments, *factors)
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
    out: Tensor | None = None,
    cache_scale: float = 1.0,
    prefetch: bool = False,
) -> Tensor:
    """`rope_and_store` for latent attention, whose cache is `[pages, PAGE_SIZE, latent + rope]`.

    Stores `[rms_norm(kv[:, :latent]), rope(kv[:, latent:])]`, and returns `[q_latent, rope(q_rope)]` for
    each token and head. That goes into `out` if it is given, where `q_latent` may lie already, which spares
    its copy. On the GPU, latent is 512 and rope is 64. `prefetch` covers every input but the first three.
    """
    device, types = kv.device, activation_types(kv)
    check("q_latent", q_latent, types, (None, None, None), device, strided=True, aligned=True)
    tokens, heads, latent = q_latent.shape
    check("q_rope", q_rope, q_latent.dtype, (tokens, heads, None), device, strided=True, aligned=True)
    rope = q_rope.shape[2]
    check("kv", kv, q_latent.dtype, (tokens, latent + rope), device, strided=True, aligned=True)
    check(
        "cache", cache, cache_types(kv, cache_scale), (None, PAGE_SIZE, latent + rope), device, aligned=True
    )
    check("out", out, kv.dtype, (tokens, heads, latent + rope), device, aligned=True)
    check("norm", norm, types, (latent,), device, aligned=True)
    _check_places(tokens, positions, cos_sin, rope, locations, device)
    divert_cpu(kv)

    require(
        (latent, rope) == (512, 64),
        f"q_latent and q_rope must be 512 and 64 wide on the GPU, not {latent} and {rope}",
    )
    q = kv.new_empty(tokens, heads, latent + rope) if out is None else out
    inputs = (jit.heads(q_latent), jit.heads(q_rope), jit.rows(kv), positions, cos_sin, locations)
    arguments = (*inputs, norm, float(eps), q, cache, prefetch, 1 / cache_scale)
    kernel = jit.Kernel("attention/rope.cu", f"rope_and_store_latent<{heads}, {jit.ctype(cache.dtype)}>")
    jit.launch(kernel, device, (tokens, heads // 4 + 1), 128, *arguments)
    return q


def _check_places(
    tokens: int, positions: Tensor, cos_sin: Tensor, dim: int | None, locations: Tensor, device: torch.device
) -> None:
    check("positions", positions, torch.int32, (tokens,), device)
    check("locations", locations, torch.int32, (tokens,), device)
    check("cos_sin", cos_sin, torch.float32, (None, dim), device, aligned=True)
