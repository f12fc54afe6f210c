"""Fills the kernel cache for a model, with no GPU and no weights."""

import torch

from minimoe.checkpoint.files import resolve
from minimoe.engine.device.warmup import rehearse
from minimoe.engine.options import EngineOptions
from minimoe.engine.startup import load
from minimoe.kernels.runtime import cache, jit
from minimoe.models.communicator import Communicator
from minimoe.models.loader import check_split


def compile_model(
    model: str, arch: str, tensor_parallel_size: int = 1, fp8_activations: bool = False
) -> None:
    """Compile every kernel that any rank of the model uses on `arch` with otherwise default options."""
    arch = jit.card_arch(arch)
    size = tensor_parallel_size
    options = EngineOptions(tensor_parallel_size=size, fp8_activations=fp8_activations)
    folder = resolve(model, weights=False)
    if size > 1:
        check_split(folder, size)
    with jit.collecting(arch) as kernels:
        for rank in range(size):
            runner, _ = load(
                folder, torch.device("meta"), options, Communicator(rank, size) if size > 1 else None
            )
            rehearse(runner)
    jit.build(kernels, arch)
    cache.require_saved()
