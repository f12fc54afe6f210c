"""Every route that a product takes on the CPU gives the same result."""

import pytest
import torch

from minimoe import kernels
from minimoe.kernels.cpu import product


@pytest.mark.parametrize("instructions", [True, False], ids=["as-detected", "no-bf16-instructions"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("counts", [[1, 0, 2, 3, 5, 17, 261], [0, 1, 1, 0, 1]], ids=["mixed", "one-each"])
def test_routes_agree(monkeypatch, instructions, dtype, counts):
    if not instructions:
        monkeypatch.setattr(product, "_has_bf16_instructions", lambda: False)
    torch.manual_seed(0)
    weight = (torch.randn(len(counts), 1032, 1048) / 32).bfloat16()
    x = torch.randn(sum(counts), 1056).to(dtype)[:, :1048]
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    pairs = list(zip(x.split(counts), weight, strict=True))
    expected = torch.cat([rows.double() @ matrix.double().T for rows, matrix in pairs])

    packed = kernels.pack_weights(weight)
    assert packed.nbytes == weight.nbytes
    for actual in kernels.grouped_linear(x, packed, offsets), torch.cat([kernels.linear(*p) for p in pairs]):
        rounding = 2**-8 if dtype == torch.bfloat16 else 0
        torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=rounding)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(("shape", "most"), [((32, 1024), 0), ((512, 512), 64)])
def test_onednn_is_given_few_shapes(monkeypatch, shape, most):
    """It keeps code for each, so a server's memory would creep as new step sizes come."""
    monkeypatch.setattr(product, "_has_bf16_instructions", lambda: True)
    seen = set()
    monkeypatch.setattr(product.functional, "linear", lambda x, _: seen.add(len(x)) or x)
    weight = torch.zeros(shape, dtype=torch.bfloat16)
    for rows in range(3, 1025):
        product.product(weight.new_zeros(rows, shape[1]), weight)
    assert most // 2 <= len(seen) <= most


@pytest.mark.parametrize("tokens", [0, 1, 64, 65])
@pytest.mark.parametrize("lowest", [0, -1])
def test_the_sum_of_experts_has_the_oracles_bits(tokens, lowest):
    torch.manual_seed(0)
    rows, residual, gain = (torch.randn(*shape, 72).bfloat16() for shape in ([9], [tokens], []))
    index = torch.randint(lowest, 9, (tokens, 8), dtype=torch.int32)
    arguments = rows, index, torch.rand(tokens, 8), residual, gain, 1e-6
    got, want = (m.unpermute_add_rms_norm(*arguments, scale=0.22) for m in (kernels, kernels.reference))
    torch.testing.assert_close(got, want, atol=0, rtol=0)
