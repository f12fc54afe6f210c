"""Fills the kernel cache for a model, with no GPU and no weights."""

import torch

from minimoe.checkpoint.files import resolve
from minimoe.engine.device.warmup import rehearse
from minimoe.engine.options import EngineOptions
from minimoe.engine.startup import load
from minimoe.kernels.runtime import cache, jit
from minimoe.models.communicator import Communicator
from minimoe.models.host_experts import HostExperts
from minimoe.models.loader import check_split

_META = torch.device("meta")


def compile_model(model: str, arch: str, options: EngineOptions) -> None:
    """Compile every kernel that any rank of the model uses on `arch`."""
    arch = jit.card_arch(arch)
    size = options.tensor_parallel_size
    folder = resolve(model, weights=False)
    if size > 1:
        check_split(folder, size, overrides=options.hf_overrides)
    with jit.collecting(arch) as kernels:
        for rank in range(size):
            host = HostExperts(_META) if options.enable_host_experts else None  # the card may be too small
            runner, _ = load(
                folder, _META, options, Communicator(rank, size) if size > 1 else None, host=host
            )
            rehearse(runner)
    jit.build(kernels, arch)
    cache.require_saved()
