"""Speculative decoding's two operators, against their twins and a case worked by hand."""

import itertools
import random

import pytest
import torch

from minimoe.kernels import reference
from minimoe.kernels.drafts import drafts
from tests.kernels.compare import assert_equal
from tests.kernels.inputs import ints, sanitized

DRAFTS, TABLES, PAGES = 3, 2, 20


def make_step(rows, slots, device):
    """A row is its slot, its tokens and its kind: "decoding", "sampled", "chunk", or "padding"."""
    sources, picks, snapshots, pick = [], [], [], itertools.count()
    for slot, count, kind in rows:
        sources += [slot + (i if kind == "decoding" else 99) * slots for i in range(count)]
        sampled = {"decoding": count, "sampled": 1}.get(kind, 0)
        picks += [-1] * (count - sampled) + [next(pick) for _ in range(sampled)]
        snapshots += [slot, *[-1] * count][:count]
    columns = {
        "starts": [0, *itertools.accumulate(count for _, count, _ in rows)],
        "slots": [slot for slot, _, _ in rows],
        "sources": sources,
        "picks": picks,
        "lengths": [count for _, count, _ in rows],
        "positions": [i for _, count, _ in rows for i in range(count)],
        "snapshots": snapshots,
    }
    step = {name: ints(values, device) for name, values in columns.items()}
    step["locations"] = ints([[-7] * (len(sources) + 3)] * TABLES, device)[:, : len(sources)]
    return step


def run(operators, progress, rows, ahead, limit):
    """Every tensor that the two write."""
    slots, device, progress = progress.shape[1], progress.device, progress.clone()
    step = make_step(rows, slots, device)
    tables = (
        torch.arange(TABLES * slots * PAGES, dtype=torch.int32, device=device).flip(0).view(TABLES, slots, -1)
    )
    sampled, draws = ints([[9] * 4] * slots, device), ints([0] * (DRAFTS + 1) * slots, device)
    accepted = operators.place_rows(progress, sampled, draws, tables, **step)
    out = operators.accept_drafts(progress, sampled[: len(rows)], tables[1], ahead, limit)
    return step | {"accepted": accepted, "sampled": sampled, "draws": draws, "progress": progress, "out": out}


@pytest.mark.parametrize(("slots", "ahead"), [(3, 0), sanitized(40, 1), (300, 3)])
def test_against_the_twins(device, slots, ahead):
    draw = random.Random(slots)
    progress = torch.randint(2, (2 * DRAFTS + 3, slots), dtype=torch.int32, device=device)
    progress[-1] = torch.randint(50, 70, (slots,), device=device)
    rows = [(slot, draw.randint(1, DRAFTS + 1), "decoding") for slot in draw.sample(range(slots), slots)]
    rows[-1:] = [(rows[-1][0], 5, "sampled")]
    if slots > 3:
        rows[-6:-1] = [(rows[-2][0], 1, "chunk"), (0, 0, "padding")]
    got, want = (run(operators, progress, rows, ahead, 73) for operators in (drafts, reference))
    for name in want:
        assert_equal(got[name], want[name], name)


@pytest.mark.also_on_cpu
def test_two_of_three_drafts_across_a_page_and_a_chunk(device):
    progress = ints([[11], [11], [12], [99], [12], [13], [14], [1], [62]], device)
    result = {name: t.tolist() for name, t in run(drafts, progress, [(0, 4, "decoding")], 2, 65).items()}
    assert (result["accepted"], result["lengths"], result["positions"]) == ([1], [66], [62, 63, 64, 65])
    assert (result["snapshots"], result["draws"]) == ([-1, 0, -1, -1], [63, 64, 65, 66])
    assert result["locations"][1] == [16 * 16 + 14, 16 * 16 + 15, 15 * 16, 15 * 16 + 1]
    assert [result["progress"][line] for line in (0, -2, -1)] == [[13], [2], [65]]
    assert result["out"] == [[0], [2], [13], [15 * 16], [-1], [64], [64], [64], [64]]
