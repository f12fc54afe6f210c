"""The dense and the grouped product."""

from typing import NamedTuple

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.runtime import jit
from minimoe.kernels.types import GEGLU, SwiGLU
from tests.kernels.compare import BF16_OPERAND, FP8_SUMS, TENSOR_CORES, assert_close, assert_equal
from tests.kernels.inputs import FP8, NAN, choose_experts, expert_weights, ints, randn, sanitized, strided

CLAMPED = SwiGLU(alpha=1.702, limit=7.0, shift=1.0)


class Stack(NamedTuple):
    format: str
    rows: int
    columns: int
    activation: SwiGLU | None = None
    bias: bool = False
    block: tuple[int, int] = (128, 128)


STACKS = {
    "gpt-oss-up": Stack("mxfp4", 5760, 2880, CLAMPED, bias=True),
    "gpt-oss-down": Stack("mxfp4", 2880, 2880, bias=True),
    "granite-up": Stack("plain", 1024, 1024, SwiGLU()),
    "granite-down": Stack("plain", 1024, 512),
    "qwen3-fp8-up": Stack("fp8", 1536, 2048, SwiGLU()),
    "qwen3-fp8-down": Stack("fp8", 2048, 768),
    "deepseek-up": Stack("plain", 2816, 2048, SwiGLU()),
    "gemma-up": Stack("plain", 1408, 2816, GEGLU),
    "ragged-plain": Stack("plain", 200, 328, bias=True),
    "ragged-mxfp4": Stack("mxfp4", 272, 96, CLAMPED, bias=True),
    "ragged-fp8": Stack("fp8", 328, 200, bias=True, block=(8, 128)),
}


def pack(stack, weight, scales):
    """The stack as the kernel takes it, and as its twin does."""
    bias = randn(*weight.shape[:2], device=weight.device) if stack.bias else None
    options = {"activation": stack.activation, "block": stack.block}
    return (
        kernels.pack_weights(weight, scales, bias, **options),
        reference.pack_weights(weight, scales, bias, **options),
    )


def make_stack(name, groups, device):
    stack = STACKS[name]
    return pack(stack, *expert_weights(stack.format, groups, *stack[1:3], device, block=stack.block))


def check_product(x, weights, offsets=None, source=None, prefetch=False):
    packed, plain = weights
    out = kernels.grouped_linear(x, packed, offsets, source, prefetch=prefetch)
    want = reference.grouped_linear(x, plain, offsets, source)
    assert out.shape == want.shape
    used = slice(None if offsets is None else int(offsets[-1]))
    name = f"{len(out)} rows, offsets {None if offsets is None else offsets[:10].tolist()}"
    assert_close(out[used], want[used], TENSOR_CORES, name)
    again = kernels.grouped_linear(x, packed, offsets, source, prefetch=prefetch)
    assert_equal(again[used], out[used], f"a second run of {name}")


def check_routed(weights, tokens, k, *, skewed=False, held=None, scale=2.0):
    """Gate-up stacks gather their rows, as in a layer; the others take sorted rows and prefetch."""
    groups, _, columns = weights[1].shape
    device = weights[1].data.device
    order = reference.order_rows(choose_experts(tokens, held or groups, k, device, skewed=skewed), groups)
    used = int(order.offsets[-1])
    if weights[1].activation:
        order.source[used:] = 2**31 - 1
        x = strided(randn(tokens, columns, device=device, scale=scale))
        check_product(x, weights, order.offsets, order.source)
    else:
        x = randn(tokens * k, columns, device=device, scale=scale)
        x[used:] = NAN
        check_product(x, weights, order.offsets, prefetch=True)


@pytest.mark.parametrize("name", [sanitized(n) if n.startswith("ragged") else n for n in STACKS])
@pytest.mark.parametrize("tokens", [1, 4, 11, 40, 140, 330, 1100])
def test_grouped_linear(device, name, tokens):
    weights = make_stack(name, 8, device)
    check_routed(weights, tokens, 2)
    check_routed(weights, tokens, 2, skewed=True)


@pytest.mark.parametrize("name", ["gpt-oss-up", "gpt-oss-down"])
def test_a_whole_gpt_oss_layer(device, name):
    weights = make_stack(name, 32, device)
    for tokens in (1, 32, 64, 256, 500, 2100):
        check_routed(weights, tokens, 4)


