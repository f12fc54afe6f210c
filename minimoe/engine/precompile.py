"""Fills the kernel cache for a model, with no GPU and no weights."""

import torch

from minimoe.engine.options import EngineOptions
from minimoe.engine.startup import load
from minimoe.engine.warmup import rehearse
from minimoe.kernels import jit
from minimoe.models.files import resolve


def compile_model(model: str, arch: str) -> None:
    """Compile every kernel that the model uses on `arch` with the default options."""
    folder = resolve(model, weights=False)
    with jit.collecting(arch) as kernels:
        runner, _ = load(folder, torch.device("meta"), EngineOptions())
        rehearse(runner)
    jit.build(kernels, arch)
