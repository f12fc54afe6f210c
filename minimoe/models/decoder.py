"""The one decoder that every family is built into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights
from minimoe.models.attention import GQA, MLA
from minimoe.models.batch import Batch, CacheSpec
from minimoe.models.communicator import Communicator
from minimoe.models.feed_forward import Dense, Experts
from minimoe.models.parts import Norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: GQA | MLA
    feed_forward_norm: Norm
    feed_forward: Dense | Experts


@dataclass(frozen=True, eq=False, repr=False)
class Decoder:
    """A model's weights and its forward pass, which never waits for the device, so a graph can hold it."""

    embedding: Tensor  # [at least vocab_size, hidden]
    layers: Sequence[Layer]
    norm: Norm
    head: Tensor  # [vocab_size and padding, hidden]; `embedding` itself if they are tied
    vocab_size: int
    dtype: torch.dtype  # of activations and the cache
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    communicator: Communicator | None = None  # the ranks, if the layers and `head` are one rank's share

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def max_positions(self) -> int:
        return len(self.layers[0].attention.cos_sin)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.attention.cache_spec for layer in self.layers]

    @property
    def nbytes(self) -> int:
        """The memory that the weights take, counting shared tensors once."""
        return sum(dict(_holdings(self)).values())

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """Run one step, writing to each layer's cache. Return the normed hidden states [tokens, hidden]."""
        planners = dict(zip(batch.layer_tables, self.layers, strict=True))
        pages = {group: layer.attention.plan(batch, group) for group, layer in planners.items()}
        norms = [*(layer.attention_norm for layer in self.layers), self.norm]

        x = kernels.gather_rows(self.embedding, batch.tokens).to(self.dtype)
        x, residual = kernels.add_rms_norm(x, None, norms[0].weight, norms[0].eps, scale=self.embedding_scale)
        for layer, cache, group, after in zip(
            self.layers, caches, batch.layer_tables, norms[1:], strict=True
        ):
            x = layer.attention(x, cache, pages[group])
            if self.communicator:
                x = self.communicator.sum(x)
            x, residual = layer.feed_forward(
                x,
                residual,
                layer.feed_forward_norm,
                after,
                self.residual_scale,
                batch.live,
                self.communicator,
            )
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size] float32. Its rows may be strided."""
        logits = kernels.linear(hidden, self.head, out_dtype=torch.float32, prefetch=True)
        return (self.communicator.join_columns(logits) if self.communicator else logits)[:, : self.vocab_size]


def _holdings(part: object) -> Iterator[tuple[object, int]]:
    """Each owner of memory within `part`, and its size."""
    if isinstance(part, Tensor):
        yield part.untyped_storage(), part.untyped_storage().nbytes()
    elif isinstance(part, PackedWeights):
        yield id(part), part.nbytes
    elif is_dataclass(part):
        yield from _holdings(list(vars(part).values()))
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _holdings(item)
