"""Rotary position embedding, fused with the store into the paged cache."""

import torch
from torch import Tensor

from minimoe.kernels.reference.copy import bits
from minimoe.kernels.reference.norm import rms_norm
from minimoe.kernels.types import PAGE_SIZE


def _rotate(x: Tensor, angles: Tensor, span: int | None = None) -> Tensor:
    """Rotate value i with value i + span / 2 of each head. `angles` holds the cosines, then the sines."""
    cos, sin = angles.unsqueeze(1).chunk(2, -1)
    out = x.clone()
    low, high = (half[..., : cos.shape[2]] for half in out[..., :span].chunk(2, -1))
    low[...], high[...] = low * cos - high * sin, high * cos + low * sin
    return out


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head or the whole projection: the weight's length says which."""
    return rms_norm(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


def _store(pages: Tensor, locations: Tensor, entries: Tensor) -> None:
    """Write to `pages` [pages, PAGE_SIZE, ...], skipping negative locations."""
    kept = locations >= 0
    locations = locations[kept]
    largest = torch.finfo(pages.dtype).max
    stored = entries[kept].clamp(-largest, largest).to(pages.dtype)
    bits(pages)[locations // PAGE_SIZE, locations % PAGE_SIZE] = bits(stored)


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
) -> Tensor:
    """Normalise, clip and rotate; store keys and values; return the queries [tokens, heads, D]."""
    _, _, kv_heads, _, size = cache.shape
    heads = qkv.float().unflatten(1, (-1, size))
    if keys_are_values:
        heads = torch.cat([heads, heads[:, -kv_heads:]], 1)
    counts = [heads.shape[1] - 2 * kv_heads, kv_heads]
    qk, v = heads.split_with_sizes([sum(counts), kv_heads], 1)
    if q_norm is not None and k_norm is not None:
        q, k = qk.split_with_sizes(counts, 1)
        qk = torch.cat([_norm(q, q_norm, eps), _norm(k, k_norm, eps)], 1)
    if norm_values:
        v = torch.rms_norm(v, [size], None, eps)
    if clip is not None:
        qk, v = qk.clamp(-clip, clip), v.clamp(-clip, clip)
    q, k = _rotate(qk, cos_sin.index_select(0, positions), rotary_dim).split_with_sizes(counts, 1)
    _store(
        cache.movedim(3, 1), locations, torch.stack([k * (1 / cache_scales[0]), v * (1 / cache_scales[1])], 1)
    )
    return q.to(qkv.dtype).contiguous()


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
) -> Tensor:
    """Store `[rms_norm(latent), rope(key)]`, and return the queries `[q_latent, rope(q_rope)]`."""
    angles = cos_sin[positions]
    latent, key = kv.float().split([len(norm), q_rope.shape[2]], 1)
    key = _rotate(key[:, None], angles)[:, 0]
    _store(cache, locations, torch.cat([rms_norm(latent, norm, eps), key], 1) * (1 / cache_scale))
    q = torch.cat([q_latent, _rotate(q_rope.float(), angles).to(q_latent.dtype)], 2)
    return q if out is None else out.copy_(q)
