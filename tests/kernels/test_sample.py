"""Sampling, and the operators that edit and score logits."""

import math

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from tests.kernels.compare import assert_close, assert_equal
from tests.kernels.inputs import NAN, ints, randn, random_bits, sanitized, strided

F32 = torch.float32
VOCABS = [201_088, sanitized(49_155), 37]
SETTINGS = [  # temperature, top_k, top_p, min_p
    (1.0, 0, 1.0, 0.0),
    (0.0, 0, 1.0, 0.0),
    (0.7, 20, 1.0, 0.0),
    (1.0, -1, 0.9, 0.0),
    (1.3, 0, 1.0, 0.05),
    (0.6, 20, 0.8, 0.02),
    (5.0, 3000, 0.5, 0.0),
    (5.0, 1, 1.0, 0.0),
    (5.0, 0, 1e-6, 0.0),
    (5.0, 2**31 - 1, 1.0, 1.0),
    (2e-5, 0, 0.95, 0.0),
]


def make_logits(rows, vocab, device):
    """As the head leaves them: the first columns of a wider matrix."""
    wide = torch.full((rows, vocab // 64 * 64 + 64), 1e9, device=device)
    return wide[:, :vocab].copy_(randn(rows, vocab, device=device, dtype=F32, scale=3.0))


def sampling(settings, device):
    """The arguments of `sample` after the logits, with random seeds and positions."""
    types = (F32, torch.int32, F32, F32)
    columns = [torch.tensor([row[i] for row in settings], dtype=types[i], device=device) for i in range(4)]
    seeds = random_bits(len(settings), device=device, dtype=torch.int64)
    return [*columns, seeds, torch.randint(131_072, (len(settings),), device=device, dtype=torch.int32)]


def check_sample(logits, arguments):
    before = logits.clone()
    tokens = kernels.sample(logits, *arguments)
    assert_equal(logits, before, "logits")
    assert_equal(tokens, reference.sample(logits, *arguments), "tokens")


@pytest.mark.parametrize("vocab", VOCABS)
def test_one_row_of_each_setting(device, vocab):
    for setting in SETTINGS:
        check_sample(make_logits(1, vocab, device), sampling([setting], device))


@pytest.mark.parametrize(
    ("vocab", "repeats"), [(201_088, 1), (201_088, 6), sanitized(49_155, 1), (49_155, 27)]
)
def test_mixed_settings(device, vocab, repeats):
    logits = make_logits(len(SETTINGS) * repeats, vocab, device)
    check_sample(logits, sampling(SETTINGS * repeats, device))


@pytest.mark.parametrize("vocab", [49_155, 37])
def test_tied_negative_and_unaligned_logits(device, vocab):
    logits = (make_logits(4 * len(SETTINGS), vocab, device).round() - 40).contiguous()
    check_sample(logits, sampling(SETTINGS * 4, device))


@pytest.mark.parametrize("vocab", [49_155, 37])
def test_processed_logits_are_those_that_are_drawn_from(device, vocab):
    logits = make_logits(len(SETTINGS), vocab, device)
    arguments = sampling(SETTINGS, device)
    tokens = kernels.sample(logits, *arguments)
    raw = logits.clone()
    wanted = logits.clone()
    reference.process_logits(wanted, *arguments[:4])
    kernels.process_logits(logits, *arguments[:4])
    kept = logits.isfinite()
    assert kept.gather(1, tokens.long()[:, None]).all()
    assert kept.sum(1)[[0, 1, 2, 7, 8, 9]].tolist() == [vocab, vocab, 20, 1, 1, 1]
    assert (kept != wanted.isfinite()).sum(1).max() <= 1  # top-p's sum is float32 on a GPU
    heat = torch.where(arguments[0] > 0, arguments[0], 1)[:, None]
    assert_close(logits[kept], (raw / heat)[kept])


def test_a_token_does_not_depend_on_the_batch(device):
    logits, arguments = make_logits(27 * len(SETTINGS), 49_155, device), sampling(SETTINGS * 27, device)
    tokens = kernels.sample(logits, *arguments)
    alone = [kernels.sample(logits[r : r + 1], *(a[r : r + 1].clone() for a in arguments)) for r in range(22)]
    assert_equal(torch.cat(alone), tokens[:22])


@pytest.mark.also_on_cpu
def test_masked_and_broken_rows(device):
    arguments = sampling(SETTINGS, device)
    for filler in (-math.inf, NAN, math.inf):
        logits = torch.full((len(SETTINGS), 49_155), filler, device=device)
        tokens = kernels.sample(logits, *arguments)
        assert ((tokens >= 0) & (tokens < 49_155)).all(), (filler, tokens)
        if filler != math.inf:
            logits[:, -1] = -5.0
            assert kernels.sample(logits, *arguments).tolist() == [49_154] * len(SETTINGS), filler


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("vary", ["seeds", "positions"])
@pytest.mark.parametrize("setting", [SETTINGS[i] for i in (0, 2, 3, 4, 5)], ids=str)
def test_distribution(device, setting, vary):
    temperature, top_k, top_p, min_p = setting
    draws = 50_000 if device.type == "cuda" else 3000
    logits = torch.linspace(0, -3.5, 37, device=device)  # already best first
    chances = (logits.double() / temperature).softmax(0)
    if top_k > 0:
        chances[top_k:] = 0
    chances[(chances.cumsum(0) - chances) / chances.sum() >= top_p] = 0
    chances[chances < min_p * chances[0]] = 0
    expected = draws * chances / chances.sum()

    *arguments, seeds, positions = sampling([setting] * draws, device)
    seeds[:] = torch.arange(draws) if vary == "seeds" else 7
    positions[:] = torch.arange(draws) if vary == "positions" else 7
    counts = kernels.sample(logits.repeat(draws, 1), *arguments, seeds, positions).bincount(minlength=37)
    kept = expected > 0
    assert_equal(counts > 0, kept, "the tokens that were drawn")
    freedom = int(kept.sum()) - 1
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < freedom + 5 * math.sqrt(2 * freedom), (counts, expected)


@pytest.mark.sanitize
@pytest.mark.also_on_cpu
def test_adjust_logits(device):
    logits = make_logits(5, 49_155, device)
    pairs = torch.randperm(logits.numel(), device=device)[:3001].int()
    rows, tokens = pairs // 49_155, pairs % 49_155
    penalty, offset = 0.5 + torch.rand(3001, device=device), torch.randn(3001, device=device)
    want, old = logits.clone(), logits[rows, tokens]
    want[rows, tokens] = torch.where(old > 0, old / penalty, old * penalty) + offset
    kernels.adjust_logits(logits, rows, tokens, penalty, offset)
    kernels.adjust_logits(logits, -1 - rows, tokens, penalty, offset)  # padding
    assert_close(logits, want)
    kernels.adjust_logits(
        logits, rows[:1], tokens[:1], penalty[:1], torch.full((1,), -math.inf, device=device)
    )
    assert logits[rows[0], tokens[0]] == -math.inf


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("vocab", VOCABS)
def test_mask_logits(device, vocab):
    wide = randn(5, vocab + 64, device=device, dtype=F32)
    rows, allowed = ints([4, 0, 2], device), random_bits(3, -(-vocab // 32), device=device, dtype=torch.int32)
    token = torch.arange(vocab, device=device)
    want = wide.clone()
    want[rows, :vocab] = wide[rows, :vocab].masked_fill(
        allowed[:, token // 32] >> token % 32 & 1 == 0, -math.inf
    )
    kernels.mask_logits(wide[:, :vocab], rows, allowed)
    assert_equal(wide, want)


@pytest.mark.also_on_cpu
def test_a_mask_of_a_negative_row_is_skipped(device):
    logits = make_logits(2, 5000, device)
    want = logits.clone()
    want[0] = -math.inf
    kernels.mask_logits(logits, ints([-1, 0], device), torch.zeros(2, 157, dtype=torch.int32, device=device))
    assert_equal(logits, want)


def check_logprobs(logits, n):
    tokens = torch.randint(logits.shape[1], (len(logits),), device=logits.device, dtype=torch.int32)
    chosen, ranks, top_logprobs, top_tokens = kernels.logprobs(logits, tokens, n)
    want = reference.logprobs(logits, tokens, n)
    assert_close(chosen, want[0], name="chosen")
    assert_equal(ranks, want[1], "ranks")
    assert_equal(top_tokens, want[3], "top tokens")
    assert_close(top_logprobs, want[2], name="top logprobs")


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("rows", [1, 70])
def test_logprobs(device, vocab, rows):
    for n in (0, 1, 20, min(vocab, 128)):
        check_logprobs(make_logits(rows, vocab, device), n)


@pytest.mark.also_on_cpu
@pytest.mark.sanitize
def test_each_row_may_want_fewer_logprobs_or_none(device):
    logits, tokens, counts = make_logits(4, 49_155, device), ints([5, 6, 7, 8], device), [3, -1, 0, 9]
    got = kernels.logprobs(logits, tokens, 5, counts=ints(counts, device))
    want = kernels.logprobs(logits, tokens, 5)
    for row in 0, 2, 3:
        for ours, full in zip(got, want, strict=True):
            wanted = (row, slice(counts[row])) if full.dim() == 2 else slice(row, row + 1)
            assert_equal(ours[wanted], full[wanted])


@pytest.mark.parametrize("spread", [0.0, 0.3, 1.0])
def test_logprobs_of_tied_and_large_logits(device, spread):
    check_logprobs(strided((make_logits(3, 49_155, device) * spread).round() + 100, margin=1), 20)


@pytest.mark.also_on_cpu
def test_logprobs_of_a_masked_row(device):
    logits = torch.full((1, 49_155), -math.inf, device=device)
    logits[0, [40_000, 9]] = torch.tensor([math.log(3), 0.0], device=device)
    chosen, ranks, top_logprobs, top_tokens = kernels.logprobs(logits, ints([9], device), 4)
    assert (ranks.tolist(), top_tokens.tolist()) == ([2], [[40_000, 9, 0, 1]])
    assert chosen.exp().tolist() == pytest.approx([0.25], rel=1e-5)
    assert top_logprobs.exp()[0].tolist() == pytest.approx([0.75, 0.25, 0, 0], rel=1e-5)


@pytest.mark.also_on_cpu
def test_empty(device):
    logits, none, no_floats = make_logits(0, 37, device), ints([], device), torch.ones(0, device=device)
    assert kernels.sample(logits, *sampling([], device)).shape == (0,)
    assert [out.shape for out in kernels.logprobs(logits, none, 5)] == [(0,), (0,), (0, 5), (0, 5)]
    logits = make_logits(2, 37, device)
    before = logits.clone()
    kernels.adjust_logits(logits, none, none, no_floats, no_floats)
    kernels.mask_logits(logits, none, none.view(0, 2))
    assert_equal(logits, before)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("vocab", VOCABS)
def test_a_nan_is_flagged_in_its_own_row(device, vocab):
    settings = SETTINGS * 3
    logits, arguments = make_logits(len(settings), vocab, device), sampling(settings, device)
    want = kernels.sample(logits, *arguments)
    logits[0::3, -1], logits[1::3] = NAN, NAN
    want[0::3] = want[1::3] = -1
    assert_equal(kernels.sample(logits, *arguments, flag_nan=True), want)


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("vocab", VOCABS)
def test_cap_logits(device, vocab):
    logits = make_logits(3, vocab, device).mul_(10)
    want = 30 * torch.tanh(logits.double() / 30)
    kernels.cap_logits(logits, 30.0)
    assert_close(logits, want.float())
