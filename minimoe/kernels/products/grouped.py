"""The grouped product."""

import struct

import torch
from torch import Tensor

from minimoe.kernels.products.pack import FORMATS
from minimoe.kernels.products.tiling import FP8_TILING, Strips, choose_tiles
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PackedWeights, SwiGLU


@operator
def grouped_linear(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None = None,
    source: Tensor | None = None,
    *,
    out: Tensor | None = None,
    prefetch: bool = False,
) -> Tensor:
    """Multiply each group's rows by its own matrix, add its bias, and apply the weights' activation.

    Group `g` owns rows `offsets[g]` to `offsets[g + 1]` of the result; other rows are undefined, or
    stay as they are in `out`. Row `r` is computed from `x[source[r]]`, or from `x[r]` without a `source`. One
    group needs no `offsets`. `prefetch` covers the weights and the offsets.
    """
    check_product(x, weights, offsets, source)
    shape = len(x if source is None else source), weights.outputs
    check("out", out, x.dtype, shape, x.device, strided=True, aligned=True)
    divert_cpu(x)
    return launch_product(x, weights, offsets, source, x.new_empty(shape) if out is None else out, prefetch)


def check_product(x: Tensor, weights: PackedWeights, offsets: Tensor | None, source: Tensor | None) -> None:
    groups, _, columns = weights.shape
    check("x", x, activation_types(x), (None, columns), x.device, strided=True, aligned=True)
    check("offsets", offsets, torch.int32, (groups + 1,), x.device)
    check("source", source, torch.int32, (None,), x.device)
    home = weights.memory.device
    require(home == x.device, f"weights must be packed on {x.device}, not on {home}")
    require(offsets is not None or groups == 1, f"offsets are needed for {groups} groups")


def launch_product(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None,
    source: Tensor | None,
    out: Tensor,
    prefetch: bool,
) -> Tensor:
    require(len(x) * x.stride(0) < 2**35, "x must span less than 64 GiB")
    groups, rows, columns = weights.shape
    count = len(out)
    card = jit.target(x.device)
    name, chunk_bytes = FORMATS[weights.format]
    gated = int(weights.activation is not None)
    matrices = f"Matrices<{name}, {groups}, {weights.outputs}, {columns}, {gated}, {jit.ctype(out.dtype)}>"
    in_fp8 = weights.rounds_tokens(count)
    x, scales = _quantize(x) if in_fp8 else (x, None)
    act = weights.activation or SwiGLU()
    pointers = map(jit.pointer, (scales, weights.memory, weights.bias, offsets, source))
    numbers = (weights.factor, act.alpha, act.limit, act.shift, count, prefetch)
    more = (jit.pointer(weights.row_scales), act.cubic, jit.pointer(weights.places))
    arguments = struct.pack("16s5Q16s4fiiQf4xQ", jit.rows(x), *pointers, jit.rows(out), *numbers, *more)

    case = count, weights.shape, chunk_bytes, card, weights.invariant, out.itemsize == 4
    tiles = FP8_TILING if in_fp8 else choose_tiles(*case)
    if isinstance(tiles, Strips):
        kernel = jit.Kernel(
            "products/grouped_few.cu", f"grouped_few<{matrices}, {', '.join(map(str, tiles[1:]))}>"
        )
        grid = (-(-rows // 16), -(-count // tiles.tokens) if offsets is None else count)
        shared = tiles.tokens * (-(-columns // 64) * 128 + 16)
        jit.launch(kernel, x.device, grid, 32 * tiles.warps, arguments, tiles.tokens, shared=shared)
    else:
        tiling = f"Tiling<{', '.join(map(str, tiles))}>"
        kernel = jit.Kernel("products/grouped.cu", f"grouped_linear<{matrices}, {tiling}, {int(in_fp8)}>")
        most_items = min(count, groups + count // tiles.tokens) * -(-rows // (64 * tiles.bands))
        blocks = min(most_items, card.sms * tiles.blocks)
        shared = tiles.stages * tiles.stage_bytes(chunk_bytes, in_fp8) + 1024
        jit.launch(kernel, x.device, blocks, tiles.threads, arguments, shared=shared)
    return out


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as FP8 codes, two to an element, and its scale."""
    codes, scales = x.new_empty(len(x), x.shape[1] // 2), x.new_empty(len(x), dtype=torch.float32)
    kernel = jit.Kernel("products/quantize.cu", f"quantize_tokens<{x.shape[1]}, 8>")
    jit.launch(kernel, x.device, -(-len(x) // 8), 256, jit.rows(x), len(x), codes, scales)
    return codes, scales
