"""RMSNorm, alone and fused with what comes before it."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row to a root mean square of one, then by `weight`."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the norm of the rounded `residual + scale * x`, and that sum. None counts as zero."""
    total = x.float() * scale
    if residual is not None:
        total += residual
    total = total.to(x.dtype if residual is None else residual.dtype)
    return rms_norm(total, weight, eps), total