@pytest.mark.parametrize("name", ["gpt-oss-up", "gpt-oss-down", "qwen3-fp8-up", "granite-up"])
@pytest.mark.parametrize("mean", [32, 60, 1100])
def test_tiles_of_middling_and_long_groups(device, name, mean):
    check_routed(make_stack(name, 2, device), 2 * mean, 1, skewed=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_grouped_mlp_leaves_the_rows_of_no_group(device, tokens):
    gate_up, plain_gate_up = make_stack("ragged-mxfp4", 257, device)
    down, plain_down = pack(Stack("plain", 200, 136), *expert_weights("plain", 257, 200, 136, device))
    order = reference.order_rows(choose_experts(tokens, 300, 9, device, skewed=True), 300)
    offsets, x = order.offsets[2:260].clone(), randn(tokens, 96, device=device)
    want = randn(9 * tokens, 200, device=device)
    got = kernels.grouped_mlp(x, gate_up, down, offsets, order.source, out=want.clone())
    reference.grouped_mlp(x, plain_gate_up, plain_down, offsets, order.source, out=want)
    assert_close(got, want, BF16_OPERAND)


@pytest.mark.parametrize("groups", [3, 257, 512])
@pytest.mark.parametrize("tokens", [1, 300, 9000])
def test_expert_counts(device, groups, tokens):
    check_routed(make_stack("ragged-mxfp4", groups, device), tokens, min(groups, 9), skewed=True)


@pytest.mark.parametrize("name", ["ragged-plain", "ragged-mxfp4"])
@pytest.mark.parametrize("tokens", [4, 13, 1100])
def test_rows_of_experts_held_elsewhere_are_left_out(device, name, tokens):
    check_routed(make_stack(name, 8, device), tokens, 2, held=24)


@pytest.mark.parametrize("size", [8, 16, 32, 64, 128, 256])
def test_groups_that_end_beside_a_tile_edge(device, size):
    offsets = ints([0, 0, size - 1, size, 0, size + 1, 1, 2 * size, 0], device).cumsum(0).int()
    x = randn(int(offsets[-1]), 328, device=device)
    check_product(x, make_stack("ragged-plain", 8, device), offsets)


@pytest.mark.parametrize("tokens", [1, 1100])
def test_no_group_has_a_row(device, tokens):
    x = torch.full((tokens, 328), NAN, dtype=torch.bfloat16, device=device)
    check_product(x, make_stack("ragged-plain", 8, device), ints([0] * 9, device))


@pytest.mark.parametrize("name", ["granite-up", "ragged-plain", "ragged-fp8"])
@pytest.mark.parametrize("tokens", [1, 7, 40, 777])
def test_one_group_without_offsets(device, name, tokens):
    x = strided(randn(tokens, STACKS[name].columns, device=device))
    check_product(x, make_stack(name, 1, device), prefetch=True)


@pytest.mark.parametrize("tokens", [8, 100, 512, 1000, 2048])
def test_one_long_matrix_in_every_tiling(device, tokens):
    weights = pack(Stack("plain", 2048, 10944), *expert_weights("plain", 1, 2048, 10944, device))
    check_product(randn(tokens, 10944, device=device), weights)


@pytest.mark.parametrize("name", ["gpt-oss-up", "granite-up", "qwen3-fp8-down"])
@pytest.mark.parametrize("tokens", [13, 1100])
def test_large_activations(device, name, tokens):
    weights = make_stack(name, 8, device)
    check_routed(weights, tokens, 2, scale=1e5 if STACKS[name].format == "fp8" else 30.0)


@pytest.mark.parametrize("tokens", [13, 1100])
@pytest.mark.parametrize(("low", "high"), [(125, 136), (100, 160), (90, 100)])
def test_mxfp4_scale_range(device, tokens, low, high):
    stack = Stack("mxfp4", 136, 96)
    weight, scales = expert_weights("mxfp4", 8, 136, 96, device)
    scales.random_(low, high)
    packed, plain = pack(stack, weight, scales)
    x = torch.eye(96, dtype=torch.bfloat16, device=device).repeat(24, 1)[: 2 * tokens]
    offsets = torch.linspace(0, len(x), 9, device=device).int()
    out = kernels.grouped_linear(x, packed, offsets)  # single weights, so small ones cannot hide in a sum
    assert_close(out, reference.grouped_linear(x, plain, offsets), noise=0)


@pytest.mark.also_on_cpu
def test_mxfp4_codes(device):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    values = torch.cat([values, -values])
    weight, scales = expert_weights("mxfp4", 1, 136, 96, device)
    codes = torch.stack([weight[0] & 15, weight[0] >> 4], dim=2).flatten(1)
    want = values[codes.long()] * torch.exp2(scales[0].float() - 127).repeat_interleave(32, 1)
    x = torch.eye(96, dtype=torch.bfloat16, device=device)
    assert_close(kernels.grouped_linear(x, kernels.pack_weights(weight, scales)), want.T.bfloat16(), noise=0)


@pytest.mark.also_on_cpu
def test_fp8_codes_and_blocks(device):
    codes = torch.randint(256, (1, 328, 200), dtype=torch.uint8, device=device)
    weight = codes.masked_fill(codes & 127 == 127, 0).view(FP8)  # all but NaN
    scales = torch.rand(1, 41, 2, device=device) + 0.1
    want = weight[0].float() * scales[0].repeat_interleave(8, 0).repeat_interleave(128, 1)[:, :200]
    x = torch.eye(200, dtype=torch.bfloat16, device=device)
    out = kernels.grouped_linear(x, kernels.pack_weights(weight, scales, block=(8, 128)))
    assert_close(out, want.T.bfloat16(), noise=0)


@pytest.mark.parametrize("tokens", [13, 1100])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e7])
def test_fp8_scales_that_are_no_power_of_two(device, tokens, size):
    stack = STACKS["qwen3-fp8-down"]
    weight, scales = expert_weights("fp8", 8, stack.rows, stack.columns, device)
    packed, plain = pack(stack, weight, scales * size * (1 + torch.rand_like(scales)))
    x, offsets = randn(2 * tokens, 768, device=device), torch.linspace(0, 2 * tokens, 9, device=device).int()
    out = kernels.grouped_linear(x, packed, offsets)
    assert_close(out, reference.grouped_linear(x, plain, offsets), BF16_OPERAND)


