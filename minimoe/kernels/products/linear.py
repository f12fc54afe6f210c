"""The dense product: our kernel for few tokens, and cuBLAS for more."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from minimoe.kernels.products.grouped import check_product, launch_product
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import PackedWeights

_FEW_TOKENS = 16
_FEW_HEAD_TOKENS = 32  # for head_linear.cu, which takes 8 at a time
_HEAD_BLOCKS = 32  # that share the tokens; each reads the weights
_WIDEST_HEAD = 512  # whose rows fit its registers
_RING_BYTES = 120 * 1024  # too much for two blocks on an SM, yet leaves room for another kernel


@operator
def linear(
    x: Tensor,
    weight: Tensor | PackedWeights,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    prefetch: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` on bf16, with float32 sums. `out_dtype` may ask for those unrounded.

    `weight` is `[outputs, columns]`, or one packed matrix with its bias inside. `prefetch` covers
    the weight and the bias.
    """
    require(
        out_dtype in (None, x.dtype, torch.float32),
        f"out_dtype must be {x.dtype} or float32, not {out_dtype}",
    )
    dtype = out_dtype or x.dtype
    if isinstance(weight, PackedWeights):
        require(weight.shape[0] == 1, f"weight must hold one matrix, not {weight.shape[0]}")
        require(bias is None, "bias must be packed with a packed weight")
        require(dtype == x.dtype or not weight.activation, f"out_dtype must be {x.dtype} with an activation")
        check_product(x, weight, None, None)
        divert_cpu(x)
        return launch_product(
            x, weight, None, None, x.new_empty(len(x), weight.outputs, dtype=dtype), prefetch
        )
    types = activation_types(x)
    check("x", x, types, (None, None), x.device, strided=True, aligned=True)
    check("weight", weight, types, (None, x.shape[1]), x.device, strided=True, aligned=True)
    check("bias", bias, types, (len(weight),), x.device)
    divert_cpu(x)

    tokens, columns = x.shape
    outputs = len(weight)
    if x.is_meta and tokens > _FEW_TOKENS:
        return x.new_empty(tokens, outputs, dtype=dtype)
    if tokens > _FEW_TOKENS or columns == 0:
        if dtype == x.dtype:
            with _float32_sums():
                return torch.nn.functional.linear(x, weight, bias)
        product = torch.mm(x, weight.T, out_dtype=dtype)
        return product if bias is None else product.add_(bias)

    y = x.new_empty(tokens, outputs, dtype=dtype)
    launch_few(x, weight, bias, y, prefetch)
    return y


def launch_few(
    x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, prefetch: bool, unless: Tensor | None = None
) -> None:
    tokens, columns = x.shape
    outputs = len(weight)
    card = jit.target(x.device)
    pieces = -(-columns // (16 * 32))  # of a row, for each thread, if there are 16 warps
    warps = max(4, -(-columns // (pieces * 32)))
    depth = min(_RING_BYTES, card.shared_bytes - 17 * 1024) // (warps * 512)
    name = f"linear<{jit.ctype(y.dtype)}, {columns}, {1 if tokens <= 8 else 2}, {warps}, {depth}>"
    grid = min(card.sms, -(-outputs // 8)) if tokens else 0
    arguments = (jit.rows(x), jit.rows(weight), bias, jit.rows(y), tokens, outputs, prefetch, unless)
    kernel = jit.Kernel("products/linear.cu", name)
    jit.launch(kernel, x.device, grid, warps * 32, *arguments, shared=depth * warps * 512)


@operator
def head_linear(
    x: Tensor, weight: Tensor, *, out: Tensor | None = None, invariant: bool = False, prefetch: bool = False
) -> Tensor:
    """Each head of `x`, `[tokens, heads, columns]`, times its own matrix of `[heads, outputs, columns]`.

    The result goes into `out` if that is given. With `invariant`, a token's has the same bits among any
    others. `prefetch` covers the weight.
    """
    types = activation_types(x)
    check("x", x, types, (None, None, None), x.device, strided=True, aligned=True)
    tokens, heads, columns = x.shape
    check("weight", weight, types, (heads, None, columns), x.device, aligned=True)
    outputs = weight.shape[1]
    check("out", out, x.dtype, (tokens, heads, outputs), x.device, strided=True, aligned=True)
    divert_cpu(x)

    y = x.new_empty(tokens, heads, outputs) if out is None else out
    fits = 0 < columns <= _WIDEST_HEAD and columns % 32 == outputs % 32 == 0
    require(
        fits or not invariant,
        f"weight must have multiples of 32, and up to {_WIDEST_HEAD} columns, if invariant",
    )
    if fits and (invariant or tokens <= _FEW_HEAD_TOKENS):
        kernel = jit.Kernel("products/head_linear.cu", f"head_linear<{outputs}, {columns}>")
        jit.launch(
            kernel,
            x.device,
            (outputs // 32, heads, min(-(-tokens // 8), _HEAD_BLOCKS)),
            128,
            jit.heads(x),
            weight,
            jit.heads(y),
            tokens,
            prefetch,
        )
    elif not x.is_meta:
        with _float32_sums():
            torch.bmm(x.transpose(0, 1), weight.mT, out=y.transpose(0, 1))
    return y


@contextlib.contextmanager
def _float32_sums() -> Iterator[None]:
    """By default cuBLAS may add the parts of a split sum in bf16, and only a global switch forbids it."""
    matmul = torch.backends.cuda.matmul
    if not matmul.allow_bf16_reduced_precision_reduction:
        yield
        return
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True
