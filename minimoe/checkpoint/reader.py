"""Moving bytes from files into tensors, on several threads."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from minimoe.checkpoint.files import CheckpointError
from minimoe.checkpoint.headers import Stored

_CHUNK = 4 << 20
_Piece = tuple[Path, int, int]  # file, offset, bytes


def _chunks(tensors: Iterable[Stored]) -> Iterator[list[_Piece]]:
    """Cut the tensors' bytes, taken end to end, into chunks of `_CHUNK`. The last may be shorter."""
    pieces: list[_Piece] = []
    room = _CHUNK
    for tensor in tensors:
        done = 0
        while done < tensor.nbytes:
            size = min(room, tensor.nbytes - done)
            pieces.append((tensor.path, tensor.offset + done, size))
            done += size
            room -= size
            if not room:
                yield pieces
                pieces = []
                room = _CHUNK
    if pieces:
        yield pieces


class Reader:
    """Each thread reads a chunk at a time: on the CPU into place, for a GPU through its own pinned buffer.

    One thread cannot drain the page cache at the speed of PCIe, and a pageable copy adds a pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._pool = ThreadPoolExecutor(min(12, os.cpu_count() or 1), "minimoe-read")
        self._local = threading.local()
        self._files: dict[Path, int] = {}

    def read(self, out: Tensor, tensors: list[Stored]) -> None:
        """Fill the contiguous `out` with the tensors' bytes, end to end."""
        for path in {tensor.path for tensor in tensors} - self._files.keys():
            self._files[path] = os.open(path, os.O_RDONLY)
        targets = out.view(-1).view(torch.uint8).split(_CHUNK)
        list(self._pool.map(self._read_chunk, targets, _chunks(tensors)))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for descriptor in self._files.values():
            os.close(descriptor)

    def _read_chunk(self, target: Tensor, pieces: list[_Piece]) -> None:
        if self._stream is None:
            self._read_pieces(target, pieces)
            return
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            if not hasattr(self._local, "pinned"):
                self._local.pinned = torch.empty(_CHUNK, dtype=torch.uint8, pin_memory=True)
            self._read_pieces(self._local.pinned, pieces)
            target.copy_(self._local.pinned[: len(target)])  # only this thread waits; the others read on

    def _read_pieces(self, target: Tensor, pieces: list[_Piece]) -> None:
        free = target.numpy().data
        for path, offset, size in pieces:
            while size:
                try:
                    count = os.preadv(self._files[path], [free[:size]], offset)
                except OSError as error:
                    raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
                if not count:
                    raise CheckpointError(f"{path} became shorter while it was being read")
                free = free[count:]
                offset += count
                size -= count
