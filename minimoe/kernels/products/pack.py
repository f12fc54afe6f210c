"""Packing weights for the grouped product."""

import math
import struct

import torch
from torch import Tensor

from minimoe.kernels.reference.linear import FIXED_BLOCKS, format_of
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PackedWeights, SwiGLU

# For each format: its C++ name, and the bytes of a chunk of 64 x 64 weights with their scales.
FORMATS = {
    "plain": ("Plain", 8192),
    "mxfp4": ("Mxfp4", 2176),
    "nvfp4": ("Nvfp4", 2304),
    "int4": ("Int4<false>", 2304),
    "int4_zeros": ("Int4<true>", 2432),
    "fp8": ("Fp8", 4160),
    "fp8_rows": ("Fp8Rows", 4096),
}
_FP8 = torch.float8_e4m3fn
_NVFP4_SHIFT = 7  # the power of two by which `Nvfp4` decodes too small


@operator
def pack_weights(
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: SwiGLU | None = None,
    block: tuple[int, int] = (128, 128),
    fp8_activations: bool = False,
    zeros: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> PackedWeights:
    """Lay a stack of `[rows, columns]` matrices out for `grouped_linear`. No weight is requantised.

    | Format | `weight` | `scales`, one for each `block` of rows and columns | Besides |
    |---|---|---|---|
    | Plain | bf16 | None | |
    | MXFP4 | uint8 | uint8, for blocks of (1, 32) | |
    | NVFP4 | uint8 | float8_e4m3fn, for blocks of (1, 16) | `row_scales` |
    | INT4 | uint8 | float32, for blocks of (1, a multiple of 32) | uint8 `zeros` of that shape, or else 8 |
    | FP8 | float8_e4m3fn | float32 | |
    | FP8 by row | float8_e4m3fn | None | `row_scales` |

    `weight` is `[groups, rows, columns]`, or in uint8 half as wide, low nibble first. `bias` and the float32
    `row_scales` are `[groups, rows]`. With an activation, all the gate rows come first and then all the up
    rows. On the GPU, the columns and the outputs are multiples of 8, FP8's `block` is a multiple of (8, 64),
    and INT4's scales are rounded to bf16.

    With `fp8_activations`, products of at least 1,024 rows, and 128 a group, round each token to FP8 as well.
    That needs FP8 weights whose columns and blocks are multiples of 128 wide, and a Hopper GPU.
    """
    device, plain = weight.device, activation_types(weight)
    check("weight", weight, (*plain, torch.uint8, torch.float8_e4m3fn), (None, None, None), device)
    groups, rows, columns = weight.shape
    require(weight.numel() > 0, "weight must not be empty")
    kind = format_of(weight, scales, zeros)
    columns *= 2 if weight.dtype == torch.uint8 else 1
    block = FIXED_BLOCKS.get(kind, block)
    _check_scales(kind, (groups, rows, columns), block, scales, zeros, row_scales, device)
    check("bias", bias, plain, (groups, rows), device)
    require(
        activation is None or rows % 2 == 0,
        f"weight must have as many gate rows as up rows, not {rows} in all",
    )
    if fp8_activations:
        require(
            kind == "fp8" and columns % 128 == block[1] % 128 == 0,
            "fp8_activations needs FP8 weights whose columns and blocks are multiples of 128 wide",
        )
    divert_cpu(weight)

    require(not fp8_activations or jit.target(device).hopper, "fp8_activations needs a Hopper GPU (sm_90a)")
    outputs = rows // 2 if activation else rows
    require(
        outputs % 8 == columns % 8 == 0,
        f"weight must have outputs and columns in multiples of 8, not {outputs} and {columns}",
    )
    require(groups <= 1024, f"weight must hold at most 1,024 matrices, not {groups}")
    if kind == "fp8":
        require(block[0] % 8 == block[1] % 64 == 0, f"block must be a multiple of (8, 64), not {block}")
    name, chunk_bytes = FORMATS[kind]
    grid = (-(-columns // 64), -(-rows // 64), groups)
    data = torch.empty(groups, grid[1], grid[0], chunk_bytes, dtype=torch.uint8, device=device)
    shift = 0 if scales is None or scales.is_meta else _overflow(kind, scales)
    shape = struct.pack("6i", rows, columns, -(-rows // block[0]), -(-columns // block[1]), *block)
    kernel = jit.Kernel("products/pack.cu", f"pack_weights<{name}, {int(activation is not None)}>")
    jit.launch(kernel, device, grid, 128, weight, scales, data, shape, shift, zeros)
    stack = (groups, rows, columns)
    return PackedWeights(
        kind, stack, activation, data, None, bias, block, 2.0**shift, fp8_activations, None, row_scales
    )


def _check_scales(
    kind: str,
    shape: tuple[int, int, int],
    block: tuple[int, int],
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    device: torch.device,
) -> None:
    groups, rows, columns = shape
    unscaled = kind == "plain" or (kind == "fp8_rows" and row_scales is not None)
    require((scales is None) == unscaled, "scales must come with 4-bit and FP8 weights, and no others")
    require(min(block) > 0, f"block must be positive, not {block}")
    blocks = (groups, -(-rows // block[0]), -(-columns // block[1]))
    check("scales", scales, {"mxfp4": torch.uint8, "nvfp4": _FP8}.get(kind, torch.float32), blocks, device)
    check("zeros", zeros, torch.uint8, blocks, device)
    check("row_scales", row_scales, torch.float32, (groups, rows), device)
    require(zeros is None or kind == "int4_zeros", "zeros must come with INT4 weights alone")
    by_row = kind in ("nvfp4", "fp8_rows")
    require(
        (row_scales is not None) == by_row, "row_scales must come with NVFP4, or with FP8 in place of scales"
    )
    if kind in ("int4", "int4_zeros"):
        require(block[0] == 1 and block[1] % 32 == 0, f"block must be (1, a multiple of 32), not {block}")
    elif kind in FIXED_BLOCKS:
        require(
            columns % block[1] == 0,
            f"weight must have a multiple of {block[1]} {kind.upper()} columns, not {columns}",
        )


def _overflow(kind: str, scales: Tensor) -> int:
    """By how many powers of two the largest scale passes bf16's range, once the codes' offset is in it."""
    least, most = (
        float(bound) for bound in (scales.view(torch.uint8) if kind == "nvfp4" else scales).aminmax()
    )
    if kind == "nvfp4":
        require(most < 0x7F, "scales must be neither negative nor NaN")
        return _NVFP4_SHIFT
    if kind == "mxfp4":
        require(most < 255, "scales must not hold 255, which is NaN")
        return max(0, int(most) - 128)
    require(math.isfinite(least + most), "scales must be finite")
    return max(0, math.frexp(max(-least, most))[1] - 7) if kind == "fp8" else 0
