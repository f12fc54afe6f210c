"""Choosing experts, sorting tokens by expert, and summing the experts' results."""

import math

import numpy as np
import torch
from torch import Tensor

from minimoe.kernels.reference.copy import gather_rows
from minimoe.kernels.reference.norm import add_rms_norm, rms_norm
from minimoe.kernels.types import Gating, Router, RowOrder


def _ranks(scores: Tensor) -> Tensor:
    """Finite sort keys in the scores' order, with NaN last, so that -inf is free to mean "never"."""
    return scores.double().nan_to_num(nan=-1e301, neginf=-1e300, posinf=1e300)


def _best(keys: Tensor, k: int) -> Tensor:
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def route(logits: Tensor, gating: Gating, *, live: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each token's weights and experts, best first, with ties going to the lower expert."""
    tokens = len(logits)
    count = logits.shape[1] - gating.gated_shared
    logits, shared_gate = logits.float().tensor_split([count], 1)
    scores = logits.softmax(-1) if gating.scoring == "softmax" else logits.sigmoid()
    if gating.bias is not None:
        keys = _ranks(scores + gating.bias)
    else:
        keys = _ranks(scores if gating.groups > 1 else logits)
    if gating.groups > 1:
        grouped = keys.view(tokens, gating.groups, count // gating.groups)
        chosen = _best(grouped.topk(gating.group_top).values.sum(-1).float(), gating.top_groups)
        closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, chosen, False)
        keys = grouped.masked_fill(closed[..., None], -math.inf).flatten(1)
    experts = _best(keys, gating.k)
    weights = scores.gather(1, experts)
    if gating.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if gating.scale != 1:
        weights = weights * gating.scale
    if gating.expert_scales is not None:
        weights = weights * gating.expert_scales[experts]
    if gating.shared:
        shared = torch.arange(count, count + gating.shared, device=logits.device).expand(tokens, -1)
        experts = torch.cat([experts, shared], 1)
        weight = shared_gate.sigmoid() if gating.gated_shared else weights.new_ones(1)
        weights = torch.cat([weights, weight.expand(shared.shape)], 1)
    if live is not None and (end := max(0, int(live))) < tokens:
        weights[end:], experts[end:] = 0, -1
    return weights, experts.int()


def order_rows(experts: Tensor, num_experts: int, *, first: int = 0) -> RowOrder:
    """Sort the choices by expert, skipping experts outside `[first, first + num_experts)`."""
    chosen = experts.cpu().numpy().ravel()
    held = (first <= chosen) & (chosen < first + num_experts)
    keys = np.where(held, chosen - first, num_experts)
    choices = keys.argsort(kind="stable")
    offsets = keys[choices].searchsorted(np.arange(num_experts + 1))
    rows = np.where(held, choices.argsort(), -1).reshape(experts.shape)
    parts = offsets, choices // experts.shape[1], rows
    return RowOrder(*(torch.as_tensor(part.astype(np.int32), device=experts.device) for part in parts))


def permute(x: Tensor, experts: Tensor, num_experts: int, *, first: int = 0) -> tuple[Tensor, RowOrder]:
    """Copy each token to the rows that `order_rows` gives its choices."""
    order = order_rows(experts, num_experts, first=first)
    return x[order.source], order


def _weighted_sum(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    total = rows.new_zeros(len(index), rows.shape[1], dtype=torch.float32)
    for choice, weight in zip(index.T, weights.T, strict=True):
        total.addcmul_(gather_rows(rows, choice), weight[:, None])
    return total


def unpermute(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's rows by weight, skipping negative indices."""
    return _weighted_sum(rows, index, weights).to(rows.dtype)


def unpermute_add_rms_norm(
    rows: Tensor,
    index: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`unpermute`, then `add_rms_norm`, with no rounding in between."""
    return add_rms_norm(_weighted_sum(rows, index, weights), residual, weight, eps, scale=scale)


def join_branches(
    rows: Tensor,
    index: Tensor | None,
    weights: Tensor | None,
    dense: Tensor,
    residual: Tensor,
    norms: Tensor,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Norm the experts' sum, the dense branch, and their sum. Add that to the residual, and scale it."""
    experts = rows.float() if index is None or weights is None else _weighted_sum(rows, index, weights)
    both = rms_norm(experts, norms[0], eps) + rms_norm(dense.float(), norms[1], eps)
    total = (scale * (residual + rms_norm(both, norms[2], eps))).to(residual.dtype)
    return rms_norm(total, weight, eps), total


def add_norm_route(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    router: Router,
    *,
    scale: float = 1.0,
    live: Tensor | None = None,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, RowOrder]:
    """`add_rms_norm`, float32 router logits of the rounded result, `route` and `order_rows`."""
    y, residual = add_rms_norm(x, residual, weight, eps, scale=scale)
    seen = y if router.norm is None else rms_norm(residual, router.norm, eps)
    logits = seen.float() @ router.weight.float().T
    if router.bias is not None:
        logits += router.bias
    weights, experts = route(logits, router.gating, live=live)
    if wanted is not None:
        weights[wanted < 0] = 0
        experts[wanted < 0] = -1
    return y, residual, weights, order_rows(experts, len(router.held), first=router.held.start)
