"""RMSNorm, unpermute, and their fusions with the residual sum."""

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import FLOATS, check, require, vector_bytes
from minimoe.kernels.runtime.dispatch import divert_cpu, operator

_MAX_WIDTH = 16384


@operator
def rms_norm(x: Tensor, weight: Tensor, eps: float, *, prefetch: bool = False) -> Tensor:
    """`x * weight / sqrt(mean(x**2) + eps)` for each row, in float32.

    `x` is `[tokens, width]` in bf16, fp16 or float32, with a width up to 16,384; `weight` is
    `[width]`, in the same type or float32. `prefetch` covers the weight.
    """
    check_norm(x, "x", None, weight)
    divert_cpu(x)
    return launch_norm(x, None, weight, None, 1.0, eps, None, prefetch)


@operator
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
    pre_norm: Tensor | None = None,
    prefetch: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(total)` and `total = residual + scale * x`. A residual of None is zero.

    With `pre_norm`, of `weight`'s type, `x` is first normed by that. `prefetch` covers those two.
    """
    check_norm(x, "x", residual, weight)
    check_gain("pre_norm", pre_norm, weight)
    divert_cpu(x)
    total = x.new_empty(x.shape)
    return launch_norm(x, residual, weight, total, scale, eps, pre_norm, prefetch), total


@operator
def unpermute(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """`out[t] = sum over k of weights[t, k] * rows[index[t, k]]`, in float32 and in that order.

    `index` is int32 and `weights` float32, both `[tokens, k]`. A negative index adds nothing.
    """
    _check_rows(rows, "rows")
    _check_choices(rows, index, weights)
    divert_cpu(rows)
    out = rows.new_empty(len(index), rows.shape[1])
    shape, threads = _row_shape(rows, parts=1)
    kernel = jit.Kernel("norms/norm.cu", f"unpermute<{jit.ctype(rows.dtype)}, {shape}, {index.shape[1]}>")
    jit.launch(kernel, rows.device, len(out), threads, *map(jit.rows, (rows, index, weights, out)))
    return out


@operator
def unpermute_add_rms_norm(
    rows: Tensor,
    index: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
    prefetch: bool = False,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` of `unpermute`'s sum, in one pass and with no rounding in between.

    `prefetch` covers every input but `rows`.
    """
    check_norm(rows, "rows", residual, weight, index)
    _check_choices(rows, index, weights)
    divert_cpu(rows)
    y, total = (rows.new_empty(len(index), rows.shape[1]) for _ in range(2))
    shape, threads = _row_shape(rows, residual, weight, parts=1)
    name = f"unpermute_norm<{jit.ctype(rows.dtype)}, {jit.ctype(weight.dtype)}, {shape}, {index.shape[1]}>"
    inputs = map(jit.rows, (rows, index, weights, residual))
    arguments = (weight, jit.rows(y), jit.rows(total), float(scale), float(eps), prefetch)
    jit.launch(jit.Kernel("norms/norm.cu", name), rows.device, len(y), threads, *inputs, *arguments)
    return y, total


@operator
def join_branches(
    rows: Tensor,
    index: Tensor | None,
    weights: Tensor | None,
    dense: Tensor,
    residual: Tensor,
    norms: Tensor,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
    prefetch: bool = False,
) -> tuple[Tensor, Tensor]:
    """The end of a layer that has a dense branch beside its experts. Returns `rms_norm(total)` and `total`.

    `total = scale * (residual + norm(norm(unpermute(rows)) + norm(dense)))`, where `norms`, `[3, width]`,
    holds the weights of the experts' norm, the dense branch's and their sum's. Without `index` and `weights`,
    `rows` is the experts' sum. `prefetch` covers every input but `rows`.
    """
    check_norm(rows, "rows", residual, weight, index)
    require((index is None) == (weights is None), "index and weights must be given together")
    if index is not None and weights is not None:
        _check_choices(rows, index, weights)
    check("dense", dense, rows.dtype, residual.shape, rows.device, strided=True)
    check("norms", norms, weight.dtype, (3, len(weight)), rows.device)
    divert_cpu(rows)
    y, total = (rows.new_empty(residual.shape) for _ in range(2))
    shape, threads = _row_shape(rows, dense, residual, norms, weight, parts=1)
    types = f"{jit.ctype(rows.dtype)}, {jit.ctype(weight.dtype)}"
    kernel = jit.Kernel(
        "norms/norm.cu", f"join_branches<{types}, {shape}, {0 if index is None else index.shape[1]}>"
    )
    inputs = map(jit.rows, (rows, index, weights, dense, residual))
    arguments = (norms, weight, jit.rows(y), jit.rows(total), float(scale), float(eps), prefetch)
    jit.launch(kernel, rows.device, len(y), threads, *inputs, *arguments)
    return y, total


def check_gain(name: str, gain: Tensor | None, weight: Tensor) -> None:
    """A further norm's weight, which one kernel reads beside `weight`."""
    check(name, gain, FLOATS if weight.is_cpu else weight.dtype, weight.shape, weight.device)


def check_norm(
    x: Tensor, name: str, residual: Tensor | None, weight: Tensor, index: Tensor | None = None
) -> None:
    _check_rows(x, name)
    check("index", index, torch.int32, (None, None), x.device, strided=True)
    tokens = len(x if index is None else index)
    check("residual", residual, x.dtype, (tokens, x.shape[1]), x.device, strided=True)
    check("weight", weight, FLOATS if x.is_cpu else (x.dtype, torch.float32), (x.shape[1],), x.device)


def _check_rows(x: Tensor, name: str) -> None:
    check(name, x, FLOATS, (None, None), x.device, strided=True)
    require(0 < x.shape[1] <= _MAX_WIDTH, f"{name} must be 1 to {_MAX_WIDTH} wide, not {x.shape[1]}")


def _check_choices(rows: Tensor, index: Tensor, weights: Tensor) -> None:
    check("index", index, torch.int32, (None, None), rows.device, strided=True)
    require(index.shape[1] > 0, "index must hold at least one choice for each token")
    check("weights", weights, torch.float32, index.shape, rows.device, strided=True)


def _row_shape(x: Tensor, *others: Tensor | None, parts: int, threads: int | None = None) -> tuple[str, int]:
    """`BlockRow`'s template arguments, for about `parts` vectors a thread, and the block's size."""
    width = x.shape[1]
    lanes = 16 // x.element_size() if vector_bytes(x, *others) == 16 else 1
    threads = threads or min(1024, -(-width // (lanes * parts * 32)) * 32)
    return f"{width}, {lanes}, {threads}", threads


def launch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    total: Tensor | None,
    scale: float,
    eps: float,
    pre_norm: Tensor | None = None,
    prefetch: bool = False,
    threads: int | None = None,
) -> Tensor:
    y = x.new_empty(x.shape)
    shape, threads = _row_shape(x, residual, weight, pre_norm, parts=2, threads=threads)
    types = f"{jit.ctype(x.dtype)}, {jit.ctype(weight.dtype)}"
    name = f"rms_norm<{types}, {shape}, {int(total is not None)}, {int(pre_norm is not None)}>"
    tensors = (jit.rows(x), jit.rows(residual), weight, jit.rows(y), jit.rows(total))
    arguments = (*tensors, float(scale), float(eps), pre_norm, prefetch)
    jit.launch(jit.Kernel("norms/norm.cu", name), x.device, len(x), threads, *arguments)
    return y
