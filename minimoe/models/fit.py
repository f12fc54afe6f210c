"""Whether a model's weights fit a device, known before any of them is read."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from minimoe.checkpoint.files import CheckpointError


def host_bytes() -> int:
    """What Linux could hand out, within a container's limit; elsewhere, all physical memory."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in (
        (Path("/proc/meminfo"), r"MemAvailable: +(\d+) kB", 1024),
        (Path("/sys/fs/cgroup/memory.max"), r"(\d+)", 1),
    ):
        if os.access(path, os.R_OK) and (match := re.search(pattern, path.read_text())):
            limits.append(int(match[1]) * unit)
    return min(limits)


def _gpu_bytes(device: torch.device) -> int:
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def require_host_room(nbytes: int) -> None:
    if nbytes > (free := host_bytes()):
        raise CheckpointError(
            f"the model fits neither the GPU nor host memory: its experts take {nbytes / 2**30:.2f} GiB, "
            f"which is {(nbytes - free) / 2**30:.2f} GiB more than the host's {free / 2**30:.2f} GiB free"
        )


def require_room(nbytes: int, device: torch.device, wider: Iterable[tuple[int, int]] = ()) -> None:
    """`wider` gives larger numbers of ranks, in order, each with the bytes of a share."""
    free = _gpu_bytes(device) if device.type == "cuda" else host_bytes()
    if nbytes > free:
        sizes = [str(size) for size, share in wider if share <= free] if device.type == "cuda" else []
        advice = f"; they would fit with a tensor_parallel_size of {', '.join(sizes)}" if sizes else ""
        raise CheckpointError(
            f"the model does not fit: its weights take {nbytes / 2**30:.2f} GiB, which is "
            f"{(nbytes - free) / 2**30:.2f} GiB more than the {free / 2**30:.2f} GiB free on {device}{advice}"
        )
