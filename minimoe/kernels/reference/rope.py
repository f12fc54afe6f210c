"""Rotary position embedding, fused with the store into the paged cache."""

import torch
from torch import Tensor

from minimoe.kernels.reference.norm import rms_norm
from minimoe.kernels.types import PAGE_SIZE


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate value i with value i + D/2 of each head. `angles` holds the cosines, then the sines."""
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Normalise each head or the whole projection: the weight's length says which."""
    return x if weight is None else rms_norm(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


def _store(pages: Tensor, locations: Tensor, entries: Tensor) -> None:
    """Write to `pages` [pages, PAGE_SIZE, ...], skipping negative locations."""
    if not (kept := locations >= 0).all():
        locations, entries = locations[kept], entries[kept]
    pages[locations // PAGE_SIZE, locations % PAGE_SIZE] = entries.to(pages.dtype)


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
    """Normalise, clip and rotate; store keys and values; return the queries [tokens, heads, D]."""
    _, _, kv_heads, _, size = cache.shape
    heads = qkv.float().unflatten(1, (-1, size))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    q, k = _norm(q, q_norm, eps), _norm(k, k_norm, eps)
    if clip is not None:
        q, k, v = (x.clamp(-clip, clip) for x in (q, k, v))
    angles = cos_sin[positions]
    _store(cache.movedim(3, 1), locations, torch.stack([_rotate(k, angles), v], 1))
    return _rotate(q, angles).to(qkv.dtype)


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
    """Store `[rms_norm(latent), rope(key)]`, and return the queries `[q_latent, rope(q_rope)]`."""
    angles = cos_sin[positions]
    latent, key = kv.float().split([len(norm), q_rope.shape[2]], 1)
    key = _rotate(key[:, None], angles)[:, 0]
    _store(cache, locations, torch.cat([rms_norm(latent, norm, eps), key], 1))
    return torch.cat([q_latent, _rotate(q_rope.float(), angles).to(q_latent.dtype)], 2)
