"""Paged attention: one plan a step, and one call a layer."""

import dataclasses
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.kernels import jit, reference
from minimoe.kernels.checks import activation_types, check, require
from minimoe.kernels.types import PAGE_SIZE, AttentionPlan

_NO_WINDOW = 2**30
_DECODE_STAGES = 3
_LATENT_TEAMS = 3
_BLOCKS_WANTED = 2  # for each processor, before decode rows stop being cut into parts
_LEAST_PAGES = 12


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
    """Deal a step's rows out to the GPU's blocks, on the device. Layers with one window share the plan.

    Row `r` owns tokens `starts[r]` to `starts[r + 1]` of the step's `tokens`, which are the last of its
    `lengths[r]` cached ones; its pages are `page_table[slots[r]]`. A row may own no tokens. A query at
    position `p` sees keys `p - window + 1` to `p`. `prefill=False` promises that no row owns two tokens.
    """
    device = starts.device
    check("lengths", lengths, torch.int32, (None,), device)
    rows = len(lengths)
    check("starts", starts, torch.int32, (rows + 1,), device)
    check("slots", slots, torch.int32, (rows,), device)
    check("page_table", page_table, torch.int32, (None, None), device, strided=True)
    require(
        kv_heads > 0 and heads > 0 and heads % kv_heads == 0,
        f"kv_heads must divide heads ({heads}), not be {kv_heads}",
    )
    require(not latent or kv_heads == 1, f"kv_heads must be 1 for latent attention, not {kv_heads}")
    require(window is None or window > 0, f"window must be positive or None, not {window}")
    plan = AttentionPlan(starts, lengths, slots, page_table, window, heads, kv_heads, tokens, latent)
    if starts.is_cpu:
        return plan

    card, group = jit.target(device), heads // kv_heads
    require(latent or group <= 128, f"heads must be at most 128 times kv_heads on the GPU, not {group} times")
    slices = kv_heads * -(-group // 16)
    wanted = -(-_BLOCKS_WANTED * card.processors // slices)
    least = 4 if latent else _LEAST_PAGES
    tile = _LATENT_TEAMS if latent else _prefill_consumers(card) * 64 // group
    busy = min(rows, tokens)
    uncut = window is not None and window // PAGE_SIZE + 2 <= least
    decode = starts.new_empty(busy + (0 if uncut else wanted), 8)
    tiles = starts.new_empty(tokens // tile + min(rows, tokens // 2), 8) if prefill else None
    arrivals = starts.new_empty(len(decode), slices)
    sizes = (len(decode), 0 if tiles is None else len(tiles), arrivals.numel())
    shape = struct.pack("8i", rows, min(window or _NO_WINDOW, _NO_WINDOW), *sizes, wanted, least, tile)
    kernel = jit.Kernel("attention_plan.cu", "plan_attention<256>")
    jit.launch(kernel, device, 1, 256, starts, lengths, slots, shape, decode, tiles, arrivals)
    return dataclasses.replace(plan, decode_work=decode, prefill_work=tiles, arrivals=arrivals)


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
    """Causal attention of `q`, `[tokens, heads, dim]`, over a cache that already holds this step's tokens.

    `cache` is `[pages, 2, kv_heads, PAGE_SIZE, dim]`. For a latent plan it is `[pages, PAGE_SIZE, dim]`:
    one key for all heads, whose first `value_dim` columns are the value. `sinks` is a float32 logit for
    each head that takes weight and has no value. Tokens that no row owns get an undefined result.
    `prefetch` promises that the kernel launched just before wrote at most `q` and this step's tokens.
    """
    device, heads = q.device, plan.heads
    check("q", q, activation_types(q), (plan.tokens, heads, None), device, aligned=True)
    dim = q.shape[2]
    page = (PAGE_SIZE, dim) if plan.latent else (2, plan.kv_heads, PAGE_SIZE, dim)
    check("cache", cache, q.dtype, (None, *page), device, aligned=True)
    check("sinks", sinks, torch.float32, (heads,), device)
    require(plan.starts.device == device, f"plan must be made on {device}, not on {plan.starts.device}")
    require(0 < scale < math.inf, f"scale must be positive, not {scale}")
    require(
        (value_dim is not None) == plan.latent, "value_dim must be given for a latent plan, and for no other"
    )
    if q.is_cpu:
        return reference.attention(q, cache, plan, scale=scale, sinks=sinks, value_dim=value_dim)
    if plan.latent:
        require(
            (dim, value_dim) == (576, 512),
            f"q and value_dim must be 576 and 512 wide on the GPU, not {dim} and {value_dim}",
        )
    else:
        require(dim in (64, 128), f"q must have heads of 64 or 128 on the GPU, not {dim}")

    assert plan.decode_work is not None
    card, window = jit.target(device), min(plan.window or _NO_WINDOW, _NO_WINDOW)
    out = q.new_empty(len(q), heads, value_dim or dim)
    partials = q.new_empty(len(plan.decode_work), heads, out.shape[2] + 4, dtype=torch.float32)
    for work, prefill in (plan.decode_work, False), (plan.prefill_work, True):
        if work is not None:
            shape = _launch_shape(plan, dim, card, len(work), prefill)
            pointers = map(jit.pointer, (work, sinks, out, partials, plan.arrivals))
            numbers = (len(work), window, scale * math.log2(math.e), prefetch)
            arguments = struct.pack(
                "QQ16s5Qiifi", q.data_ptr(), cache.data_ptr(), jit.rows(plan.page_table), *pointers, *numbers
            )
            jit.launch(shape.kernel, device, shape.grid, shape.threads, arguments, shared=shape.shared + 1024)
    return out


class _LaunchShape(NamedTuple):
    kernel: jit.Kernel
    grid: tuple[int, ...]
    threads: int
    shared: int


def _prefill_consumers(card: jit.Target) -> int:
    return 3 if card.hopper else 2


def _launch_shape(plan: AttentionPlan, dim: int, card: jit.Target, items: int, prefill: bool) -> _LaunchShape:
    heads = f"{plan.heads}, {plan.kv_heads}, {dim}"
    slices = plan.kv_heads * -(-plan.heads // plan.kv_heads // 16)
    if not prefill and plan.prefill_work is not None:  # most items are empty: let blocks take several
        items = min(items, -(-4 * card.processors // slices))
    if plan.latent:
        teams = _LATENT_TEAMS if prefill else 1
        kernel = jit.Kernel("attention_latent.cu", f"latent_attention<{plan.heads}, {teams}, 4>")
        return _LaunchShape(kernel, (items, slices), 128 * teams, 4 * PAGE_SIZE * dim * 2)
    if not prefill:
        stages = min(_DECODE_STAGES, (card.shared_bytes - 1024) // (256 * dim))
        kernel = jit.Kernel("attention_decode.cu", f"decode_attention<{heads}, {stages}>")
        return _LaunchShape(kernel, (items, slices), 128, stages * 256 * dim)
    consumers, keys, overlap = (3, (96 if plan.window else 128) if dim == 64 else 64, 0) if card.hopper else (2, 4096 // dim, 0)
    stages = min(4, (card.shared_bytes - 2048) // (4 * keys * dim))
    kernel = jit.Kernel(
        "attention_prefill.cu", f"prefill_attention<{heads}, {consumers}, {keys}, {stages}, {overlap}>"
    )
    grid = (min(items * plan.kv_heads, card.processors),)
    return _LaunchShape(kernel, grid, 128 * consumers + 128, stages * 4 * keys * dim)
