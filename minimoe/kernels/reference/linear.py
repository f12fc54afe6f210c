"""Dense and grouped matrix products, for each weight format."""

import itertools
import math

import torch
from torch import Tensor

from minimoe.kernels.types import Format, PackedWeights, SwiGLU

FIXED_BLOCKS: dict[Format, tuple[int, int]] = {"mxfp4": (1, 32), "nvfp4": (1, 16)}
_INT4_ZERO = 8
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
    zeros: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> PackedWeights:
    """Wrap a stack of matrices as they are."""
    kind = format_of(weight, scales, zeros)
    groups, rows, columns = weight.shape
    shape = (groups, rows, 2 * columns if weight.dtype == torch.uint8 else columns)
    block = FIXED_BLOCKS.get(kind, block)
    return PackedWeights(
        kind, shape, activation, weight, scales, bias, block, 1.0, fp8_activations, zeros, row_scales
    )


def format_of(weight: Tensor, scales: Tensor | None, zeros: Tensor | None) -> Format:
    """The types of the codes and of their scales tell the formats apart."""
    if weight.dtype == torch.float8_e4m3fn:
        return "fp8_rows" if scales is None else "fp8"
    if weight.dtype != torch.uint8:
        return "plain"
    if scales is not None and scales.dtype == torch.float32:
        return "int4" if zeros is None else "int4_zeros"
    return "nvfp4" if scales is not None and scales.dtype == torch.float8_e4m3fn else "mxfp4"


def dequantize(weights: PackedWeights, group: int) -> Tensor:
    """One group's matrix in float32: each code's value, times the scales of its block and of its row."""
    codes = weights.data[group]
    if weights.places is not None:
        copy = weights.memory[int(weights.places[group]) :][: codes.nbytes]
        codes = copy.view(codes.dtype).view(codes.shape)
    _, rows, columns = weights.shape

    def spread(by_block: Tensor) -> Tensor:
        height, width = weights.block
        return by_block.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]

    if weights.format in ("mxfp4", "nvfp4"):
        values = torch.embedding(_BYTE_VALUES.to(codes.device), codes.int()).flatten(1)
    elif weights.format in ("int4", "int4_zeros"):
        values = torch.stack([codes & 15, codes >> 4], 2).flatten(1).float()
        values -= _INT4_ZERO if weights.zeros is None else spread(weights.zeros[group])
    else:
        values = codes.float()
    if weights.scales is not None:
        scales = weights.scales[group].float()
        values *= spread(torch.exp2(scales - 127) if weights.format == "mxfp4" else scales)
    if weights.row_scales is not None:
        values *= weights.row_scales[group, :, None]
    return values


def activate(y: Tensor, swiglu: SwiGLU | None) -> Tensor:
    if swiglu is None:
        return y
    gate, up = y.float().chunk(2, -1)
    if swiglu.limit < math.inf:
        gate = gate.clamp(max=swiglu.limit)
        up = up.clamp(-swiglu.limit, swiglu.limit)
    return gate * torch.sigmoid(gate * (swiglu.alpha + swiglu.cubic * gate * gate)) * (up + swiglu.shift)


def round_to_fp8(x: Tensor) -> Tensor:
    """What FP8 keeps of each row, when it is scaled so that its largest value is the largest code."""
    top = torch.finfo(torch.float8_e4m3fn).max
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * top)
    return (x * (largest.new_tensor(top) / largest)).to(torch.float8_e4m3fn).float() * (largest / top)


def grouped_linear(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None = None,
    source: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Row r of group g is `activation(x[source[r]] @ W[g].T + bias[g])`. Rows of no group are undefined."""
    count = len(x if source is None else source)
    out = x.new_empty(count, weights.outputs) if out is None else out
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


def grouped_mlp(
    x: Tensor,
    gate_up: PackedWeights,
    down: PackedWeights,
    offsets: Tensor,
    source: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    return grouped_linear(grouped_linear(x, gate_up, offsets, source), down, offsets, out=out)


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


def head_linear(x: Tensor, weight: Tensor, *, out: Tensor | None = None, invariant: bool = False) -> Tensor:
    y = torch.einsum("thk,hnk->thn", x.float(), weight.float()).to(x.dtype)
    return y.contiguous() if out is None else out.copy_(y)
