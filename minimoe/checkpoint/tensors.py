"""A checkpoint's tensors, pulled by name and checked against the shapes that the config implies."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.headers import Stored
from minimoe.checkpoint.reader import Reader
from minimoe.checkpoint.spans import Dim, Span, held

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPES = {**_FLOATS, "F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I32": torch.int32}


class Checkpoint:
    """Streams tensors to `device`. On "meta" it only checks them, and with no headers not even that."""

    def __init__(self, folder: Path, headers: Mapping[str, Stored] | None, device: torch.device) -> None:
        self.device = device
        self._folder = folder
        self._headers = headers
        self._unread = {name for name, tensor in (headers or {}).items() if tensor.nbytes}
        self._reader = Reader(device)
        self._scratch_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def has(self, name: str) -> bool:
        """Whether the tensor is known to be stored."""
        return self._headers is not None and name in self._headers

    def pick(self, *names: str) -> str:
        """Of a tensor's names in different layouts, the one that is stored, or else the first."""
        return next(filter(self.has, names), names[0])

    def dtype(self, name: str) -> torch.dtype | None:
        """The tensor's stored type, if it is known."""
        return _TYPES.get(self._headers[name].dtype) if self._headers and name in self._headers else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The tensor's stored shape, if it is known."""
        return self._headers[name].shape if self._headers and name in self._headers else None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, *, scratch: bool = False) -> Tensor:
        """Allocate on the device. `scratch` is for a tensor that a GPU drops before loading ends.

        Torch keeps each stream's free blocks apart. Scratch is allocated on a stream that runs nothing, so
        no lasting weight settles in a freed gigabyte block and keeps it from going back to the driver.
        """
        if scratch and self._scratch_stream is not None:
            with torch.cuda.stream(self._scratch_stream):
                return torch.empty(shape, dtype=dtype, device=self.device)
        if self.device.type == "cpu" and (size := math.prod(shape) * dtype.itemsize):
            memory = np.empty(size + 64, np.uint8)  # NumPy asks for huge pages, which products read faster
            return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def read(self, name: str, shape: tuple[Dim, ...], dtype: torch.dtype, *, scratch: bool = False) -> Tensor:
        """Read one tensor, converting between bf16, fp16 and float32."""
        out = self.empty(tuple(map(held, shape)), dtype, scratch=scratch)
        self.fill(out, [(name, shape)])
        return out

    def fill(self, out: Tensor, shapes: Sequence[tuple[str, tuple[Dim, ...]]]) -> None:
        """Read tensors end to end into the start of the contiguous `out`: of a `Span`, only its part."""
        if self._headers is None:
            return
        tensors = [self._take(self._headers, name, shape, out.dtype) for name, shape in shapes]
        if out.is_meta or not out.numel():
            return
        rest = out.view(-1)
        pieces = itertools.chain.from_iterable(map(_pieces, tensors, (shape for _, shape in shapes)))
        for dtype, alike in itertools.groupby(pieces, lambda tensor: _TYPES[tensor.dtype]):
            run = list(alike)
            count = sum(tensor.nbytes for tensor in run) // dtype.itemsize
            target, rest = rest.tensor_split([count])
            raw = target if dtype == out.dtype else self.empty((count,), dtype, scratch=True)
            self._reader.read(raw, run)
            if raw is not target:
                target.copy_(raw)

    def skip(self, pattern: str) -> None:
        """Declare the tensors whose whole names match `pattern` to be spares."""
        self._unread = set(itertools.filterfalse(re.compile(pattern).fullmatch, self._unread))

    def require_all_read(self) -> None:
        if self._headers and self._unread:
            name = min(self._unread)
            others = len(self._unread) - 1
            raise CheckpointError(
                f"{self._headers[name].path} holds the unknown tensor {name}"
                f"{f' (and {others} more)' if others else ''}, for which config.json leaves no place"
            )

    def close(self) -> None:
        self._reader.close()

    def _take(
        self, headers: Mapping[str, Stored], name: str, dims: tuple[Dim, ...], dtype: torch.dtype
    ) -> Stored:
        if name not in headers:
            raise CheckpointError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        tensor = headers[name]
        shape = tuple(dim.whole if isinstance(dim, Span) else dim for dim in dims)
        if tensor.shape != shape:
            problem = f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        elif not (tensor.dtype in _FLOATS if dtype in _FLOATS.values() else self.dtype(name) == dtype):
            wanted = _FLOATS if dtype in _FLOATS.values() else [key for key in _TYPES if _TYPES[key] == dtype]
            problem = f"has type {tensor.dtype}, but must be {' or '.join(wanted)}"
        elif tensor.nbytes != math.prod(shape) * _TYPES[tensor.dtype].itemsize:
            problem = f"takes {tensor.nbytes:,} bytes, which does not fit its shape"
        else:
            self._unread.discard(name)
            return tensor
        raise CheckpointError(f"the tensor {name} in {tensor.path} {problem}")


def _pieces(tensor: Stored, dims: tuple[Dim, ...]) -> list[Stored]:
    """The runs of the tensor's bytes that lie within `dims`. At most one dimension is cut."""
    for axis, dim in enumerate(dims):
        if isinstance(dim, Span) and held(dim) < dim.whole:
            stride = tensor.nbytes // math.prod(tensor.shape[:axis])
            first = tensor.offset + stride // dim.whole * dim.start
            size = stride // dim.whole * held(dim)
            starts = range(first, tensor.offset + tensor.nbytes, stride) if size else ()
            return [tensor._replace(offset=start, nbytes=size) for start in starts]
    return [tensor]
