"""Products of plain weights on the CPU. Quantised ones gain nothing over the oracle: decoding bounds them."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from minimoe.kernels import reference
from minimoe.kernels.cpu.product import product, run_products, to_blocked
from minimoe.kernels.reference.linear import activate
from minimoe.kernels.types import PackedWeights, SwiGLU

_ACTIVATED = 256  # rows gathered for one pass of the activation: few calls, and still in the CPU's cache
_SILU = SwiGLU()


@dataclasses.dataclass(frozen=True)
class _Plain(PackedWeights):
    """Plain matrices one by one, in the layout that suits the CPU. `data` is empty."""

    matrices: tuple[Tensor, ...] = ()

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(matrix.nbytes for matrix in self.matrices)


def pack_weights(weight: Tensor, *args: Any, **options: Any) -> PackedWeights:
    """Only a CPU with bf16 instructions copies any matrix."""
    packed = reference.pack_weights(weight, *args, **options)
    if packed.format != "plain":
        return packed
    fields: dict[str, Any] = vars(packed) | {"data": weight.new_empty(0)}
    return _Plain(**fields, matrices=to_blocked(weight) or weight.unbind())


def _activate(y: Tensor, swiglu: SwiGLU | None) -> Tensor:
    """Plain SiLU, which most models have, is one call."""
    if swiglu != _SILU:
        return activate(y, swiglu)
    gate, up = y.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def grouped_linear(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None = None,
    source: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if not isinstance(weights, _Plain):
        return reference.grouped_linear(x, weights, offsets, source, out=out)
    count = len(x if source is None else source)
    bounds = [0, count] if offsets is None else offsets.tolist()
    out = x.new_empty(count, weights.outputs) if out is None else out
    done = bounds[0]
    runs: dict[int, int] = {}  # the groups since row `done`, each with its count of rows
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start == end:
            continue
        runs[group] = end - start
        if end - done >= _ACTIVATED or end == bounds[-1]:
            rows = x[done:end] if source is None else x.index_select(0, source[done:end])
            y = run_products(rows, list(runs.values()), [weights.matrices[group] for group in runs])
            if weights.bias is not None:
                y = y.float() + weights.bias[[group for group, size in runs.items() for _ in range(size)]]
            out[done:end] = _activate(y, weights.activation)
            done = end
            runs = {}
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
    if isinstance(weight, PackedWeights):
        return grouped_linear(x.to(out_dtype or x.dtype), weight)
    y = product(x, weight)
    return (y if bias is None else y.float() + bias).to(out_dtype or x.dtype).contiguous()
