"""Causal attention over the paged cache."""

import math

import torch
from torch import Tensor

from minimoe.kernels.types import PAGE_SIZE, AttentionPlan

_CPU_SCORES, _GPU_SCORES = 1 << 19, 1 << 26  # held at a time: a long prompt's queries are taken in runs


def plan_attention(
    starts: Tensor,
    lengths: Tensor,
    slots: Tensor,
    page_table: Tensor,
    *,
    tokens: int,
    heads: int,
    kv_heads: int,
    window: int | None = None,
    prefill: bool = True,
    latent: bool = False,
) -> AttentionPlan:
    """Record a step's rows. Plain torch needs no work lists."""
    return AttentionPlan(starts, lengths, slots, page_table, window, heads, kv_heads, tokens, latent)


def _read(cache: Tensor, pages: Tensor, begin: int, end: int, value_dim: int | None) -> tuple[Tensor, Tensor]:
    """A request's keys and values from position `begin` to `end`, each [KV heads, positions, D]."""
    first = begin // PAGE_SIZE
    held = cache.index_select(0, pages[first : (end - 1) // PAGE_SIZE + 1]).movedim(0, -3)
    entries = held.to(torch.float32, memory_format=torch.contiguous_format).flatten(-3, -2)
    entries = entries[..., begin - first * PAGE_SIZE : end - first * PAGE_SIZE, :]
    if cache.dim() == 3:
        return entries[None], entries[None, :, :value_dim]
    return entries[0], entries[1]


def _attend(q: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
    """Attention of scaled queries [tokens, heads, D] that stand at the last positions of `keys`."""
    tokens, heads, size = q.shape
    kv_heads, length, _ = keys.shape
    scores = (q.transpose(0, 1).reshape(kv_heads, -1, size) @ keys.mT).view(heads, tokens, length)
    if tokens > 1:
        ahead = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
        scores[..., -tokens:].masked_fill_(ahead, -math.inf)
    if window is not None and length > window:
        positions = torch.arange(length, device=q.device)
        scores.masked_fill_(positions[-tokens:, None] - positions >= window, -math.inf)
    shares = scores.softmax(-1)
    out = (shares.view(kv_heads, -1, length) @ values).view(heads, tokens, -1)
    if sinks is not None:  # one more logit, with no value, takes its share
        out *= torch.sigmoid(scores.logsumexp(-1) - sinks[:, None])[..., None]
    return out.transpose(0, 1)


def attention(
    q: Tensor,
    cache: Tensor,
    plan: AttentionPlan,
    *,
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    prefetch: bool = False,
) -> Tensor:
    """Attend from each row's queries to its cached tokens. A 3-D cache holds latents."""
    out = q.new_zeros(*q.shape[:2], value_dim or q.shape[2])
    starts = plan.starts.tolist()
    for row, (length, slot) in enumerate(zip(plan.lengths.tolist(), plan.slots.tolist(), strict=True)):
        start, end = starts[row : row + 2]
        if start == end:
            continue
        reach = (plan.window or length) - 1  # earlier positions that a query sees
        begin = max(0, length - (end - start) - reach)
        keys, values = _read(cache, plan.page_table[slot], begin, length, value_dim)
        run = max(16, (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // (q.shape[1] * keys.shape[1]))
        for first in range(start, end, run):
            last = min(first + run, end)
            seen = slice(max(0, keys.shape[1] - (end - first) - reach), keys.shape[1] - (end - last))
            queries = q[first:last].float() * scale
            out[first:last] = _attend(queries, keys[:, seen], values[:, seen], plan.window, sinks)
    return out