@pytest.mark.parametrize(
    "stack",
    [
        STACKS["qwen3-fp8-up"],
        STACKS["qwen3-fp8-down"],
        sanitized(Stack("fp8", 328, 256, None, True, (8, 128))),
    ],
)
def test_fp8_activations(device, stack):
    weight, scales = expert_weights("fp8", 8, stack.rows, stack.columns, device, block=stack.block)
    scales *= 1 + torch.rand_like(scales)
    scales[1, 0, 1] = 0
    bias = randn(8, stack.rows, device=device) if stack.bias else None
    options = {"activation": stack.activation, "block": stack.block}
    if not jit.target(device).hopper:
        with pytest.raises(ValueError, match="fp8_activations needs a Hopper GPU"):
            kernels.pack_weights(weight, scales, bias, **options, fp8_activations=True)
        return
    packed, twin = (
        m.pack_weights(weight, scales, bias, **options, fp8_activations=True) for m in (kernels, reference)
    )
    unrounded = kernels.pack_weights(weight, scales, bias, **options)
    for tokens in 511, 512, 1100:
        x = strided(randn(tokens, stack.columns, device=device))
        x *= torch.logspace(-2, 1, tokens, device=device)[:, None]
        x[7] = 0
        offsets, source, _ = reference.order_rows(choose_experts(tokens, 8, 2, device, skewed=True), 8)
        out, exact = (kernels.grouped_linear(x, weights, offsets, source) for weights in (packed, unrounded))
        if len(source) < 1024:
            assert_equal(out, exact)
        else:
            assert_close(out, reference.grouped_linear(x, twin, offsets, source), FP8_SUMS)
            assert 0.01 < (out - exact).float().norm() / exact.float().norm() < 0.05  # three bits of mantissa


@pytest.mark.also_on_cpu
def test_swiglu_formula(device):
    x, weight = torch.eye(9, 1024, device=device).bfloat16(), randn(1, 1024, 1024, device=device, scale=6.0)
    gate, up = (x.double() @ weight[0].double().T).chunk(2, dim=1)
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    want = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    out = kernels.grouped_linear(x, kernels.pack_weights(weight, activation=CLAMPED))
    assert_close(out, want.bfloat16(), 1e-4)


@pytest.mark.also_on_cpu
def test_geglu_formula(device):
    x, weight = torch.eye(9, 1024, device=device).bfloat16(), randn(1, 1024, 1024, device=device, scale=3.0)
    gate, up = (x.double() @ weight[0].double().T).chunk(2, dim=1)
    want = torch.nn.functional.gelu(gate, approximate="tanh") * up
    assert_close(
        kernels.grouped_linear(x, kernels.pack_weights(weight, activation=GEGLU)), want.bfloat16(), 1e-4
    )


