"""From a folder to a decoder on a device.

Each function takes `overrides`, which are laid over config.json.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from minimoe.checkpoint.config import Config
from minimoe.checkpoint.files import read_json
from minimoe.checkpoint.formats.fp8 import Fp8Blocks
from minimoe.checkpoint.formats.schemes import read_quantization
from minimoe.checkpoint.headers import Stored, read_headers
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.checkpoint.weights import Weights
from minimoe.kernels.runtime import jit
from minimoe.models.builder import Builder
from minimoe.models.communicator import Communicator
from minimoe.models.decoder import Decoder
from minimoe.models.families import FAMILIES
from minimoe.models.fit import require_host_room, require_room
from minimoe.models.host_experts import HostExperts
from minimoe.models.split import Split

Overrides = Mapping[str, Any] | None
_META = torch.device("meta")
_TRUNKS = ("model.language_model", "model")  # what holds the layers, with a vision tower and without
_OUTER_KEYS = ("model_type", "text_config", "quantization_config")  # read outside `text_config`


def load_model(
    folder: str | Path,
    device: torch.device,
    dtype: torch.dtype | None = None,
    communicator: Communicator | None = None,
    *,
    fp8_activations: bool = False,
    invariant: bool = False,
    predicts: bool = False,
    overrides: Overrides = None,
    host: HostExperts | None = None,
    admit: Callable[[int], None] = lambda nbytes: None,
) -> Decoder:
    """Load a checkpoint, having checked all of it first. On "meta", build from config.json alone.

    `dtype` is that of activations and the cache: bfloat16 by default, or float32 on the CPU. With a
    `communicator`, of a size that `check_split` allows, only this rank's share is read. The experts go to
    `host`, if given. `admit` hears the bytes that the device will hold before any is read, and may raise.
    """
    dtype = dtype or torch.bfloat16
    if dtype != torch.bfloat16 and (dtype != torch.float32 or device.type == "cuda"):
        supported = "bfloat16" if device.type == "cuda" else "bfloat16 or float32"
        raise ValueError(
            f"dtype must be {supported} on {device.type}, not {str(dtype).removeprefix('torch.')}"
        )
    model = Blueprint(Path(folder), overrides, dtype)  # a bad config is a better message than a missing file
    model.fp8_activations = fp8_activations
    model.invariant = invariant
    model.predicts = predicts
    if fp8_activations and not any(isinstance(format, Fp8Blocks) for format in model.quantization.formats):
        raise ValueError(
            f"fp8_activations needs an FP8 checkpoint with block scales, and {folder} holds none"
        )
    own = Split(communicator)
    if device.type == "meta":
        return model.build(device, own, host=host)

    model.headers = read_headers(model.folder)
    whole = Split(None)
    nbytes = model.survey(whole)  # checks the other ranks' tensors too
    wider = ((n, model.survey(Split(Communicator(0, n)))) for n in whole.sizes() if n > own.size)
    if host:
        nbytes, pinned = model.survey_apart(own, device)
        require_host_room(pinned * host.ranks)
    elif communicator:
        nbytes = model.survey(own)
    admit(nbytes)
    require_room(nbytes, device, wider)
    decoder = model.build(device, own, host=host)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    return decoder


def check_config(folder: Path, overrides: Overrides = None) -> None:
    """Raise `CheckpointError` if config.json describes a model that cannot run."""
    Blueprint(folder, overrides).survey(Split(None))


def check_split(folder: Path, size: int, cards: int | None = None, overrides: Overrides = None) -> None:
    """Raise `ValueError` unless the model can be split over `size` ranks, on as many of `cards` GPUs."""
    split = Split(None)
    Blueprint(folder, overrides).survey(split)
    objection = split.objection(size)
    if cards is not None and size > cards:
        objection = f"torch finds {cards} CUDA device{'s' * (cards != 1)}"
    if objection:
        sizes = ", ".join(str(n) for n in split.sizes() if cards is None or n <= cards)
        raise ValueError(f"tensor_parallel_size is {size}, but {objection}; sizes that work: {sizes}")


class Blueprint:
    """A checkpoint's config, from which decoders are built. With `headers`, they use its tensors."""

    def __init__(self, folder: Path, overrides: Overrides, dtype: torch.dtype = torch.bfloat16) -> None:
        overrides = overrides or {}
        config = Config(read_json(folder / "config.json"), folder / "config.json").overridden(overrides)
        self.folder = folder
        self.headers: Mapping[str, Stored] | None = None
        self.open = Checkpoint  # makes what gives the tensors their values
        self.layers: Sequence[int] | None = None  # build only these
        self.fp8_activations = False
        self.invariant = False  # build with kernels whose sums do not depend on the batch
        self.predicts = False  # build the next-token layer too, if there is one
        self.family = FAMILIES[config.choice("model_type", sorted(FAMILIES))]
        inner = {key: value for key, value in overrides.items() if key not in _OUTER_KEYS}
        self._config = config.text_model().overridden(inner)
        self.quantization = read_quantization(
            config if "quantization_config" in config else self._config, folder
        )
        self._trunks = _TRUNKS if "text_config" in config else _TRUNKS[::-1]
        self._dtype = dtype

    def survey(self, split: Split) -> int:
        """Check all that can be checked without reading a weight, and return the bytes of a share."""
        return self.build(_META, split, survey=True).nbytes

    def survey_apart(self, split: Split, device: torch.device) -> tuple[int, int]:
        """With the experts in host memory: the least bytes of a share on `device`, and those on the host."""
        host = HostExperts(_META)
        on_gpu = device.type == "cuda"
        with jit.collecting(jit.target(device).arch if on_gpu else None):  # packs them, for their true size
            decoder = self.build(_META, split, survey=not on_gpu, host=host)
        return decoder.nbytes, host.nbytes

    def build(
        self, device: torch.device, split: Split, *, survey: bool = False, host: HostExperts | None = None
    ) -> Decoder:
        with contextlib.closing(self.open(self.folder, self.headers, device)) as checkpoint:
            builder = self.builder(checkpoint, split, survey)
            if host:
                builder.keep = host.keep
            decoder = replace(self.family(builder), blueprint=self)
            if split.size == 1:
                checkpoint.skip(self.quantization.spares)
                checkpoint.require_all_read()
        return host.serve(decoder) if host else decoder

    def builder(self, checkpoint: Checkpoint, split: Split, survey: bool = False) -> Builder:
        weights = Weights(
            checkpoint, self._dtype, self.quantization, survey, self.fp8_activations, self.invariant
        )
        norm = checkpoint.pick(*(f"{trunk}.norm.weight" for trunk in self._trunks))
        builder = Builder(self._config, weights, split, norm.removesuffix(".norm.weight"), self.layers)
        builder.predicts = self.predicts
        return builder
