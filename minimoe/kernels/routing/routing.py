"""Choosing each token's experts, and sorting the choices by expert."""

import struct

import torch
from torch import Tensor

from minimoe.kernels.layout.copy import WORDS
from minimoe.kernels.norms.norm import check_gain, check_norm, launch_norm
from minimoe.kernels.products.linear import linear
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import FLOATS, activation_types, check, require, vector_bytes
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import Gating, Router, RowOrder

_MAX_EXPERTS, _MAX_K, _MAX_SHARED = 512, 16, 16
_SPREAD_WORDS = 512  # of a row, for one block
_SPREAD_SHARE = 0.45  # of an SM's shared memory, for each of its two blocks
_ORDER_CHUNK = 1024  # kOrderChunk
_FUSED_THREADS = 256
_FUSED_BLOCKS = 256  # past this, reading the router's weights once for each token costs more than launches
_TILE, _TILE_BLOCKS = 16, 132  # route_tiles.cu's tokens and experts, and as many blocks as run at once
_TILE_WIDTH, _TILE_HELD = 3072, 384  # the most that its registers and its shared memory hold


@operator
def route(logits: Tensor, gating: Gating, *, live: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 experts, `[tokens, k + shared]`, the best first.

    `logits` is `[tokens, experts]`, with up to 512 experts and a `k` up to 16. Ties go to the lower
    expert, and NaN ranks last. `live` is an int32 `[1]`: tokens from it on get expert -1 at weight 0.
    """
    check("logits", logits, FLOATS, (None, None), logits.device, strided=True)
    _check_gating(gating, logits.shape[1] - gating.gated_shared, live, logits.device)
    divert_cpu(logits)
    return _route(logits, None, gating, live, None)


@operator
def order_rows(experts: Tensor, num_experts: int, *, first: int = 0) -> RowOrder:
    """Sort int32 `[tokens, k]` choices by expert, skipping those outside `first` to `first + num_experts`."""
    check("experts", experts, torch.int32, (None, None), experts.device)
    _check_held("num_experts", num_experts)
    divert_cpu(experts)
    count, device, histograms = experts.numel(), experts.device, None
    order, pointers = _empty_order(experts, num_experts)
    chunks = max(1, -(-count // _ORDER_CHUNK))
    if chunks > 1:
        histograms = experts.new_empty(chunks, num_experts)
        kernel = jit.Kernel("routing/permute.cu", f"count_choices<{num_experts}>")
        jit.launch(kernel, device, chunks, _ORDER_CHUNK, experts, count, first, histograms)
    kernel = jit.Kernel("routing/permute.cu", f"order_rows<{num_experts}>")
    jit.launch(
        kernel, device, chunks, _ORDER_CHUNK, experts, count, experts.shape[1], first, histograms, pointers
    )
    return order


@operator
def permute(x: Tensor, experts: Tensor, num_experts: int, *, first: int = 0) -> tuple[Tensor, RowOrder]:
    """`order_rows`, and a copy of each token's row for each of its choices, in that order.

    `grouped_linear` can gather the rows itself from the order's `source`, which spares this copy.
    """
    check("x", x, x.dtype, (None, None), x.device, strided=True)
    check("experts", experts, torch.int32, (len(x), None), x.device)
    _check_held("num_experts", num_experts)
    divert_cpu(x)
    order = order_rows(experts, num_experts, first=first)
    out = x.new_empty(experts.numel(), x.shape[1])
    size = vector_bytes(x)
    words = x.shape[1] * x.element_size() // size
    views = (struct.pack("Qq", t.data_ptr(), t.stride(0) * t.element_size() // size) for t in (x, out))
    piece, card = max(1, min(words, _SPREAD_WORDS)), jit.target(x.device)
    room = int(_SPREAD_SHARE * card.shared_bytes)
    run = min(room // (piece * size), len(x) // (2 * card.sms) + 1)
    kernel = jit.Kernel("routing/permute.cu", f"spread_rows<{WORDS[size]}, {piece}>")
    grid = (-(-len(x) // run), -(-words // piece))
    arguments = (next(views), order.rows, len(x), run, experts.shape[1], words, next(views))
    jit.launch(kernel, x.device, grid, 128, *arguments, shared=run * piece * size)
    return out, order


@operator
def add_norm_route(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    router: Router,
    *,
    scale: float = 1.0,
    live: Tensor | None = None,
    wanted: Tensor | None = None,
    prefetch: bool = False,
) -> tuple[Tensor, Tensor, Tensor, RowOrder]:
    """`add_rms_norm`, the router's logits in float32, `route` and `order_rows`: one launch for few tokens.

    Returns the normed rows, the new residual, the experts' weights and the order. A token for which the int32
    `wanted` is negative takes no expert, like one past `live`. `prefetch` covers the norm's weight and the
    router.
    """
    gating, held, device, types = router.gating, router.held, x.device, activation_types(x)
    check("x", x, types, (None, None), device, strided=True)
    check_norm(x, "x", residual, weight)
    check("router.weight", router.weight, types, (None, x.shape[1]), device, aligned=True)
    (tokens, width), count = x.shape, len(router.weight)
    check("router.bias", router.bias, types, (count,), device)
    check_gain("router.norm", router.norm, weight)
    _check_gating(gating, router.experts, live, device)
    check("wanted", wanted, torch.int32, (tokens,), device)
    _check_held("router.held", len(held) if held.step == 1 else 0)
    divert_cpu(x)

    grid, choices = (tokens, -(-count // 8)), gating.k + gating.shared
    few = (
        0 < tokens < len(router._arrivals)
        and tokens * choices <= _ORDER_CHUNK
        and tokens * grid[1] <= _FUSED_BLOCKS
    )
    if not few or width > 4096 or vector_bytes(x, residual, weight, router.norm) < 16:
        threads = _FUSED_THREADS if router.invariant else None  # they decide the order of a norm's sum
        total = x.new_empty(x.shape)
        seen = y = launch_norm(x, residual, weight, total, scale, eps, threads=threads)
        if router.norm is not None:
            seen = launch_norm(total, None, router.norm, None, 1.0, eps, threads=threads)
        return y, total, *_route_normed(seen, router, live, wanted)

    y, total = x.new_empty(x.shape), x.new_empty(x.shape)
    logits = x.new_empty(tokens, count, dtype=torch.float32)
    weights, experts = _empty_choices(x, gating)
    order, pointers = _empty_order(experts, len(held))
    shape = f"{width}, {_gate(gating, count)}, {len(held)}, {int(router.norm is not None)}"
    name = f"add_norm_route<{jit.ctype(weight.dtype)}, {shape}>"
    kernel = jit.Kernel("routing/add_norm_route.cu", name)
    jit.launch(
        kernel,
        device,
        grid,
        _FUSED_THREADS,
        *(jit.rows(x), jit.rows(residual), weight, jit.rows(y), jit.rows(total), float(scale), float(eps)),
        *(router.weight, router.bias, _options(gating, live, wanted), logits, weights, experts),
        *(held.start, pointers, router._arrivals, prefetch, router.norm),
    )
    return y, total, weights, order


def _route_normed(
    x: Tensor, router: Router, live: Tensor | None, wanted: Tensor | None
) -> tuple[Tensor, RowOrder]:
    """After the launch of a norm, which has waited for all before it."""
    gating, held = router.gating, router.held
    (tokens, width), count = x.shape, len(router.weight)
    grid = -(-tokens // _TILE), -(-count // _TILE)
    fits = width <= _TILE_WIDTH and width % 8 == 0 and len(held) <= _TILE_HELD
    if router.invariant or not fits or not 0 < grid[0] * grid[1] <= _TILE_BLOCKS:
        weights, experts = _route(_logits(x, router), router.bias, gating, live, wanted)
        return weights, order_rows(experts, len(held), first=held.start)

    logits = x.new_empty(tokens, count, dtype=torch.float32)
    weights, experts = _empty_choices(x, gating)
    sorts = experts.numel() <= _ORDER_CHUNK
    order, pointers = _empty_order(experts, len(held)) if sorts else (None, bytes(24))
    name = f"route_tiles<{width}, {_gate(gating, count)}, {len(held)}>"
    inputs = jit.rows(x), router.weight, router.bias, _options(gating, live, wanted)
    rest = logits, weights, experts, held.start, pointers, router._arrivals, tokens
    jit.launch(jit.Kernel("routing/route_tiles.cu", name), x.device, grid, 32 * _TILE, *inputs, *rest)
    return weights, order or order_rows(experts, len(held), first=held.start)


def _logits(x: Tensor, router: Router) -> Tensor:
    count = len(router.weight)
    if not router.invariant:
        return linear(x, router._padded, out_dtype=torch.float32, prefetch=True)[:, :count]
    logits = x.new_empty(len(x), count, dtype=torch.float32)
    kernel = jit.Kernel("routing/logits.cu", f"router_logits<{x.shape[1]}, {count}>")
    jit.launch(
        kernel, x.device, (-(-len(x) // 16), -(-count // 8)), 256, jit.rows(x), router.weight, logits, len(x)
    )
    return logits


def _route(
    logits: Tensor, bias: Tensor | None, gating: Gating, live: Tensor | None, wanted: Tensor | None
) -> tuple[Tensor, Tensor]:
    weights, experts = _empty_choices(logits, gating)
    kernel = jit.Kernel(
        "routing/top_k.cu", f"route<{jit.ctype(logits.dtype)}, {_gate(gating, logits.shape[1])}>"
    )
    arguments = (jit.rows(logits), bias, _options(gating, live, wanted), weights, experts, len(logits))
    jit.launch(kernel, logits.device, -(-len(logits) // 4), 128, *arguments)
    return weights, experts


def _gate(g: Gating, logits: int) -> str:
    rule = (
        logits - g.gated_shared,
        g.k,
        g.shared,
        g.scoring == "sigmoid",
        g.groups,
        g.top_groups,
        g.group_top,
    )
    return f"Gating<{', '.join(str(int(number)) for number in (*rule, g.gated_shared))}>"


def _options(gating: Gating, live: Tensor | None, wanted: Tensor | None) -> bytes:
    bias, count, *more = map(jit.pointer, (gating.bias, live, gating.expert_scales, wanted))
    return struct.pack("QQfiQQ", bias, count, gating.scale, gating.renormalize, *more)


def _empty_choices(x: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    shape = (len(x), gating.k + gating.shared)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


def _empty_order(experts: Tensor, count: int) -> tuple[RowOrder, bytes]:
    order = RowOrder(
        experts.new_empty(count + 1), experts.new_empty(experts.numel()), experts.new_empty(experts.shape)
    )
    return order, struct.pack("3Q", *map(jit.pointer, order))


def _check_held(name: str, count: int) -> None:
    most = _MAX_EXPERTS + _MAX_SHARED
    require(0 < count <= most, f"{name} must span 1 to {most} consecutive experts, not {count}")


def _check_gating(g: Gating, experts: int, live: Tensor | None, device: torch.device) -> None:
    require(0 < experts <= _MAX_EXPERTS, f"logits must score 1 to {_MAX_EXPERTS} experts, not {experts}")
    require(
        g.scoring in ("softmax", "sigmoid"), f"gating.scoring must be softmax or sigmoid, not {g.scoring!r}"
    )
    require(
        0 < g.groups <= 32 and experts % g.groups == 0,
        f"gating.groups must divide {experts} and be at most 32, not {g.groups}",
    )
    require(0 < g.top_groups <= g.groups, f"gating.top_groups must be 1 to {g.groups}, not {g.top_groups}")
    size = experts // g.groups
    require(
        0 < g.group_top <= min(2, size), f"gating.group_top must be 1 to {min(2, size)}, not {g.group_top}"
    )
    most = min(_MAX_K, size * g.top_groups)
    require(0 < g.k <= most, f"gating.k must be 1 to {most}, not {g.k}")
    require(0 <= g.shared <= _MAX_SHARED, f"gating.shared must be 0 to {_MAX_SHARED}, not {g.shared}")
    check("gating.bias", g.bias, torch.float32, (experts,), device)
    check("gating.expert_scales", g.expert_scales, torch.float32, (experts,), device)
    check("live", live, torch.int32, (1,), device)