@pytest.mark.parametrize(("outputs", "columns"), [sanitized(256, 512), (512, 192), (512, 128), (40, 24)])
def test_head_linear(device, outputs, columns):
    weight = randn(20, outputs, columns, device=device, scale=columns**-0.5)
    for tokens in 1, 9, 32:
        x = randn(tokens, 20, columns + 64, device=device)[..., :columns]
        assert_close(
            kernels.head_linear(x, weight, prefetch=True), reference.head_linear(x, weight), TENSOR_CORES
        )


@pytest.mark.parametrize("tokens", [3, 300])
def test_head_linear_into_a_wider_tensor(device, tokens):
    x, weight = randn(tokens, 20, 192, device=device), randn(20, 512, 192, device=device)
    wider = torch.zeros(tokens, 20, 576, dtype=x.dtype, device=device)
    kernels.head_linear(x, weight, out=wider[..., :512])
    assert_close(wider[..., :512], reference.head_linear(x, weight), TENSOR_CORES)
    assert not wider[..., 512:].any()


def test_cublas_sums_in_float32_and_its_switch_is_left_alone(device):
    """Few outputs and a long row, which cuBLAS cuts into parts."""
    for tokens, rows, columns in (17, 512, 16384), (32, 2048, 4096), (64, 64, 8192), (128, 576, 7168):
        x, weight = randn(tokens, columns, device=device), randn(rows, columns, device=device)
        assert_close(kernels.linear(x, weight), reference.linear(x, weight), TENSOR_CORES)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


DENSE = [(5120, 2880), (2880, 4096), (2048, 1024), (576, 7168), (200, 328)]
COUNTS = [(1, 2, 7, 8), (9, 16), (17, 32, 33, 64, 300)]  # the last go to cuBLAS, on which racecheck aborts


@pytest.mark.parametrize(
    ("rows", "columns", "tokens"),
    [
        sanitized(*shape, tokens) if shape[0] == 200 and max(tokens) <= 16 else (*shape, tokens)
        for shape in DENSE
        for tokens in COUNTS
    ],
    ids=str,
)
def test_linear(device, rows, columns, tokens):
    weight = randn(rows, columns, device=device, scale=columns**-0.5)
    for count in tokens:
        x = strided(randn(count, columns, device=device))
        bias = randn(rows, device=device) if rows != 2048 else None
        out = kernels.linear(x, weight, bias, prefetch=count % 2 == 1)
        assert_close(out, reference.linear(x, weight, bias), TENSOR_CORES, f"{count} tokens")


@pytest.mark.parametrize("vocab", [49_216, 201_088])
def test_float32_logits(device, vocab):
    width = 2880 if vocab == 201_088 else 1024
    weight = torch.randn(vocab, width, device=device, dtype=torch.bfloat16)
    for tokens in (1, 16, 100):
        x = randn(tokens, width, device=device)
        want = reference.linear(x, weight, out_dtype=torch.float32)
        out = kernels.linear(x, weight, out_dtype=torch.float32, prefetch=True)
        assert_close(out, want, TENSOR_CORES, f"{tokens} tokens")


@pytest.mark.parametrize("tokens", [1, 40, 777])
def test_linear_on_packed_fp8(device, tokens):
    packed, plain = make_stack("ragged-fp8", 1, device)
    x = randn(tokens, 200, device=device)
    assert_close(kernels.linear(x, packed, prefetch=True), reference.linear(x, plain), TENSOR_CORES)


@pytest.mark.also_on_cpu
def test_linear_formula_and_nan_stays_in_its_row(device):
    x, weight, bias = (  # small integers, whose sums are exact
        torch.randint(-1, 2, shape, device=device).bfloat16() for shape in ((7, 328), (200, 328), (200,))
    )
    x[1::2] = NAN
    want = torch.nn.functional.linear(x[::2].double(), weight.double(), bias.double())
    assert_close(kernels.linear(x, weight, bias)[::2], want.bfloat16(), noise=0)


@pytest.mark.also_on_cpu
def test_empty(device):
    x = randn(0, 328, device=device)
    packed, _ = make_stack("ragged-plain", 8, device)
    assert kernels.grouped_linear(x, packed, ints([0] * 9, device)).shape == (0, 200)
    assert kernels.linear(x, randn(200, 328, device=device)).shape == (0, 200)
