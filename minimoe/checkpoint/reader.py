"""Moving bytes from files into tensors, on several threads."""

import os
import threading
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from minimoe.checkpoint import ahead
from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.headers import Stored

_CHUNK = 4 << 20
_LEAST_CHUNK = 256 << 10  # less is not worth waking a thread for
_THREADS = min(12, os.cpu_count() or 1)


class Reader:
    """Each thread reads a chunk at a time: on the CPU into place, for a GPU through its own pinned buffer.

    One thread cannot drain the page cache at the speed of PCIe, and a pageable copy adds a pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._pool = ThreadPoolExecutor(_THREADS, "minimoe-read")
        self._local = threading.local()
        self._files: dict[Path, int] = {}

    def read(self, out: Tensor, tensors: list[Stored]) -> None:
        """Fill the contiguous `out` with the tensors' bytes, end to end."""
        paths = {tensor.path for tensor in tensors}
        ends = list(accumulate(tensor.nbytes for tensor in tensors))
        if self._stream is not None and paths <= ahead.copies.keys():
            for (path, offset, nbytes, _, _), end in zip(tensors, ends, strict=True):
                ahead.fetch(out.data_ptr() + end - nbytes, path, offset, nbytes, self._stream.cuda_stream)
            return
        for path in paths - self._files.keys():
            self._files[path] = os.open(path, os.O_RDONLY)
        size = min(max(-(-out.nbytes // _THREADS), _LEAST_CHUNK), _CHUNK)
        targets = out.view(-1).view(torch.uint8).split(size)
        list(self._pool.map(partial(self._read_chunk, tensors, ends), range(0, out.nbytes, size), targets))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for descriptor in self._files.values():
            os.close(descriptor)
        if self._stream is not None and ahead.copies:
            self._stream.synchronize()
            ahead.release()

    def _read_chunk(self, tensors: list[Stored], ends: list[int], start: int, target: Tensor) -> None:
        if self._stream is None:
            self._read_bytes(tensors, ends, start, target.numpy().data)
            return
        with torch.inference_mode():
            if not hasattr(self._local, "pinned"):
                torch.cuda.set_stream(self._stream)  # for this thread, and with its device
                self._local.pinned = torch.empty(_CHUNK, dtype=torch.uint8, pin_memory=True)
            staged = self._local.pinned[: len(target)]
            self._read_bytes(tensors, ends, start, staged.numpy().data)
            target.copy_(staged)  # only this thread waits; the others read on

    def _read_bytes(self, tensors: list[Stored], ends: list[int], start: int, free: memoryview) -> None:
        """Fill `free` from the byte `start` of the tensors, of which each ends at its byte in `ends`."""
        while free:
            index = bisect_right(ends, start)
            path, offset, nbytes, _, _ = tensors[index]
            left = ends[index] - start
            try:
                count = os.preadv(self._files[path], [free[:left]], offset + nbytes - left)
            except OSError as error:
                raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
            if not count:
                raise CheckpointError(f"{path} became shorter while it was being read")
            free = free[count:]
            start += count
