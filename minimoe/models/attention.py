"""A layer's attention: grouped heads, or DeepSeek's latent form."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PAGE_SIZE, AttentionPlan
from minimoe.models.batch import Batch, CacheSpec
from minimoe.models.communicator import Communicator
from minimoe.models.parts import Linear, Norm


class Pages(NamedTuple):
    """A step as the layers of one page group see it."""

    positions: Tensor
    locations: Tensor
    plan: AttentionPlan


def _pages(batch: Batch, group: int, heads: int, kv_heads: int, window: int | None, latent: bool) -> Pages:
    plan = kernels.plan_attention(
        batch.starts,
        batch.lengths,
        batch.slots,
        batch.page_tables[group],
        tokens=len(batch.tokens),
        heads=heads,
        kv_heads=kv_heads,
        window=window,
        prefill=batch.prefill,
        latent=latent,
    )
    return Pages(batch.positions, batch.locations[group], plan)


def _norm_across(communicator: Communicator, qkv: Tensor, weights: tuple[Tensor, Tensor], eps: float) -> None:
    """Norm queries and keys in place, over all ranks' heads. A mean of means allows for repeated KV heads."""
    parts = qkv.split([len(weights[0]), len(weights[1]), len(weights[1])], 1)[:2]
    means = communicator.sum(torch.stack([part.float().square().mean(1, keepdim=True) for part in parts]))
    for part, factor, weight in zip(
        parts, torch.rsqrt(means / communicator.size + eps), weights, strict=True
    ):
        part.copy_(part * factor * weight)


@dataclass(frozen=True)
class GQA:
    """Attention in which several query heads may share a key and value head."""

    qkv: Linear
    out: Linear
    cos_sin: Tensor  # [positions, head size]
    heads: int
    kv_heads: int
    scale: float
    window: int | None = None
    sinks: Tensor | None = None  # [heads] float32
    q_norm: Tensor | None = None  # over each head or the whole projection, by its length
    k_norm: Tensor | None = None
    eps: float = 0.0
    clip: float | None = None
    communicator: Communicator | None = None  # the ranks that a norm over the whole projection spans

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec((2, self.kv_heads, PAGE_SIZE, self.cos_sin.shape[1]), self.window)

    def plan(self, batch: Batch, group: int) -> Pages:
        return _pages(batch, group, self.heads, self.kv_heads, self.window, latent=False)

    def __call__(self, x: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        qkv, q_norm, k_norm = self.qkv(x), self.q_norm, self.k_norm
        if self.communicator and q_norm is not None and k_norm is not None:
            _norm_across(self.communicator, qkv, (q_norm, k_norm), self.eps)
            q_norm = k_norm = None
        q = kernels.rope_and_store(
            qkv,
            pages.positions,
            self.cos_sin,
            cache,
            pages.locations,
            q_norm=q_norm,
            k_norm=k_norm,
            eps=self.eps,
            clip=self.clip,
            prefetch=True,
        )
        mixed = kernels.attention(q, cache, pages.plan, scale=self.scale, sinks=self.sinks, prefetch=True)
        return self.out(mixed.flatten(1))


@dataclass(frozen=True)
class MLA:
    """Attention that caches one latent a token, and never expands it to keys and values.

    Each head's key matrix is applied to its query instead, and its value matrix to its result.
    """

    down: Linear  # to [query or its low-rank form, latent, rotary key]
    q_up: tuple[Norm, Linear] | None  # from the low-rank query, if there is one
    latent_norm: Norm
    key_up: Tensor  # [heads, unrotated size, latent]
    value_up: Tensor  # [heads, value size, latent]
    out: Linear
    cos_sin: Tensor  # [positions, rotary size]
    scale: float

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec((PAGE_SIZE, self.key_up.shape[2] + self.cos_sin.shape[1]), None)

    def plan(self, batch: Batch, group: int) -> Pages:
        return _pages(batch, group, len(self.key_up), 1, None, latent=True)

    def __call__(self, x: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        heads, unrotated, latent = self.key_up.shape
        projected = self.down(x)
        q, kv = projected[:, : -cache.shape[2]], projected[:, -cache.shape[2] :]
        if self.q_up is not None:
            norm, up = self.q_up
            q = up(kernels.rms_norm(q, norm.weight, norm.eps))
        q = q.unflatten(1, (heads, -1))
        q = kernels.rope_and_store_latent(
            torch.bmm(q[..., :unrotated].transpose(0, 1), self.key_up).transpose(0, 1),
            q[..., unrotated:],
            kv,
            pages.positions,
            self.cos_sin,
            cache,
            pages.locations,
            norm=self.latent_norm.weight,
            eps=self.latent_norm.eps,
        )
        mixed = kernels.attention(q, cache, pages.plan, scale=self.scale, value_dim=latent, prefetch=True)
        values = x.new_empty(len(x), heads, self.value_up.shape[1])
        torch.bmm(mixed.transpose(0, 1), self.value_up.mT, out=values.transpose(0, 1))
        return self.out(values.flatten(1))
