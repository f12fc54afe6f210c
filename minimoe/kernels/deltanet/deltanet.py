"""Gated DeltaNet, the recurrent layer of hybrid models: one plan a step, and one call a layer."""

import struct

import torch
from torch import Tensor

from minimoe.kernels.products.linear import linear
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import DELTA_CHUNK, DeltaNet, DeltaPlan

_DIM, _TAPS = 128, 4  # kDeltaDim, kTaps
_TILE = 4  # tokens whose gates and convolutions decode.cu takes side by side
_MOST_SHARING = 4  # value heads on one key head: each takes a triangle of shared memory
_BLOCKS = 8  # for each SM, where most of a list may be empty: blocks then take several items
_TILE_BYTES = 2 * DELTA_CHUNK * _DIM * 2  # a chunk's keys and queries
_TRIANGLE_BYTES = DELTA_CHUNK * (DELTA_CHUNK + 4) * 4
_STAGE_BYTES = 57 * 1024  # DeltaScan::kStageBytes


@operator
def plan_delta(
    starts: Tensor,
    lengths: Tensor,
    sources: Tensor,
    targets: Tensor,
    snapshots: Tensor,
    *,
    prefill: bool = True,
    recurrent: bool = False,
    accepted: Tensor | None = None,
    row_tokens: int = 1,
) -> DeltaPlan:
    """List a step's rows for `gated_delta`, on the device. `starts`, `lengths` and `prefill` are attention's.

    Row `r` begins with state `sources[r]`, or with zeros at position 0, and leaves its state in `targets[r]`.
    The state after token `t` also goes to `snapshots[t]`, which only the last position of each `DELTA_CHUNK`
    may ask for. A negative index stores nothing. No row may read a state that another writes.

    `recurrent` takes long rows token by token too. That is slower, and a token's result is then the same to
    the bit however its request was cut into rows.

    Where `accepted[r]` is not negative, the row has at most `row_tokens` tokens, whatever `prefill` says, and
    all but the first are drafts. Its target ends after the first, and keeps a record of the others. The row
    begins by applying that many of the drafts that its source has a record of.
    """
    device = starts.device
    check("lengths", lengths, torch.int32, (None,), device)
    rows = len(lengths)
    check("starts", starts, torch.int32, (rows + 1,), device)
    check("sources", sources, torch.int32, (rows,), device)
    check("targets", targets, torch.int32, (rows,), device)
    check("snapshots", snapshots, torch.int32, (None,), device)
    check("accepted", accepted, torch.int32, (rows,), device)
    require(row_tokens == 1 or accepted is not None, "row_tokens must come with accepted")
    divert_cpu(starts)

    tokens = len(snapshots)
    chunked = prefill and not recurrent
    long_rows = min(rows, tokens // 2) if chunked else 0
    sizes = (min(rows, tokens), long_rows, tokens // DELTA_CHUNK + 2 * long_rows if chunked else 0)
    work = [starts.new_empty(size, 8) for size in sizes]
    kernel = jit.Kernel("deltanet/plan.cu", "plan_delta<>")
    inputs = starts, lengths, sources, targets, snapshots
    jit.launch(kernel, device, 1, 32, *inputs, rows, *work, *sizes, accepted, recurrent)
    return DeltaPlan(*inputs, work[0], work[1], work[2], accepted, row_tokens, prefill and recurrent)


@operator
def gated_delta(
    x: Tensor, qkvz: Tensor, net: DeltaNet, states: Tensor, plan: DeltaPlan, *, prefetch: bool = False
) -> Tensor:
    """A layer between its projections: convolution, L2 norms, gates, the delta rule and the gated norm.

    `x` is the layer's input `[tokens, hidden]`, from which the gates come. `qkvz` holds each token's queries,
    keys, values and output gates. `states` is float32 `[count, net.state_size]`, and wider by
    `net.draft_size` for each draft of a row. Returns `[tokens, value_heads * value_dim]`, undefined for
    tokens that no row owns. On the GPU, heads are 128 wide and the convolution has 4 taps. `prefetch` covers
    the net, the plan and the states.
    """
    device = x.device
    tokens = len(plan.snapshots)
    check("x", x, activation_types(x), (tokens, None), device, strided=True, aligned=True)
    width = net.value_heads * net.value_dim
    check("qkvz", qkvz, x.dtype, (tokens, net.channels + width), device, strided=True, aligned=True)
    _check_net(net, x)
    drafting = plan.accepted is not None
    size = net.state_size + (plan.row_tokens - 1) * net.draft_size
    if drafting and states.ndim == 2:
        size = max(size, states.shape[1])  # an earlier step may have had more drafts
    check("states", states, torch.float32, (None, size), device, strided=True, aligned=True)
    require(plan.starts.device == device, f"plan must be made on {device}, not on {plan.starts.device}")
    divert_cpu(x)

    sharing = net.value_heads // net.key_heads
    require(
        (net.key_dim, net.value_dim, len(net.conv)) == (_DIM, _DIM, _TAPS) and sharing <= _MOST_SHARING,
        f"net must have heads of {_DIM}, {_TAPS} taps and up to {_MOST_SHARING} value heads "
        "for each key head on the GPU",
    )
    assert plan.single_work is not None and plan.row_work is not None and plan.chunk_work is not None
    card = jit.target(device)
    out = x.new_empty(tokens, width)
    pointers = map(jit.pointer, (net.conv, net.a_log, net.dt_bias, net.norm, plan.snapshots, out))
    layer = struct.pack("16s16s6Qfi", jit.rows(qkvz), jit.rows(states), *pointers, net.eps, prefetch)
    heads = f"{net.key_heads}, {net.value_heads}"

    def launch(
        source: str, name: str, work: Tensor, grid: tuple[int, ...], *more: jit.Argument, shared: int = 0
    ) -> None:
        kernel = jit.Kernel(f"deltanet/{source}", name)
        jit.launch(kernel, device, grid, 256, layer, work, len(work), *more, shared=shared)

    def spread(across: int, work: Tensor) -> tuple[int, int]:
        return across, min(len(work), -(-_BLOCKS * card.sms // across))

    singles, rows, chunks = plan.single_work, plan.row_work, plan.chunk_work
    tiled = plan.long_singles or plan.row_tokens > 1
    grid = spread(net.value_heads, singles) if len(rows) or tiled else (net.value_heads, len(singles))
    name = f"delta_decode<{heads}, {x.shape[1]}, {_TILE if tiled else 1}, {int(drafting)}>"
    launch("decode.cu", name, singles, grid, jit.rows(x), net.gates)
    if plan.long_singles:
        launch("history.cu", f"delta_history<{heads}>", singles, (len(singles),))
    if len(rows):
        gates = linear(x, net.gates, out_dtype=torch.float32, prefetch=prefetch)
        mixed = x.new_empty(tokens, net.channels)
        triangles = x.new_empty(tokens, net.value_heads, 2, DELTA_CHUNK)
        decays = x.new_empty(tokens, net.value_heads, 4, dtype=torch.float32)
        prepared = struct.pack("3Q", *map(jit.pointer, (mixed, triangles, decays)))
        shared = max(_TILE_BYTES, sharing * _TRIANGLE_BYTES) + 1024
        grid = spread(net.key_heads, chunks)
        launch("prepare.cu", f"delta_prepare<{heads}>", chunks, grid, gates, prepared, shared=shared)
        stages = min(3, (card.shared_bytes - 2048) // _STAGE_BYTES)
        blocks = min(2 * net.value_heads * len(rows), card.sms)
        shared = stages * _STAGE_BYTES + 1024
        launch("scan.cu", f"delta_scan<{heads}, {stages}>", rows, (blocks,), prepared, shared=shared)
        launch("finish.cu", f"delta_finish<{heads}>", chunks, spread(net.value_heads, chunks))
    return out


def _check_net(net: DeltaNet, x: Tensor) -> None:
    heads = net.value_heads
    require(
        net.key_heads > 0 and heads % net.key_heads == 0,
        f"net.key_heads must divide the {heads} value heads, not be {net.key_heads}",
    )
    check("net.conv", net.conv, x.dtype, (None, net.channels), x.device, aligned=True)
    check("net.gates", net.gates, activation_types(x), (2 * heads, x.shape[1]), x.device, aligned=True)
    check("net.a_log", net.a_log, torch.float32, (heads,), x.device)
    check("net.dt_bias", net.dt_bias, torch.float32, (heads,), x.device)
    check("net.norm", net.norm, torch.float32, (net.value_dim,), x.device, aligned=True)
