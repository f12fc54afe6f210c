"""Packing weights for the grouped product."""

import math
import struct
from typing import Literal

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PackedWeights, SwiGLU

# For each format: its C++ name, and the bytes of a chunk of 64 x 64 weights with their scales.
FORMATS = {"plain": ("Plain", 8192), "mxfp4": ("Mxfp4", 2176), "fp8": ("Fp8", 4160)}


@operator
def pack_weights(
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: SwiGLU | None = None,
    block: tuple[int, int] = (128, 128),
    fp8_activations: bool = False,
) -> PackedWeights:
    """Lay a stack of `[rows, columns]` matrices out for `grouped_linear`. No weight is requantised.

    | `weight` | `scales` |
    |---|---|
    | bf16 `[groups, rows, columns]` | None |
    | MXFP4: uint8 `[groups, rows, columns / 2]`, low nibble first | uint8 `[groups, rows, columns / 32]` |
    | float8_e4m3fn `[groups, rows, columns]` | float32, one for each `block` of rows and columns |

    `bias` is `[groups, rows]`. With an activation, all the gate rows come first and then all the up rows.
    On the GPU, the columns and the outputs are multiples of 8, and `block` is a multiple of (8, 64).

    With `fp8_activations`, products of at least 1,024 rows, and 128 a group, round each token to FP8 as well.
    That needs FP8 weights whose columns and blocks are multiples of 128 wide, and a Hopper GPU.
    """
    device, plain = weight.device, activation_types(weight)
    check("weight", weight, (*plain, torch.uint8, torch.float8_e4m3fn), (None, None, None), device)
    groups, rows, columns = weight.shape
    require(weight.numel() > 0, "weight must not be empty")
    require(
        (scales is None) == (weight.dtype in plain),
        "scales must come with MXFP4 and FP8 weights, and no others",
    )
    if weight.dtype == torch.uint8:
        columns, block = 2 * columns, (1, 32)
        require(columns % 32 == 0, f"weight must have a multiple of 32 MXFP4 columns, not {columns}")
    require(min(block) > 0, f"block must be positive, not {block}")
    scale_shape = (groups, -(-rows // block[0]), -(-columns // block[1]))
    check(
        "scales", scales, torch.uint8 if weight.dtype == torch.uint8 else torch.float32, scale_shape, device
    )
    check("bias", bias, plain, (groups, rows), device)
    require(
        activation is None or rows % 2 == 0,
        f"weight must have as many gate rows as up rows, not {rows} in all",
    )
    if fp8_activations:
        require(
            weight.dtype == torch.float8_e4m3fn and columns % 128 == block[1] % 128 == 0,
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
    if weight.dtype == torch.float8_e4m3fn:
        require(block[0] % 8 == block[1] % 64 == 0, f"block must be a multiple of (8, 64), not {block}")
    kind: Literal["plain", "mxfp4", "fp8"]
    kind = "plain" if scales is None else "mxfp4" if weight.dtype == torch.uint8 else "fp8"
    name, chunk_bytes = FORMATS[kind]
    grid = (-(-columns // 64), -(-rows // 64), groups)
    data = torch.empty(groups, grid[1], grid[0], chunk_bytes, dtype=torch.uint8, device=device)
    shift = 0 if scales is None or scales.is_meta else _overflow(scales)
    shape = struct.pack("6i", rows, columns, *scale_shape[1:], *block)
    kernel = jit.Kernel("products/pack.cu", f"pack_weights<{name}, {int(activation is not None)}>")
    jit.launch(kernel, device, grid, 128, weight, scales, data, shape, shift)
    return PackedWeights(
        kind, (groups, rows, columns), activation, data, None, bias, block, 2.0**shift, fp8_activations
    )


def _overflow(scales: Tensor) -> int:
    """By how many powers of two the largest scale passes bf16's range, once the codes' offset is in it."""
    least, most = (float(bound) for bound in scales.aminmax())
    if scales.dtype == torch.uint8:
        require(most < 255, "scales must not hold 255, which is NaN")
        return max(0, int(most) - 128)
    require(math.isfinite(least + most), "scales must be finite")
    return max(0, math.frexp(max(-least, most))[1] - 7)
