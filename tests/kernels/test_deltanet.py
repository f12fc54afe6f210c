"""Gated DeltaNet against its token-by-token twin, with NaN in every state that must not be read."""

import itertools
import random

import pytest
import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.deltanet import deltanet
from minimoe.kernels.reference.deltanet import unpack_state
from minimoe.kernels.types import DELTA_CHUNK, DeltaNet
from tests.kernels.compare import assert_close, assert_equal
from tests.kernels.inputs import NAN, ints, randn, sanitized, strided

F32 = torch.float32
HIDDEN = 2048
# A chunk rounds its queries, keys, values, state, errors, two triangles and corrections to bf16. As a share
# of the result's norm, each such rounding is 1.7e-3.
CHUNKED = 8e-3
ONE_TOKEN = 2e-3  # the output's own rounding
STEPS = {  # each row's new tokens, and its length with them
    "first-token": [(1, 1)],
    "decode": [(1, length) for length in (1, 2, 3, 4, 5, 63, 64, 65, 1000)],
    "prefill": [(length, length) for length in (2, 3, 63, 64, 65, 128, 300)],
    "chunks": [(2, 65), (2, 3), (70, 133), (64, 192), (200, 1030)],
    "mixed": [(1, 300), (70, 70), (1, 1), (1, 128), (33, 96), (2, 2)],
}


def make_net(key_heads, value_heads, device):
    """Heads range from forgetting at once to hardly ever."""
    channels = (2 * key_heads + value_heads) * 128
    conv = randn(4, channels, device=device, scale=0.5)
    gates = randn(2 * value_heads, HIDDEN, device=device, scale=2 * HIDDEN**-0.5)
    a_log = torch.linspace(-9, 2.7, value_heads, device=device)
    dt_bias, norm = (
        randn(value_heads, device=device, dtype=F32),
        1 + randn(128, device=device, dtype=F32, scale=0.2),
    )
    return DeltaNet(key_heads, value_heads, 128, 128, conv, gates, a_log, dt_bias, norm, 1e-6)


class DeltaStep:
    """Every other row moves to a new state, as after a prefix hit, and each chunk's end takes a snapshot."""

    def __init__(self, net, rows, device, *, padding=0, snapshots=True, recurrent=False):
        self.net, self.live = net, sum(new for new, _ in rows)
        self.prefill, self.recurrent = any(new > 1 for new, _ in rows), recurrent
        free = itertools.count(1)
        sources = [next(free) for _ in rows]
        targets = [next(free) if row % 2 else source for row, source in enumerate(sources)]
        self.written = {target: length for target, (_, length) in zip(targets, rows, strict=True)}
        ends = [position + 1 for new, length in rows for position in range(length - new, length)]
        taken = [next(free) if snapshots and end % DELTA_CHUNK == 0 else -1 for end in ends]
        self.written |= {state: end for state, end in zip(taken, ends, strict=True) if state >= 0}

        self.states = torch.full((next(free), net.state_size), NAN, device=device)
        for source, (new, length) in zip(sources, rows, strict=True):
            if first := length - new:
                matrix, history = unpack_state(self.states[source], net)
                matrix.normal_(std=0.1)
                for position in range(first - 3, first):
                    history[position % 4].normal_(std=position >= 0)
        rows = [*rows, *[(0, 0)] * padding]
        starts = [0, *itertools.accumulate(new for new, _ in rows)]
        columns = (
            starts,
            [length for _, length in rows],
            *(c + [-1] * padding for c in (sources, targets, taken)),
        )
        self.rows = [ints(column, device) for column in columns]
        self.x = strided(randn(self.live + padding, HIDDEN, device=device))
        self.qkvz = strided(randn(len(self.x), net.channels + net.value_heads * 128, device=device))
        self.x[self.live :] = self.qkvz[self.live :] = NAN

    def run(self, operators, **options):
        states = self.states.clone()
        plan = operators.plan_delta(*self.rows, prefill=self.prefill, recurrent=self.recurrent)
        return operators.gated_delta(self.x, self.qkvz, self.net, states, plan, **options)[
            : self.live
        ], states


def assert_near(got, want, bound, name, over):
    """Each error over the dimensions `over`, as a share of the norm there."""
    errors = (got.float() - want.float()).norm(dim=over) / want.float().norm(dim=over)
    assert (errors < bound).all(), (
        f"{name}: {errors.max():.2e}, at {(~(errors < bound)).nonzero()[:9].tolist()}"
    )


def check(step, chunked=CHUNKED):
    """One output alone says little: if a query is nearly square to its key, the norm magnifies rounding."""
    in_chunks = step.prefill and not step.recurrent
    net, bound = step.net, chunked if in_chunks else ONE_TOKEN
    (out, states), (want, want_states) = step.run(kernels), step.run(reference)
    outputs = [y.unflatten(1, (net.value_heads, -1)) for y in (out, want)]
    assert_near(*outputs, bound, "heads", over=(0, 2))
    assert_near(*outputs, 2 * bound, "columns", over=(0, 1))
    assert_near(*outputs, 8 * bound, "tokens", over=(1, 2))
    for index, length in step.written.items():
        (matrix, history), (want_matrix, want_history) = (
            unpack_state(s[index], net) for s in (states, want_states)
        )
        assert_near(matrix, want_matrix, bound if in_chunks else 1e-4, f"state {index}", over=(1, 2))
        used = [position % 4 for position in range(length - 3, length)]
        assert_equal(history[used], want_history[used], f"history {index}")
    others = [index for index in range(len(states)) if index not in step.written]
    assert_equal(states[others], step.states[others], "the other states")
    assert_equal(step.run(kernels, prefetch=True)[0], out, "a second run")


