"""The copy between any two strided views."""

import math
import struct
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator

WORDS = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint64_t", 16: "uint4"}  # C++ types by size
_THREADS = 256
_THREAD_BYTES = 32  # that each thread has in flight
_MOST_ELEMENTS = 1 << 30  # in one launch, so that places are counted in 32 bits
_TILE = 64  # the side of a transposed tile


class _Dimension(NamedTuple):
    size: int
    dst_stride: int
    src_stride: int


@operator
def copy(dst: Tensor, src: Tensor) -> None:
    """Copy `src` into `dst`: any two views of one shape that share no element.

    Elements have 1, 2, 4 or 8 bytes. The two types are the same, or are float32 and bf16.
    """
    check_movable("src", src)
    check_cast("dst", dst.dtype, src.dtype)
    require(dst.shape == src.shape, f"dst must have the shape {list(src.shape)}, not {list(dst.shape)}")
    require(dst.device == src.device, f"dst must be on {src.device}, not on {dst.device}")
    if dst.numel() == 0:
        return
    repeats = any(size > 1 and stride == 0 for size, stride in zip(dst.shape, dst.stride(), strict=True))
    require(not repeats, "dst must not repeat elements, as an expanded view does")
    divert_cpu(dst)
    _copy(dst, src)


def check_movable(name: str, x: Tensor) -> None:
    require(not x.is_complex(), f"{name} must have real elements of 1, 2, 4 or 8 bytes, not {x.dtype}")


def check_cast(name: str, to: torch.dtype, source: torch.dtype) -> None:
    allowed = to == source or {to, source} == {torch.float32, torch.bfloat16}
    require(allowed, f"{name} cannot be {to} for {source} data: the only cast is between float32 and bf16")


def _copy(dst: Tensor, src: Tensor) -> None:
    if dst.numel() > _MOST_ELEMENTS:
        outermost = max(range(dst.ndim), key=lambda d: (dst.shape[d] > 1, dst.stride(d)))
        return _copy_halves(dst, src, outermost)
    inner, *outer = _merge_dimensions(dst, src)
    across = next((d for d in outer if d.src_stride == 1), None)
    if inner.dst_stride == 1 and inner.src_stride > 1 and across and min(inner.size, across.size) >= 16:
        _transpose(dst, src, inner, across, [d for d in outer if d is not across])
    else:
        _copy_vectors(dst, src, inner, outer)


def _copy_halves(dst: Tensor, src: Tensor, dim: int) -> None:
    half = 1 << (dst.shape[dim] - 1).bit_length() - 1  # a power of two keeps the second half aligned
    for to, source in zip(dst.split(half, dim), src.split(half, dim), strict=True):
        _copy(to, source)


def _merge_dimensions(dst: Tensor, src: Tensor) -> list[_Dimension]:
    """The fewest dimensions that describe both views, in `dst`'s order from the innermost."""
    dimensions = [d for d in map(_Dimension, dst.shape, dst.stride(), src.stride()) if d.size > 1]
    merged: list[_Dimension] = []
    for dimension in sorted(dimensions, key=lambda d: d.dst_stride):
        last = merged[-1] if merged else None
        if last and dimension[1:] == (last.size * last.dst_stride, last.size * last.src_stride):
            merged[-1] = last._replace(size=last.size * dimension.size)
        else:
            merged.append(dimension)
    return merged or [_Dimension(1, 1, 1)]


def _lanes(dst: Tensor, src: Tensor, *multiples: int) -> int:
    """The most elements in an access of up to 16 bytes that divides both addresses and all `multiples`."""
    starts = (t.storage_offset() if t.is_meta else t.data_ptr() // t.element_size() for t in (dst, src))
    return math.gcd(16 // max(dst.element_size(), src.element_size()), *starts, *multiples)


def _layout(dimensions: list[_Dimension]) -> bytes:
    return struct.pack(f"{3 * len(dimensions)}q", *chain(*dimensions))


def _copy_vectors(dst: Tensor, src: Tensor, inner: _Dimension, outer: list[_Dimension]) -> None:
    contiguous = inner.dst_stride == inner.src_stride == 1
    lanes = _lanes(dst, src, *chain(*(d[1:] for d in outer))) if contiguous else 1
    if inner.size % lanes and inner.size > 1024:  # long rows with ragged ends: only the ends go narrow
        shape, dst_strides, src_strides = zip(inner, *outer, strict=True)
        body = inner.size // lanes * lanes
        ends = (t.as_strided(shape, s).split(body) for t, s in ((dst, dst_strides), (src, src_strides)))
        for pair in zip(*ends, strict=True):
            _copy(*pair)
        return
    lanes = math.gcd(lanes, inner.size)
    dimensions = [inner._replace(size=inner.size // lanes)]
    dimensions += [_Dimension(d.size, d.dst_stride // lanes, d.src_stride // lanes) for d in outer]
    if dst.dtype == src.dtype:
        to = source = WORDS[lanes * dst.element_size()]
    else:
        to, source = (f"Vector<{jit.ctype(t.dtype)}, {lanes}>" for t in (dst, src))
    count, parts = dst.numel() // lanes, min(8, _THREAD_BYTES // (lanes * src.element_size()))
    name = f"copy<{to}, {source}, {len(dimensions)}, {_THREADS}, {parts}>"
    blocks = -(-count // (_THREADS * parts))
    kernel = jit.Kernel("layout/copy.cu", name)
    jit.launch(kernel, dst.device, blocks, _THREADS, dst, src, _layout(dimensions), count)


def _transpose(dst: Tensor, src: Tensor, x: _Dimension, y: _Dimension, batch: list[_Dimension]) -> None:
    """`dst` is contiguous along `x`, and `src` along `y`."""
    lanes = _lanes(dst, src, x.size, y.size, x.src_stride, y.dst_stride, *chain(*(d[1:] for d in batch)))
    lanes = min(lanes, 8)  # each element takes a register
    batch = batch or [_Dimension(1, 0, 0)]
    types = (WORDS[t.element_size()] if dst.dtype == src.dtype else jit.ctype(t.dtype) for t in (dst, src))
    name = f"transpose<{', '.join(types)}, {lanes}, {len(batch)}, {_THREADS}, {_TILE}>"
    blocks = -(-x.size // _TILE) * -(-y.size // _TILE) * math.prod(d.size for d in batch)
    to = dst.as_strided((y.size, x.size), (y.dst_stride, 1))
    source = src.as_strided((x.size, y.size), (x.src_stride, 1))
    arguments = (jit.rows(to), jit.rows(source), _layout(batch), x.size, y.size)
    jit.launch(jit.Kernel("layout/copy.cu", name), dst.device, blocks, _THREADS, *arguments)
