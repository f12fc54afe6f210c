"""NVFP4, INT4 and FP8 by row, against each format's own arithmetic."""

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.types import SwiGLU
from tests.kernels.compare import TENSOR_CORES, assert_close
from tests.kernels.inputs import FP8, choose_experts, randn, random_bits, sanitized

FORMATS = [sanitized(name) for name in ("nvfp4", "int4", "int4-zeros", "fp8-rows")]


def quantized(name, groups, rows, columns, device):
    """The arguments of `pack_weights`, and the float32 weights that they stand for."""
    row_scales = (1 + torch.rand(groups, rows, device=device)) / (100 * columns**0.5)
    if name == "fp8-rows":
        weight = (torch.randn(groups, rows, columns, device=device) * 128).clamp_(-448, 448).to(FP8)
        return {"weight": weight, "row_scales": row_scales}, weight.float() * row_scales[..., None]
    weight = random_bits(groups, rows, columns // 2, device=device, dtype=torch.uint8)
    codes = torch.stack([weight & 15, weight >> 4], 3).flatten(2).long()
    if name == "nvfp4":
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
        every = torch.randint(127, (groups, rows, columns // 16), device=device)  # zero and subnormals too
        scales = every.byte().view(FP8)
        values = torch.cat([magnitudes, -magnitudes])[codes] * scales.float().repeat_interleave(16, 2)
        return {"weight": weight, "scales": scales, "row_scales": row_scales}, values * row_scales[..., None]
    size = 32 if name == "int4" else 128
    scales = randn(groups, rows, -(-columns // size), device=device, scale=0.2 / columns**0.5).float()
    zeros = None if name == "int4" else torch.randint(16, scales.shape, device=device).byte()
    block = torch.arange(columns, device=device) // size
    values = (codes - (8 if zeros is None else zeros[..., block])) * scales[..., block]
    return {"weight": weight, "scales": scales, "zeros": zeros, "block": (1, size)}, values


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("name", FORMATS)
def test_each_weight(device, name):
    arguments, values = quantized(name, 1, 136, 224, device)
    x = torch.eye(224, dtype=torch.bfloat16, device=device)  # single weights, so none can hide in a sum
    packed = kernels.pack_weights(**arguments)
    for tokens in x, x[-3:]:
        assert_close(kernels.linear(tokens, packed), values[0].T[-len(tokens) :].bfloat16(), noise=0)


@pytest.mark.parametrize("tokens", [1, 11, 140, 1100])
@pytest.mark.parametrize("name", FORMATS)
def test_experts(device, name, tokens):
    arguments, _ = quantized(name, 8, 272, 352, device)
    if "int4" in name:  # so that bf16 holds the weights exactly
        arguments["scales"] = arguments["scales"].abs().log2().round().exp2()
    arguments |= {"bias": randn(8, 272, device=device), "activation": SwiGLU()}
    offsets, source, _ = reference.order_rows(choose_experts(tokens, 8, 2, device, skewed=True), 8)
    x = randn(tokens, 352, device=device)
    out = kernels.grouped_linear(x, kernels.pack_weights(**arguments), offsets, source)
    want = reference.grouped_linear(x, reference.pack_weights(**arguments), offsets, source)
    assert_close(out, want, TENSOR_CORES)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("tokens", [1, 40, 512])
def test_float32_logits_of_a_packed_head(device, tokens):
    arguments, values = quantized("nvfp4", 1, 4104, 1024, device)
    x = randn(tokens, 1024, device=device)
    out = kernels.linear(x, kernels.pack_weights(**arguments), out_dtype=torch.float32, prefetch=True)
    assert_close(out, x.float() @ values[0].T, TENSOR_CORES)
