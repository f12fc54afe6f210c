"""Rotary embedding on the CPU, where a lone token is bound by the count of calls."""

from typing import Any

import torch
from torch import Tensor

from minimoe.kernels import reference
from minimoe.kernels.types import PAGE_SIZE


def rope_and_store(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, cache: Tensor, locations: Tensor, **options: Any
) -> Tensor:
    _, _, kv_heads, _, size = cache.shape
    only_rotates = (
        cache.dtype == qkv.dtype
        and cos_sin.shape[1] == size
        and options.get("q_norm") is options.get("clip") is None
        and not (options.get("norm_values") or options.get("keys_are_values"))
    )
    if len(qkv) != 1 or not only_rotates or (location := int(locations)) < 0:
        return reference.rope_and_store(qkv, positions, cos_sin, cache, locations, **options)
    heads = qkv.to(torch.float32, copy=True).reshape(-1, size)
    cos, sin = cos_sin[int(positions)].chunk(2)
    turning = heads[:-kv_heads]
    low, high = turning.chunk(2, 1)
    torch.cat([low * cos - high * sin, high * cos + low * sin], 1, out=turning)
    q, entries = heads.tensor_split([-2 * kv_heads])
    page, offset = divmod(location, PAGE_SIZE)
    largest = torch.finfo(cache.dtype).max
    cache[page, :, :, offset] = entries.clamp_(-largest, largest).view(2, kv_heads, size)
    return q.to(qkv.dtype)[None]
