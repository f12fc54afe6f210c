"""Random inputs that several test files need."""

import math

import pytest
import torch

NAN = math.nan
FP8 = torch.float8_e4m3fn


def sanitized(*values):
    """A test case that also runs under compute-sanitizer."""
    return pytest.param(*values, marks=pytest.mark.sanitize)


def randn(*shape, device, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def random_bits(*shape, device, dtype):
    """Any bit pattern, NaN included."""
    count = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (count,), device=device, dtype=torch.uint8).view(dtype).view(shape)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def strided(x, margin=8):
    """`x` as the middle columns of a wider matrix of NaN."""
    wide = torch.full((len(x), x.shape[1] + 2 * margin), NAN, dtype=x.dtype, device=x.device)
    return wide[:, margin : margin + x.shape[1]].copy_(x)


def choose_experts(tokens, experts, k, device, *, skewed=False):
    """Distinct experts for each token. Skewed: one takes every token, and a third of them take none."""
    liking = torch.rand(tokens, experts, device=device)
    if skewed:
        liking *= torch.rand(experts, device=device) ** 2
        liking[:, ::3] -= 2
        liking[:, min(1, experts - 1)] = 2
    return liking.topk(k).indices.int()


def expert_weights(format, groups, rows, columns, device, *, block=(128, 128)):
    """A stack that bf16 holds exactly, and its scales. Its products with unit inputs are of unit size."""
    size = columns**-0.5
    if format == "plain":
        return randn(groups, rows, columns, device=device, scale=size), None
    if format == "mxfp4":
        middle = 127 + round(math.log2(size / 4))
        scales = torch.randint(middle - 2, middle + 2, (groups, rows, columns // 32), device=device)
        return random_bits(groups, rows, columns // 2, device=device, dtype=torch.uint8), scales.byte()
    weight = (torch.randn(groups, rows, columns, device=device) * 128).clamp_(-448, 448).to(FP8)
    blocks = (groups, -(-rows // block[0]), -(-columns // block[1]))
    return weight, 2.0 ** (round(math.log2(size / 128)) + torch.randint(-2, 2, blocks, device=device))
