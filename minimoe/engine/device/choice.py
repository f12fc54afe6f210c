"""Which device an engine runs on, and why not on a card that is there."""

import logging
import os
from pathlib import Path

import torch

from minimoe.engine.options import EngineOptions

_log = logging.getLogger("minimoe")


def choose_device(options: EngineOptions, local_rank: int = 0) -> torch.device:
    """The device that the options name for a machine's rank, once they are known to suit it."""
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        if options.device is None and _has_card():
            _log.warning(
                f"This machine has an NVIDIA GPU, but {_why_no_cuda()}. "
                'Running on the CPU, which is far slower; device "cpu" asks for that without this warning'
            )
        if options.gpu_memory_utilization is not None:
            _log.info(
                "gpu_memory_utilization is not needed on the CPU, where kv_cache_tokens sizes the cache"
            )
        if options.fp8_activations:
            raise ValueError("fp8_activations needs a Hopper GPU: on the CPU it would gain nothing")
        if options.batch_invariant:
            raise ValueError(
                "batch_invariant needs a GPU: on the CPU, torch's sums depend on a step's size, "
                "and only max_num_batched_tokens=1 keeps that fixed"
            )
        return device
    if not torch.cuda.is_available():
        raise ValueError(f'device "{device}" is not available: {_why_no_cuda()}')
    if device.index is None:
        index = local_rank if options.tensor_parallel_size > 1 else torch.cuda.current_device()
        device = torch.device("cuda", index)
    if device.index >= (found := torch.cuda.device_count()):
        raise ValueError(f'device "{device}" is not available: torch finds {found} CUDA devices')
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise ValueError(
            f"{card.name} is sm_{card.major}{card.minor}, and the kernels need sm_80 (Ampere) or newer: "
            'use another card, or device "cpu"'
        )
    if options.dtype == "float32":
        raise ValueError('dtype "float32" runs on the CPU only: the GPU kernels compute in "bfloat16"')
    return device


def _has_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA: install a CUDA build of it"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names a driver that is missing or too old
        return f"torch, built for CUDA {torch.version.cuda}, cannot start it: {error}"
    return "torch finds no CUDA device"
