"""Paged attention: one plan a step, and one call a layer."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PAGE_SIZE, AttentionPlan

_NO_WINDOW = 2**30
_DECODE_STAGES = 3
_BLOCKS_WANTED = 2  # for each SM, before decode rows stop being cut into parts
_LEAST_PAGES, _LATENT_PAGES = 10, 2  # the shortest part of a decode row, in each kind of cache


@operator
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
    divert_cpu(starts)

    card, group = jit.target(device), heads // kv_heads
    require(latent or group <= 128, f"heads must be at most 128 times kv_heads on the GPU, not {group} times")
    wanted = -(-_BLOCKS_WANTED * card.sms // _slices(heads, kv_heads))
    least = _LATENT_PAGES if latent else _LEAST_PAGES
    tile = _latent_queries(card) if latent else _prefill_consumers(card) * 64 // group
    busy = min(rows, tokens)
    uncut = window is not None and window // PAGE_SIZE + 2 <= least
    decode = starts.new_empty(busy + (0 if uncut else wanted), 8)
    tiles = starts.new_empty(tokens // tile + min(rows, tokens // 2), 8) if prefill else None
    merge = None if uncut else starts.new_empty(min(busy, wanted), 8)
    sizes = (0 if work is None else len(work) for work in (decode, tiles, merge))
    shape = struct.pack("8i", rows, min(window or _NO_WINDOW, _NO_WINDOW), *sizes, wanted, least, tile)
    kernel = jit.Kernel("attention/plan.cu", "plan_attention<256>")
    jit.launch(kernel, device, 1, 256, starts, lengths, slots, shape, decode, tiles, merge)
    step = (starts, lengths, slots, page_table, window, heads, kv_heads, tokens, latent)
    return AttentionPlan(*step, decode_work=decode, prefill_work=tiles, merge_work=merge)


@operator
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
    `prefetch` covers the plan, the sinks, and the cache before this step's tokens.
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
    divert_cpu(q)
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
    parts = (plan.decode_work, _decode), (plan.merge_work, _merge), (plan.prefill_work, _prefill)
    for work, launch_shape in parts:
        if work is not None:
            shape = launch_shape(plan, dim, card, len(work))
            pointers = map(jit.pointer, (work, sinks, out, partials))
            numbers = (len(work), window, scale * math.log2(math.e), prefetch)
            arguments = struct.pack(
                "QQ16s4Qiifi", q.data_ptr(), cache.data_ptr(), jit.rows(plan.page_table), *pointers, *numbers
            )
            jit.launch(shape.kernel, device, shape.grid, shape.threads, arguments, shared=shape.shared)
    return out


class _LaunchShape(NamedTuple):
    kernel: jit.Kernel
    grid: tuple[int, ...]
    threads: int
    shared: int


def _latent_queries(card: jit.Target) -> int:
    return 4 if card.hopper else 2


def _prefill_consumers(card: jit.Target) -> int:
    return 3 if card.hopper else 2


def _slices(heads: int, kv_heads: int) -> int:
    """The blocks that share a decode item: a product has rows for 16 heads, of one KV head."""
    return kv_heads * -(-heads // kv_heads // 16)


def _decode(plan: AttentionPlan, dim: int, card: jit.Target, items: int) -> _LaunchShape:
    slices = _slices(plan.heads, plan.kv_heads)
    if plan.prefill_work is not None:  # most items are empty: let blocks take several
        items = min(items, -(-4 * card.sms // slices))
    if plan.latent:
        kernel = jit.Kernel("attention/wide.cu", f"latent_attention<{plan.heads}, 1, 4>")
        return _LaunchShape(kernel, (items, slices), 128, 4 * PAGE_SIZE * dim * 2 + 1024)
    stages = min(_DECODE_STAGES, (card.shared_bytes - 1024) // (256 * dim))
    name = f"decode_attention<{plan.heads}, {plan.kv_heads}, {dim}, {stages}>"
    return _LaunchShape(
        jit.Kernel("attention/decode.cu", name), (items, slices), 128, stages * 256 * dim + 1024
    )


def _merge(plan: AttentionPlan, dim: int, card: jit.Target, items: int) -> _LaunchShape:
    dim, teams = 512 if plan.latent else dim, 8 if items <= 4 else 1
    kernel = jit.Kernel("attention/merge.cu", f"merge_attention<{plan.heads}, {dim}, {teams}>")
    return _LaunchShape(kernel, (items, -(-plan.heads * dim * teams // 1024)), 256, 0)


def _prefill(plan: AttentionPlan, dim: int, card: jit.Target, items: int) -> _LaunchShape:
    if plan.latent:
        stage = 2 * PAGE_SIZE * dim * 2
        stages = min(4, (card.shared_bytes - 18 * 1024) // stage)
        kernel = jit.Kernel(
            "attention/wide.cu", f"latent_attention<{plan.heads}, {_latent_queries(card)}, {stages}>"
        )
        return _LaunchShape(kernel, (items, _slices(plan.heads, 1)), 256, stages * stage + 1024)
    consumers, keys = _prefill_consumers(card), (8192 if card.hopper else 4096) // dim
    if keys == 128 and plan.window:  # two tiles of 96 hold a window of 128 and its queries
        keys = 96
    stages = min(4, (card.shared_bytes - 2048) // (4 * keys * dim))
    name = f"prefill_attention<{plan.heads}, {plan.kv_heads}, {dim}, {consumers}, {keys}, {stages}>"
    grid, shared = (min(items * plan.kv_heads, card.sms),), stages * 4 * keys * dim + 1024
    return _LaunchShape(jit.Kernel("attention/prefill.cu", name), grid, 128 * consumers + 128, shared)
