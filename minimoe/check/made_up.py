"""A few of a model's layers, in its shapes and formats, with random weights."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minimoe.checkpoint.spans import Dim
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.engine.options import EngineOptions
from minimoe.models.decoder import Decoder
from minimoe.models.kinds import first_of_each_kind
from minimoe.models.loader import Blueprint
from minimoe.models.split import Split

_SPREAD = 0.02  # of a trained matrix's values, roughly
_CODE_SPREAD = 4  # of FP8's codes here, and about that of 4-bit ones
_MXFP4_EXPONENTS = (118, 122)  # the stored bytes of scales around _SPREAD / _CODE_SPREAD


def made_up_model(folder: Path, device: torch.device, options: EngineOptions) -> tuple[Decoder, list[int]]:
    """The first layer of each kind, and their numbers."""
    blueprint = Blueprint(folder, options.hf_overrides)
    layers = first_of_each_kind(blueprint.build(torch.device("meta"), Split(None), survey=True))
    blueprint.layers = layers
    blueprint.open = _RandomCheckpoint
    blueprint.fp8_activations = options.fp8_activations
    decoder = blueprint.build(device, Split(None))
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the engine has a stream of its own
    # A last layer's experts see only the sampled tokens, so it runs once before that too.
    return replace(decoder, layers=[*decoder.layers, replace(decoder.layers[-1])]), layers


class _RandomCheckpoint(Checkpoint):
    def fill(self, out: Tensor, shapes: Sequence[tuple[str, tuple[Dim, ...]]]) -> None:
        if not shapes:
            return
        name, shape = shapes[0]
        key = name.rpartition(".")[2]
        scales = "weight_scale" in key or key.endswith("scales")
        seeded = torch.Generator(out.device).manual_seed(zlib.crc32(name.encode()))
        if not out.is_floating_point():
            out.view(torch.uint8).random_(*(_MXFP4_EXPONENTS if scales else (0, 256)), generator=seeded)
            return
        values = out if out.itemsize > 1 else torch.empty_like(out, dtype=torch.bfloat16)
        if scales and out.itemsize > 1:
            values.uniform_(0.5, 1.5, generator=seeded).mul_(_SPREAD / _CODE_SPREAD)
        elif "global_scale" in key:  # a divisor
            values.fill_(_CODE_SPREAD / _SPREAD)
        elif scales or (len(shape) < 2 and "bias" not in key):  # NVFP4's inner scales, and norms
            values.uniform_(0.5, 1.5, generator=seeded)
        else:
            values.normal_(0, _SPREAD if out.itemsize > 1 else _CODE_SPREAD, generator=seeded)
        out.copy_(values)
