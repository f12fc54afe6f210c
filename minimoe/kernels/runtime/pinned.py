"""Pinned host memory of an exact size, which kernels can read. Torch's own rounds up to a power of two."""

import contextlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_THREADS = min(16, os.cpu_count() or 1)


class _Pinned(mmap.mmap):
    """Tensors keep it alive, and it is unpinned just before it is unmapped."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            self.unpin(self.address)

    def pin(self) -> None:
        from cuda.bindings import driver

        # The driver would fault the pages in on one thread, which takes most of its time.
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            self.madvise(mmap.MADV_HUGEPAGE)
        pages = np.frombuffer(self, np.uint8)[:: mmap.PAGESIZE]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(lambda run: run.fill(0), np.array_split(pages, _THREADS)))
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        (status,) = driver.cuMemHostRegister(pages.ctypes.data, len(self), flags)
        if status:
            raise ValueError(f"cannot pin {len(self) / 2**30:.2f} GiB more of host memory: {status.name}")
        self.unpin = driver.cuMemHostUnregister  # at exit, nothing can be imported
        self.address = pages.ctypes.data


def empty(nbytes: int, device: torch.device) -> Tensor:
    """Host bytes that `device` can read. Whoever drops their last view must first wait for its kernels."""
    if device.type != "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    torch.cuda.synchronize(device)  # makes the context current in this thread
    memory = _Pinned(-1, nbytes, mmap.MAP_PRIVATE)
    memory.pin()
    return torch.frombuffer(memory, dtype=torch.uint8)


def device_address(name: str, tensor: Tensor) -> int:
    """Where kernels find a pinned tensor. Under WSL2, that is not where the host does."""
    from cuda.bindings import driver

    status, address = driver.cuMemHostGetDevicePointer(tensor.data_ptr(), 0)
    if status:
        raise ValueError(f"{name} must lie in pinned memory: {status.name}")
    return int(address)
