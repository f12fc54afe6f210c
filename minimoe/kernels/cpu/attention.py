"""Attention on the CPU: a long row's queries are taken in runs, whose scores stay in the cache."""

import torch
from torch import Tensor

from minimoe.kernels.reference.attention import attend, cached_rows, gated
from minimoe.kernels.types import AttentionPlan

_SCORES = 1 << 19  # held at a time: 2 MiB


def attention(
    q: Tensor,
    cache: Tensor,
    plan: AttentionPlan,
    *,
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    gate: Tensor | None = None,
    cache_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    scale *= cache_scales[0]
    out = q.new_zeros(*q.shape[:2], value_dim or q.shape[2], dtype=torch.float32)
    for start, end, keys, values in cached_rows(cache, plan, value_dim):
        if end - start == 1 and sinks is None:  # a lone query sees all of `keys`, and needs no mask
            queries = (q[start].float() * scale).reshape(len(keys), -1, q.shape[2])
            out[start] = ((queries @ keys.mT).softmax(-1) @ values).flatten(0, 1)
            continue
        held = keys.shape[1]
        run = max(16, _SCORES // (plan.heads * held))
        for first in range(start, end, run):
            last = min(first + run, end)
            seen = slice(max(0, held - (end - first) - (plan.window or held) + 1), held - (end - last))
            out[first:last] = attend(q[first:last], keys[:, seen], values[:, seen], scale, plan.window, sinks)
    return gated(out * cache_scales[1], gate).to(q.dtype)
