"""Copies between host and device that never wait for the device.

They go through torch's pinned allocator, which hands a block out again only after its copy has run.
"""

import torch
from numpy.typing import NDArray
from torch import Tensor


def staging(count: int, device: torch.device) -> Tensor:
    """Host memory for `count` int32 values that are bound for `device`."""
    return torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def pinned_masks(rows: int, words: int) -> NDArray:
    """They are megabytes a step, so they are written where an upload can take them as they are."""
    return torch.empty(rows, words, dtype=torch.int32, device="cpu", pin_memory=True).numpy()


def upload(values: NDArray, device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(tensor: Tensor, values: NDArray) -> None:
    tensor.copy_(_staged(values, tensor.device), non_blocking=True)


def _staged(values: NDArray, device: torch.device) -> Tensor:
    """NumPy copies, as torch would wake a thread on every core, and leave them spinning."""
    if isinstance(values.base, Tensor) and values.base.shape == values.shape and values.base.is_pinned():
        return values.base
    host = torch.from_numpy(values)
    if device.type == "cuda":
        host = torch.empty_like(host, pin_memory=True)
        host.numpy()[...] = values
    return host


def download(tensor: Tensor) -> Tensor:
    """A host copy, which may be read once the device has passed this point."""
    return tensor.to("cpu", non_blocking=True, copy=True)
