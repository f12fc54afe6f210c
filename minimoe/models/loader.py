"""From a folder to a decoder on a device."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import torch

from minimoe.checkpoint.config import Config
from minimoe.checkpoint.files import read_json
from minimoe.checkpoint.headers import Stored, read_headers
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.models.builder import Builder
from minimoe.models.communicator import Communicator
from minimoe.models.decoder import Decoder
from minimoe.models.families import FAMILIES
from minimoe.models.fit import require_room
from minimoe.models.split import Split
from minimoe.models.weights import Weights, read_quantization

_META = torch.device("meta")


def load_model(
    folder: str | Path,
    device: torch.device,
    dtype: torch.dtype | None = None,
    communicator: Communicator | None = None,
    *,
    fp8_activations: bool = False,
) -> Decoder:
    """Load a checkpoint, having checked all of it first. On "meta", build from config.json alone.

    `dtype` is that of activations and the cache: bfloat16 by default, or float32 on the CPU. With a
    `communicator`, of a size that `check_split` allows, only this rank's share is read.
    """
    folder, dtype = Path(folder), dtype or torch.bfloat16
    if dtype != torch.bfloat16 and (dtype != torch.float32 or device.type == "cuda"):
        supported = "bfloat16" if device.type == "cuda" else "bfloat16 or float32"
        raise ValueError(
            f"dtype must be {supported} on {device.type}, not {str(dtype).removeprefix('torch.')}"
        )
    *_, quantization = _read_config(folder)  # an unsupported family is a better message than a missing file
    if fp8_activations and quantization != "fp8":
        raise ValueError(f"fp8_activations needs an FP8 checkpoint, and {folder} holds none")
    if device.type == "meta":
        return _build(folder, None, device, dtype, Split(communicator), fp8_activations=fp8_activations)
    headers = read_headers(folder)

    def survey(split: Split) -> int:
        return _build(folder, headers, _META, dtype, split, survey=True).nbytes

    whole, own = Split(None), Split(communicator)
    nbytes = survey(whole)  # checks the other ranks' tensors too
    wider = ((n, survey(Split(Communicator(0, n)))) for n in whole.sizes() if n > own.size)
    require_room(survey(own) if communicator else nbytes, device, wider)
    decoder = _build(folder, headers, device, dtype, own, fp8_activations=fp8_activations)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    return decoder


def check_config(folder: Path) -> None:
    """Raise `CheckpointError` if config.json describes a model that cannot run."""
    _build(folder, None, _META, torch.bfloat16, Split(None), survey=True)


def check_split(folder: Path, size: int, cards: int | None = None) -> None:
    """Raise `ValueError` unless the model can be split over `size` ranks, on as many of `cards` GPUs."""
    split = Split(None)
    _build(folder, None, _META, torch.bfloat16, split, survey=True)
    objection = split.objection(size)
    if cards is not None and size > cards:
        objection = f"torch finds {cards} CUDA device{'s' * (cards != 1)}"
    if objection:
        sizes = ", ".join(str(n) for n in split.sizes() if cards is None or n <= cards)
        raise ValueError(f"tensor_parallel_size is {size}, but {objection}; sizes that work: {sizes}")


def _read_config(folder: Path) -> tuple[Config, str, str | None]:
    config = Config(read_json(folder / "config.json"), folder / "config.json")
    return config, config.choice("model_type", sorted(FAMILIES)), read_quantization(config)


def _build(
    folder: Path,
    headers: Mapping[str, Stored] | None,
    device: torch.device,
    dtype: torch.dtype,
    split: Split,
    *,
    survey: bool = False,
    fp8_activations: bool = False,
) -> Decoder:
    config, family, quantization = _read_config(folder)
    with contextlib.closing(Checkpoint(folder, headers, device)) as checkpoint:
        weights = Weights(checkpoint, dtype, quantization, survey, fp8_activations)
        decoder = FAMILIES[family](Builder(config, weights, split))
        if split.size == 1:
            checkpoint.require_all_read()
    return decoder
