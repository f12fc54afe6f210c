"""One matrix product, by whichever of torch's routes suits the CPU, the types and the row count."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_WIDENED = 1 << 18  # weights that each thread widens to float32 at a time, so that they stay in its cache
_FEW = 2  # rows up to which even emulated bf16 beats widening the weights
_BLOCKED = 1 << 18  # smaller matrices gain too little from oneDNN to pay for its padding and its code
_onednn_switch = threading.Lock()
_scratch = threading.local()


@functools.cache
def _has_bf16_instructions() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def to_blocked(stack: Tensor) -> tuple[Tensor, ...]:
    """Each matrix in oneDNN's own layout, where that is faster; else nothing.

    oneDNN reorders a plain matrix in every call, which for up to 16 rows takes as long as the product.
    """
    if stack.dtype == torch.bfloat16 and stack[0].numel() >= _BLOCKED and _has_bf16_instructions():
        return tuple(torch.ops.mkldnn._reorder_linear_weight(matrix, 16) for matrix in stack)
    return ()


def _without_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """For one row, torch's own loop is twice as fast as oneDNN. Only a global switch selects it."""
    with _onednn_switch:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return functional.linear(x, weight)
        finally:
            torch._C._set_mkldnn_enabled(enabled)


def _with_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN keeps half a MiB of code for every shape, so round the rows up to one of a few sizes."""
    rows = len(x)
    if rows > 16 and (padding := -rows % (1 << max(2, rows.bit_length() - 4))):
        x = functional.pad(x, (0, 0, 0, padding))
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")[:rows]
    return functional.linear(x, weight)[:rows]


def _widening(x: Tensor, counts: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
    """`run_products` in float32, on a few rows of a weight at a time. A fresh buffer costs page faults."""
    height, width = weights[0].shape
    step = min(height, max(1, _WIDENED * max(2, torch.get_num_threads()) // width))
    if len(getattr(_scratch, "buffer", ())) < step * width:
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(step * width, dtype=torch.float32, device="cpu")
    heights = [min(step, height - first) for first in range(0, height, step)]
    buffers = {rows: _scratch.buffer[: rows * width].view(rows, width) for rows in set(heights)}
    columns = functional.pad(x.float(), (0, 0, 0, 2)).T
    out = columns.new_empty(height, columns.shape[1])
    outs, first = out.split_with_sizes(heights), 0
    for count, weight in zip(counts, weights, strict=True):
        if count <= _FEW and x.dtype == weight.dtype:
            out[:, first : first + count] = functional.linear(x[first : first + count], weight).T
        else:
            padded = count + (-count % 4 if count % 4 > 1 else 0)  # BLAS is slow on a ragged edge
            own = columns.narrow(1, first, padded)  # what spills over, the next run overwrites
            for part, rows, to in zip(weight.split_with_sizes(heights), heights, outs, strict=True):
                torch.mm(buffers[rows].copy_(part), own, out=to.narrow(1, first, padded))
        first += count
    return out.T[:first]


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, summed in float32.

    A CPU multiplies bf16 operands as they are where that is faster, and then the sums come rounded to bf16.
    """
    if x.dtype == weight.dtype == torch.bfloat16:
        rows = x.shape[0]
        if _has_bf16_instructions() and rows and (rows == 1 or weight.numel() >= _BLOCKED):
            return _with_onednn(x, weight) if rows > 1 or weight.is_mkldnn else _without_onednn(x, weight)
        if 0 < rows <= _FEW:
            return functional.linear(x, weight)
    x, weight = x.float(), weight.to_dense()
    if weight.dtype == torch.float32 or weight.numel() <= _WIDENED:
        return x @ weight.float().T
    return _widening(x.detach(), [len(x)], [weight.detach()])


def run_products(x: Tensor, counts: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
    """The `product` of each run of `counts` rows and a matrix of its own, in few calls where those count."""
    if not x.dtype == weights[0].dtype == torch.bfloat16 or _has_bf16_instructions():
        return torch.cat(list(map(product, x.split_with_sizes(counts), weights)))
    if max(counts) == 1:
        return torch.stack(list(map(torch.mv, weights, x.unbind())))
    with torch.no_grad():
        return _widening(x, counts, weights)
