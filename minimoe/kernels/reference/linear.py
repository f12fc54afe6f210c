"""Dense and grouped matrix products, for plain, MXFP4 and FP8 weights."""

import functools
import itertools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from minimoe.kernels.reference.product import product, run_products, to_blocked
from minimoe.kernels.types import PackedWeights, SwiGLU

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # an MXFP4 code's magnitude; bit 3 is its sign
_SILU = SwiGLU()
_ACTIVATED = 256  # rows gathered for one pass of the activation: few calls, and still in the CPU's cache


@dataclass(frozen=True)
class _Plain(PackedWeights):
    """Plain matrices one by one, in the layout that suits the CPU. `data` is empty."""

    matrices: tuple[Tensor, ...] = ()

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(matrix.nbytes for matrix in self.matrices)


def pack_weights(
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: SwiGLU | None = None,
    block: tuple[int, int] = (128, 128),
    fp8_activations: bool = False,
) -> PackedWeights:
    """Wrap a stack of matrices, whose type gives the format. Only a CPU with bf16 instructions copies any."""
    groups, rows, columns = weight.shape
    if scales is None:
        empty, matrices = weight.new_empty(0), to_blocked(weight) or weight.unbind()
        return _Plain("plain", (groups, rows, columns), activation, empty, bias=bias, matrices=matrices)
    kind: Literal["mxfp4", "fp8"] = "fp8"
    if weight.dtype == torch.uint8:
        kind, columns = "mxfp4", 2 * columns
    shape = (groups, rows, columns)
    return PackedWeights(kind, shape, activation, weight, scales, bias, block, 1.0, fp8_activations)


@functools.cache
def _code_pairs(device: torch.device) -> Tensor:
    """The two float32 values of each MXFP4 byte, held as one int64 so that one look-up fetches both."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def _matrix(weights: PackedWeights, group: int) -> Tensor:
    """One group's matrix: as stored if it is plain, else decoded to float32."""
    if isinstance(weights, _Plain):
        return weights.matrices[group]
    data = weights.data[group]
    if weights.scales is None:
        return data
    scales = weights.scales[group]
    _, rows, columns = weights.shape
    if weights.format == "mxfp4":
        values = _code_pairs(data.device).index_select(0, data.flatten().int()).view(torch.float32)
        return values.view(rows, -1, 32).mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(1)
    scales = scales.repeat_interleave(weights.block[0], 0).repeat_interleave(weights.block[1], 1)
    return data.float().mul_(scales[:rows, :columns])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x, weight) if bias is None else product(x, weight).float() + bias


def _activate(y: Tensor, activation: SwiGLU | None) -> Tensor:
    if activation is None:
        return y
    gate, up = y.float().chunk(2, -1)
    if activation == _SILU:
        return torch.nn.functional.silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.shift)


def _rounded(x: Tensor) -> Tensor:
    """What FP8 keeps of each row, when it is scaled so that its largest value is the largest code."""
    top, x = torch.finfo(torch.float8_e4m3fn).max, x.float()
    largest = x.abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny * top)
    return (x * (largest.new_tensor(top) / largest)).to(torch.float8_e4m3fn).float() * (largest / top)


def _group_product(x: Tensor, weights: PackedWeights, group: int) -> Tensor:
    return _product(x, _matrix(weights, group), None if weights.bias is None else weights.bias[group])


def _group_products(x: Tensor, weights: PackedWeights, runs: dict[int, int]) -> Tensor:
    """`runs` gives groups in order, each with its count of rows."""
    counts = list(runs.values())
    if isinstance(weights, _Plain) and weights.bias is None:
        return run_products(x, counts, [weights.matrices[group] for group in runs])
    parts = zip(x.split_with_sizes(counts), runs, strict=True)
    return torch.cat([_group_product(rows, weights, group) for rows, group in parts])


def grouped_linear(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None = None,
    source: Tensor | None = None,
    *,
    prefetch: bool = False,
) -> Tensor:
    """Row r of group g is `activation(x[source[r]] @ W[g].T + bias[g])`. Rows of no group are undefined."""
    count = len(x if source is None else source)
    bounds = [0, count] if offsets is None else offsets.tolist()
    out = x.new_empty(count, weights.shape[1] // (2 if weights.activation else 1))
    x = _rounded(x) if weights.rounds_tokens(count) else x
    done, runs = bounds[0], {}
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end:
            runs[group] = end - start
            if end - done >= _ACTIVATED or end == bounds[-1]:
                rows = x[done:end] if source is None else x.index_select(0, source[done:end])
                out[done:end] = _activate(_group_products(rows, weights, runs), weights.activation)
                done, runs = end, {}
    return out


def linear(
    x: Tensor,
    weight: Tensor | PackedWeights,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    prefetch: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`. Packed weights hold one group, and bring their own bias."""
    if isinstance(weight, PackedWeights):
        rows = _rounded(x) if weight.rounds_tokens(len(x)) else x
        y = _activate(_group_product(rows, weight, 0), weight.activation)
    else:
        y = _product(x, weight, bias)
    return y.to(out_dtype or x.dtype).contiguous()
