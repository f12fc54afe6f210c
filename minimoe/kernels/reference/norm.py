"""RMSNorm, alone and fused with what comes before it."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row to a root mean square of one, then by `weight`."""
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: float = 1.0,
    pre_norm: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the norm of the rounded `residual + scale * x`, and that sum. None counts as zero."""
    dtype = x.dtype if residual is None else residual.dtype
    term = x.float() if pre_norm is None else rms_norm(x.float(), pre_norm, eps)
    total = (term * scale if residual is None else residual.float().add(term, alpha=scale)).to(dtype)
    return rms_norm(total, weight, eps), total
