"""Dense and grouped matrix products, for each weight format."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor

from minimoe.kernels.types import PackedWeights, SwiGLU

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a 4-bit float's magnitude; bit 3 is its sign
_BYTE_VALUES = torch.tensor(
    [[_E2M1[code & 7] * (-1) ** (code >> 3) for code in (byte & 15, byte >> 4)] for byte in range(256)],
    dtype=torch.float32,
    device="cpu",
)


def pack_weights(
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: SwiGLU | None = None,
    block: tuple[int, int] = (128, 128),
    fp8_activations: bool = False,
) -> PackedWeights:
    """Wrap a stack of matrices as they are. Their type gives the format."""
    groups, rows, columns = weight.shape
    kind: Literal["plain", "mxfp4", "fp8"] = "plain" if scales is None else "fp8"
    if weight.dtype == torch.uint8:
        kind, columns, block = "mxfp4", 2 * columns, (1, 32)
    shape = (groups, rows, columns)
    return PackedWeights(kind, shape, activation, weight, scales, bias, block, 1.0, fp8_activations)


def dequantize(weights: PackedWeights, group: int) -> Tensor:
    """One group's matrix in float32: each code's value, times the scale of its block."""
    codes = weights.data[group]
    if weights.scales is None:
        return codes.float()
    scales = weights.scales[group].float()
    if weights.format == "mxfp4":
        values = torch.embedding(_BYTE_VALUES.to(codes.device), codes.int()).flatten(1)
        scales = torch.exp2(scales - 127)
    else:
        values = codes.float()
    scales = scales.repeat_interleave(weights.block[0], 0).repeat_interleave(weights.block[1], 1)
    return values.mul_(scales[: values.shape[0], : values.shape[1]])


def activate(y: Tensor, swiglu: SwiGLU | None) -> Tensor:
    if swiglu is None:
        return y
    gate, up = y.float().chunk(2, -1)
    if swiglu.limit < math.inf:
        gate = gate.clamp(max=swiglu.limit)
        up = up.clamp(-swiglu.limit, swiglu.limit)
    return gate * torch.sigmoid(swiglu.alpha * gate) * (up + swiglu.shift)


def round_to_fp8(x: Tensor) -> Tensor:
    """What FP8 keeps of each row, when it is scaled so that its largest value is the largest code."""
    top = torch.finfo(torch.float8_e4m3fn).max
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * top)
    return (x * (largest.new_tensor(top) / largest)).to(torch.float8_e4m3fn).float() * (largest / top)


def grouped_linear(
    x: Tensor, weights: PackedWeights, offsets: Tensor | None = None, source: Tensor | None = None
) -> Tensor:
    """Row r of group g is `activation(x[source[r]] @ W[g].T + bias[g])`. Rows of no group are undefined."""
    count = len(x if source is None else source)
    out = x.new_empty(count, weights.outputs)
    x = round_to_fp8(x) if weights.rounds_tokens(count) else x
    bounds = [0, count] if offsets is None else offsets.tolist()
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end:
            rows = x[start:end] if source is None else x[source[start:end]]
            y = rows.float() @ dequantize(weights, group).T
            out[start:end] = activate(
                y if weights.bias is None else y + weights.bias[group], weights.activation
            )
    return out


def linear(
    x: Tensor,
    weight: Tensor | PackedWeights,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`. Packed weights hold one group, and bring their own bias."""
    if isinstance(weight, PackedWeights):
        return grouped_linear(x.to(out_dtype or x.dtype), weight)
    y = x.float() @ weight.float().T
    return (y if bias is None else y + bias).to(out_dtype or x.dtype)
