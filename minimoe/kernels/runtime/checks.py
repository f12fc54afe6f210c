"""Argument checks that the operators share. Each error names the argument."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_trusted = ContextVar("trusted", default=False)


@contextmanager
def trusting() -> Iterator[None]:
    """Skip `check`, which is a fifth of a launch's time on the host. For calls that have passed it before."""
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def activation_types(x: Tensor) -> tuple[torch.dtype, ...]:
    """What the tensor-core operators take: their twins take float32 as well."""
    return (torch.bfloat16, torch.float32) if x.is_cpu else (torch.bfloat16,)


def cache_types(x: Tensor, *scales: float) -> tuple[torch.dtype, ...]:
    """What a KV cache for `x` may hold. Only FP8 takes scales."""
    if scales.count(1) == len(scales):
        return x.dtype, torch.float8_e4m3fn
    require(all(0 < scale < math.inf for scale in scales), f"cache_scales must be positive, not {scales}")
    return (torch.float8_e4m3fn,)


def check(
    name: str,
    tensor: Tensor | None,
    dtypes: torch.dtype | tuple[torch.dtype, ...],
    shape: Sequence[int | None],
    device: torch.device,
    *,
    strided: bool = False,
    aligned: bool = False,
) -> None:
    """Check an optional tensor. None in `shape` is any size.

    Kernels need it contiguous or, if `strided`, only its last dimension; and with `aligned`, each
    row on a 16-byte boundary. The CPU's twins take any layout.
    """
    if tensor is None or _trusted.get():
        return
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dict.fromkeys(dtypes)))}, not {tensor.dtype}")
    if tensor.shape != shape and not _fits(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    if tensor.is_cpu or not tensor.numel():
        return
    if not strided and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if strided and tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
        raise ValueError(f"{name} must be contiguous in its last dimension")
    if aligned and vector_bytes(tensor) < 16:
        raise ValueError(f"{name} must have rows that start and end on 16-byte boundaries")


def _fits(sizes: Sequence[int], shape: Sequence[int | None]) -> bool:
    for size, wanted in zip(sizes, shape, strict=False):
        if wanted is not None and size != wanted:
            return False
    return len(sizes) == len(shape)


def vector_bytes(*tensors: Tensor | None) -> int:
    """The widest access, up to 16 bytes, that divides every row of every tensor."""
    bits = 16
    for tensor in tensors:
        if tensor is not None:
            size = tensor.element_size()
            start = int(tensor.storage_offset()) * size if tensor.is_meta else tensor.data_ptr()
            bits |= start | tensor.shape[-1] * size
            for stride in tensor.stride()[:-1]:
                bits |= stride * size
    return bits & -bits
