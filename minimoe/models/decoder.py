"""The one decoder that every family is built into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights
from minimoe.models.batch import Batch, CacheSpec, StateSpec
from minimoe.models.communicator import Communicator
from minimoe.models.layer import Layer
from minimoe.models.parts import Norm
from minimoe.models.predictor import Predictor


@dataclass(frozen=True, eq=False, repr=False)
class Decoder:
    """A model's weights and its forward pass, which never waits for the device, so a graph can hold it."""

    embedding: Tensor  # [at least vocab_size, hidden]
    layers: Sequence[Layer]
    norm: Norm
    head: Tensor | PackedWeights  # [vocab_size and padding, hidden]; `embedding` itself if they are tied
    vocab_size: int
    max_positions: int
    dtype: torch.dtype  # of activations, and by default of the cache
    embedding_scale: float = 1.0
    logits_cap: float | None = None  # the bound that logits approach smoothly
    communicator: Communicator | None = None  # the ranks, if the layers and `head` are one rank's share
    predictor: Predictor | None = None  # the checkpoint's next-token layer, if it was asked for
    blueprint: Any = None  # the `Blueprint` that it was loaded by, which can build it from other values

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def cache_specs(self) -> list[CacheSpec | StateSpec]:
        """What each layer keeps between steps."""
        return [layer.mixer.cache_spec for layer in self.layers]

    @property
    def nbytes(self) -> int:
        """The memory that the weights take, counting shared tensors once."""
        return weight_bytes(self)

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """Run one step, writing to each layer's cache. Return the normed hidden states [tokens, hidden]."""
        planners = dict(zip(batch.layer_tables, self.layers, strict=True))
        plans = {table: layer.mixer.plan(batch, table) for table, layer in planners.items()}
        first, *norms = [*(layer.norm for layer in self.layers), self.norm]

        x = kernels.gather_rows(self.embedding, batch.tokens).to(self.dtype)  # [tokens, hidden]
        x, residual = kernels.add_rms_norm(x, None, *first, scale=self.embedding_scale)
        for layer, cache, table, norm in zip(self.layers, caches, batch.layer_tables, norms, strict=True):
            wanted = batch.wanted if layer is self.layers[-1] else None  # its experts feed no cache
            ending = layer(x, residual, cache, plans[table], batch.live, wanted)
            x, residual = ending(*norm)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size] float32. Its rows may be strided."""
        logits = kernels.linear(hidden, self.head, out_dtype=torch.float32, prefetch=True)
        if self.logits_cap:
            kernels.cap_logits(logits, self.logits_cap)
        if self.communicator:
            logits = self.communicator.join_columns(logits)
        return logits[:, : self.vocab_size]


def weight_bytes(part: object) -> int:
    """The memory within a part of a model, counting shared tensors once."""
    found = [x for x, _ in tensors(part)]
    storages = {x.untyped_storage() for x in found if not x.is_mkldnn}
    return sum(storage.nbytes() for storage in storages) + sum(x.nbytes for x in found if x.is_mkldnn)


def tensors(part: object, owner: object = None) -> Iterator[tuple[Tensor, object]]:
    """Each tensor within `part`, and the record that holds it."""
    if isinstance(part, Tensor):
        yield part, owner
    elif is_dataclass(part):
        yield from tensors(list(vars(part).values()), part)
    elif isinstance(part, list | tuple):
        for item in part:
            yield from tensors(item, owner)
