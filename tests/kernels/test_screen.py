"""The shortcut through the output matrix gives the tokens of the long way."""

import pytest
import torch

from minimoe import kernels
from tests.kernels.inputs import NAN, ints, randn, sanitized


def settings(rows, device, temperature=0.0, top_k=0, top_p=1.0, position=0):
    def floats(value):
        return torch.full((rows,), value, device=device)

    seeds = torch.arange(rows, device=device) + 5
    top_k, positions = (ints([value] * rows, device) for value in (top_k, position))
    return floats(temperature), top_k, floats(top_p), floats(0.0), seeds, positions


def check(x, head, draws, cap=None):
    logits = kernels.linear(x, head.weight, out_dtype=torch.float32)
    if cap:
        kernels.cap_logits(logits, cap)
    want = kernels.sample(logits, *draws, flag_nan=True)
    assert kernels.sample_head(x, head, *draws, cap=cap).tolist() == want.tolist()


def paused(head):
    """Whether the last call gained nothing. The next one will try again."""
    found = head.pause is not None and int(head.pause) > 0
    if found:
        head.pause.zero_()
    return found


@pytest.mark.parametrize(("vocab", "width"), [(201_088, 2880), (49_155, 1024), sanitized(5003, 192), (9, 64)])
def test_the_same_tokens(device, vocab, width):
    weight = randn(vocab, width, device=device, scale=2 / width**0.5)
    weight[::7, 3] *= 20
    head = kernels.coarsen(weight)
    for turn in range(24):
        x = randn(1 + turn % 4, width, device=device)
        x[:, 5] *= 1 + turn % 7
        draws = settings(len(x), device, temperature=turn % 3 * 0.7, position=turn)
        check(x, head, draws, cap=5.0 if turn % 5 == 0 else None)
        paused(head)


def test_it_gains_on_plain_weights(device):
    head = kernels.coarsen(randn(49_155, 1024, device=device, scale=0.06))
    for temperature in 0.0, 1.0:
        check(randn(4, 1024, device=device), head, settings(4, device, temperature))
        assert not paused(head)


def test_a_winner_whose_rounding_error_points_along_the_token(device):
    """Its codes are all zero where the token is not, so only the bound can find it."""
    weight = randn(20_000, 1024, device=device, scale=0.002)
    x = randn(1, 1024, device=device).sign()
    x[0, :512] = 0
    weight[12_345] = x[0] * 0.008
    weight[12_345, :512] = 1
    weight[777] = x[0] * 0.0078
    head = kernels.coarsen(weight)
    assert kernels.sample_head(x, head, *settings(1, device)).tolist() == [12_345]


@pytest.mark.sanitize
def test_filters_ties_and_nan(device):
    weight = randn(3000, 256, device=device, scale=0.1)
    x = randn(4, 256, device=device)
    weight[2000] = weight[100] = x[0] / 8
    head = kernels.coarsen(weight)
    for filters in {"top_k": 20}, {"top_p": 0.5}:
        check(x, head, settings(4, device, temperature=3.0, **filters))
    x[1], x[2, 9] = 0, NAN
    check(x[:2], head, settings(2, device))
    check(x, head, settings(4, device))
    weight[5, 5] = NAN
    assert kernels.sample_head(x[:1], kernels.coarsen(weight), *settings(1, device)).tolist() == [-1]


def test_it_pauses_while_it_gains_nothing(device):
    head = kernels.coarsen(randn(1, 256, device=device).repeat(9000, 1))
    x = randn(2, 256, device=device)
    for _ in range(3):
        check(x, head, settings(2, device))
    assert head.pause is None or int(head.pause) == 62
