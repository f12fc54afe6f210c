"""Matches a trainer's tensors with those that the model was loaded from, and checks them.

A *key* is a tensor's name with the differences between layouts taken out. A fused stack of experts has a key
for each of its matrices, so it matches experts that are stored one by one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.models.builder import Builder
from minimoe.models.loader import Blueprint
from minimoe.models.split import Split

_BATCH_BYTES = 1 << 30  # a generator's tensors are held until they pass this, and their layer ends
_SPELLINGS = {
    "model.language_model.": "model.",
    ".block_sparse_moe.": ".mlp.",
    ".router.layer.": ".router.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FORMAT_KEYS = re.compile(
    r"\.(qweight|qzeros|scales|g_idx)$|(\.weight)?(_(packed|blocks|zero_point|(global_)?scale\w*))?$"
)
_BUFFERS = ("e_score_correction_bias", "layer_scalar")
_WIDE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # any stands for another
_OWN_FORMAT = ". A quantised model takes tensors in its own format only"


class _Survey(Checkpoint):
    """Notes what a build reads, and what it declares to be spare."""

    spares = r"$"

    def skip(self, pattern: str) -> None:
        self.spares += f"|{pattern}"

    def names_read(self) -> set[str]:
        return set(self._headers or ()) - self._unread


class _Place(NamedTuple):
    name: str  # in the checkpoint
    shape: tuple[Dim, ...]
    dtype: torch.dtype | None


class Names:
    def __init__(self, blueprint: Blueprint) -> None:
        survey = _Survey(blueprint.folder, blueprint.headers, torch.device("meta"))
        self.builder: Builder = blueprint.builder(survey, Split(None), survey=True)
        blueprint.family(self.builder)
        read = survey.names_read()
        self._spares = re.compile(f"{survey.spares}|{blueprint.quantization.spares}")
        self._advice = _OWN_FORMAT if blueprint.quantization.formats else ""
        self._spellings = dict(_SPELLINGS)
        if self.builder.config.flag("tie_word_embeddings"):
            self._spellings["lm_head.weight"] = "model.embed_tokens.weight"
        # Quantised stacks, and gpt-oss's transposed ones, have other tensors beside them.
        self._whole = {self.key(name).rpartition("_proj_")[0] + "_proj" for name in read if "_proj_" in name}
        self._places: dict[str, _Place] = {}
        self._matrices: dict[str, set[str]] = defaultdict(set)  # the keys of each matrix's codes and scales
        for name in sorted(read):
            for key, shape in self.split(name, survey.shape(name) or ()):
                self._places[key] = _Place(name, shape, survey.dtype(name))
                self._matrices[_FORMAT_KEYS.sub("", key)].add(key)

    @property
    def parameters(self) -> set[str]:
        """The keys that a transformers model has as parameters: no buffer, and no next-token layer."""
        own = (key for key in self._places if (layer_of(key) or 0) < self.builder.depth)
        return {key for key in own if not (key.endswith(_BUFFERS) or key.startswith("mtp."))}

    def key(self, name: str) -> str:
        for spelling, neutral in self._spellings.items():
            name = name.replace(spelling, neutral)
        return name

    def split(self, name: str, dims: tuple[Dim, ...]) -> list[tuple[str, tuple[Dim, ...]]]:
        """The keys within a tensor, end to end, and their dimensions."""
        key = self.key(name)
        stack, _, product = key.rpartition(".")
        if product not in _FUSED or len(dims) != 3 or key in self._whole:
            return [(key, dims)]
        modules = _FUSED[product]
        shape = held(dims[1]) // len(modules), dims[2]
        return [(f"{stack}.{e}.{x}.weight", shape) for e in Span.of(dims[0]).indices for x in modules]

    def stored(self, keys: Iterable[str]) -> set[str]:
        """The checkpoint's names for these keys."""
        return {self._places[key].name if key in self._places else key for key in keys}

    def listed(self, keys: Iterable[str]) -> str:
        first, *others = sorted(self.stored(keys))
        return f"{first} and {len(others)} more" if others else first

    def batches(self, named: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """The tensors by key, a few layers at a time. A bad one raises `ValueError`."""
        batch: dict[str, Tensor] = {}
        size = 0
        layer = None
        for name, tensor in named:
            keyed = self._checked(name, tensor)
            if size > _BATCH_BYTES and layer_of(name) != layer and not self._lacking(batch):
                yield batch
                batch = {}
                size = 0
            for key, piece in keyed.items():
                if key in batch and not torch.equal(batch[key], piece.to(batch[key])):
                    raise ValueError(f"{name} differs from an earlier tensor for {self.listed([key])}")
            batch |= keyed
            size += tensor.nbytes
            layer = layer_of(name)
        if lacking := self._lacking(batch):
            raise ValueError(f"a quantised matrix's tensors must come together: give {self.listed(lacking)}")
        yield batch

    def _checked(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"load_weights takes names and tensors with values, and {name!r:.80} has none")
        tensor = tensor.detach()
        keys = [key for key, _ in self.split(name, tensor.shape)] or [name]
        if keys[0] not in self._places:
            if self._spares.fullmatch(name) or self._spares.fullmatch(keys[0]):
                return {keys[0]: tensor} if name.endswith(("k_scale", "v_scale")) else {}
            raise ValueError(f"the model has no tensor {name}{self._advice}")
        _, shape, dtype = self._places[keys[0]]
        fused = keys[0] != self.key(name)
        if fused:
            stack, _, product = self.key(name).rpartition(".")
            experts = next(e for e in count() if f"{stack}.{e}.down_proj.weight" not in self._places)
            shape = experts, len(_FUSED[product]) * held(shape[0]), shape[1]
        if tensor.dtype != dtype and not (tensor.dtype in _WIDE and dtype in _WIDE):
            raise ValueError(f"{name} is {tensor.dtype}, and the model's is {dtype}{self._advice}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, and the model's has {list(shape)}")
        if tensor.is_floating_point() and tensor.isnan().any():
            raise ValueError(f"{name} holds NaN")
        pieces = tensor.reshape(len(keys), -1, tensor.shape[2]).unbind() if fused else [tensor]
        return dict(zip(keys, pieces, strict=True))

    def _lacking(self, batch: Mapping[str, Tensor]) -> set[str]:
        stems = {_FORMAT_KEYS.sub("", key) for key in batch if key in self._places}
        return {key for stem in stems for key in self._matrices[stem] if key not in batch}


def layer_of(name: str) -> int | None:
    found = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    return int(found[1]) if found else None
