"""Fetching experts from host memory into a cache on the device."""

import struct

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit, pinned
from minimoe.kernels.runtime.checks import check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator

_WARPS = 32  # a thread for each expert
_DEPTH = 4  # loads of 16 bytes that a thread has in flight
_BLOCKS = 16  # enough to fill the link


@operator
def fetch_experts(
    pool: Tensor,
    home: Tensor,
    queue: Tensor,
    places: Tensor,
    counts: Tensor,
    offsets: Tensor | None = None,
    *,
    slots: int,
    overflow: int,
) -> None:
    """Make sure that the uint8 `pool` holds each expert that has rows in `offsets`, or without them all.

    `home` is `[experts, bytes]`, in pinned host memory. The int32 `queue` lists all experts, the most
    recently used first. Its first `slots` are cached, each from the byte of `pool` that the int64 `places`
    gives. Misses take the places of the least recently used. Any that are left over lie end to end from the
    byte `overflow`, and are not remembered. The hits and the misses are added to the first two of the three
    int64 `counts`; the last must be zero, and stays so.
    """
    device = pool.device
    check("pool", pool, torch.uint8, (None,), device)
    check("home", home, torch.uint8, (None, None), torch.device("cpu") if pool.is_cuda else device)
    experts, size = home.shape
    check("queue", queue, torch.int32, (experts,), device)
    check("places", places, torch.int64, (experts,), device)
    check("counts", counts, torch.int64, (3,), device)
    check("offsets", offsets, torch.int32, (experts + 1,), device)
    require(0 <= slots <= experts, f"slots must be 0 to {experts}, not {slots}")
    end = overflow + (experts - slots) * size
    require(0 <= overflow <= end <= len(pool), f"overflow must leave room for {experts - slots} experts")
    divert_cpu(pool)

    require(0 < experts <= 32 * _WARPS, f"home must hold 1 to {32 * _WARPS} experts, not {experts}")
    require(home.is_contiguous() and size % 16 == 0, "home must be contiguous, in rows of 16-byte words")
    require((pool.data_ptr() + overflow) % 16 == 0, "overflow must lie on a 16-byte boundary")
    address = pinned.device_address("home", home) if pool.is_cuda else 0
    tables = map(jit.pointer, (queue, places, counts))
    cache = struct.pack("5Q2q2i", pool.data_ptr(), address, *tables, size, overflow, experts, slots)
    kernel = jit.Kernel("layout/fetch.cu", f"fetch_experts<{_WARPS}, {_DEPTH}>")
    jit.launch(kernel, device, _BLOCKS, 32 * _WARPS, cache, offsets)