@pytest.mark.parametrize("rows", STEPS)
@pytest.mark.parametrize("heads", [(16, 32), (4, 16), (3, 3)], ids=str)
def test_gated_delta(device, heads, rows):
    check(DeltaStep(make_net(*heads, device), STEPS[rows], device))


@pytest.mark.parametrize("rows", [sanitized("decode"), sanitized("mixed")])
def test_padding_rows_and_tokens(device, rows, monkeypatch):
    """The gates take the twin's product, since racecheck aborts in cuBLAS's bf16 one."""
    monkeypatch.setattr(
        deltanet,
        "linear",
        lambda *inputs, out_dtype, prefetch: reference.linear(*inputs, out_dtype=out_dtype),
    )
    check(DeltaStep(make_net(2, 4, device), STEPS[rows], device, padding=7))


def test_more_rows_than_blocks(device):
    rows = [(1 + row % 2 * (row % 7), 9 + row) for row in range(200)]
    check(DeltaStep(make_net(16, 32, device), rows, device))


def test_the_error_does_not_grow_over_a_long_prompt(device):
    check(DeltaStep(make_net(4, 8, device), [(9000, 9000)], device, snapshots=False))


def test_keys_that_are_all_alike(device):
    """A repeated token, for which the triangular system is furthest from the identity.

    A chunk's 64 roundings then all lie along one key, where they add up as a random walk.
    """
    step = DeltaStep(make_net(4, 8, device), [(200, 200)], device)
    step.qkvz[:] = step.qkvz[0] + 0.1 * step.qkvz
    check(step, chunked=2 * DELTA_CHUNK**0.5 * 1.7e-3)


@pytest.mark.also_on_cpu
def test_a_snapshot_resumes_where_it_was_taken(device):
    step = DeltaStep(make_net(2, 4, device), [(150, 150)], device)
    whole, step.states = step.run(kernels)
    (snapshot,) = (state for state, length in step.written.items() if length == 128)
    step.rows = [ints(column, device) for column in ([0, 22], [150], [snapshot], [0], [-1] * 22)]
    step.x, step.qkvz, step.live = step.x[128:], step.qkvz[128:], 22
    rest, states = step.run(kernels)
    assert_close(rest, whole[128:], 1e-3)
    assert_equal(states[snapshot], step.states[snapshot], "the snapshot")


@pytest.mark.parametrize("rows", ["prefill", "chunks", sanitized("mixed")])
@pytest.mark.parametrize("heads", [(16, 32), (3, 3)], ids=str)
def test_long_rows_token_by_token(device, heads, rows):
    check(DeltaStep(make_net(*heads, device), STEPS[rows], device, padding=3, recurrent=True))


class Stream:
    """One request's inputs, fed in rows of any kind. State 0 is its own, and 1 its snapshot."""

    LENGTH = 75

    def __init__(self, device):
        self.net, self.device = make_net(2, 4, device), device
        self.x = randn(self.LENGTH, HIDDEN, device=device)
        self.qkvz = randn(self.LENGTH, self.net.channels + 4 * 128, device=device)

    def run(self, rows, drafts=0):
        """Each row has right tokens, and then wrong drafts. Returns the outputs, and both states."""
        net, device = self.net, self.device
        states = torch.full((2, net.state_size + drafts * net.draft_size), NAN, device=device)
        outputs, start, accepted = [], 0, 0
        for right, wrong in rows:
            count = right + wrong
            x, qkvz = (torch.cat([t[start : start + right], -t[:wrong]]) for t in (self.x, self.qkvz))
            snapshots = [1 if start + i + 1 == DELTA_CHUNK else -1 for i in range(count)]
            columns = [ints(c, device) for c in ([0, count], [start + count], [0], [0], snapshots)]
            options = {"prefill": count > 1, "recurrent": True}
            if drafts:
                options = {"prefill": False, "accepted": ints([accepted], device), "row_tokens": count}
            plan = kernels.plan_delta(*columns, **options)
            outputs.append(kernels.gated_delta(x, qkvz, net, states, plan, prefetch=True)[:right])
            start, accepted = start + right, right - 1
        assert start == self.LENGTH
        results = [torch.cat(outputs)]
        for state, length in zip(states, (start, DELTA_CHUNK), strict=True):
            matrix, history = unpack_state(state, net)
            results += [matrix, history[[position % 4 for position in range(length - 3, length)]]]
        return results

    def check(self, rows, drafts=0):
        """The twin's products round by their number of rows, so only the GPU's bits are equal."""
        for got, want in zip(self.run(rows, drafts), self.run([(1, 0)] * self.LENGTH), strict=True):
            if got.is_cuda:
                assert_equal(got, want, "the result")
            else:
                assert_near(got, want, 1e-3, "the result", over=None)


@pytest.mark.parametrize("counts", [[75], [2, 3, 1, 57, 5, 7], [64, 11]], ids=str)
def test_rows_of_any_length_give_the_bits_of_single_tokens(device, counts):
    Stream(device).check([(count, 0) for count in counts])


@pytest.mark.also_on_cpu
@pytest.mark.parametrize("drafts", [sanitized(3), 7])
def test_rejected_drafts_leave_no_trace(device, drafts):
    draw, rows, left = random.Random(drafts), [], Stream.LENGTH - 1
    while left:
        right = min(draw.randint(1, drafts + 1), left)
        rows.append((right, draw.randint(0, drafts + 1 - right)))
        left -= right
    Stream(device).check([*rows, (1, drafts)], drafts)
