"""The weighted sum of a token's experts on the CPU, where a few tokens are bound by the count of calls."""

import torch
from torch import Tensor

from minimoe.kernels import reference

_FEW_TOKENS = 64  # whose rows, all gathered at once, stay in the CPU's cache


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
    if len(index) > _FEW_TOKENS or not index.numel() or int(index.min()) < 0:
        return reference.unpermute_add_rms_norm(rows, index, weights, residual, weight, eps, scale=scale)
    terms = torch.embedding(rows, index).float()
    total = torch.zeros_like(terms[:, 0])
    for term, share in zip(terms.unbind(1), weights[:, :, None].unbind(1), strict=True):
        total.addcmul_(term, share)  # in the oracle's order, so that a step's size changes no bit
    return reference.add_rms_norm(total, residual, weight, eps, scale=scale)
