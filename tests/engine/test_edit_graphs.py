"""Padded edits at fixed addresses give what exact ones give. On the CPU, a function acts as its graph."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from minimoe.engine.params import SamplingParams
from tests.checkpoints import write_checkpoint
from tests.engine.drive import run, runner_of, start

SETTINGS = [
    {},
    {"presence_penalty": 1.5, "repetition_penalty": 1.3},
    {"allowed_token_ids": list(range(3, 90, 7))},
    {"logprobs": 0},
    {"logprobs": 3, "temperature": 0.0},
    {"logprobs": 20, "frequency_penalty": 0.5, "allowed_token_ids": list(range(5, 60))},
]
TOO_LARGE = [{"logprobs": 21}, {"logit_bias": dict.fromkeys(range(300), 1.0)}]


def requests(settings, count):
    draw = random.Random(count)
    params = [SamplingParams(ignore_eos=True, **draw.choice(settings)) for _ in range(count)]
    return [
        (draw.choices(range(90), k=draw.randint(1, 30)), replace(own, seed=i, max_tokens=draw.randint(1, 12)))
        for i, own in enumerate(params)
    ]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_with_edits_give_what_direct_launches_give(device, mode, tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", gpu=True)
    options = {"max_num_seqs": 48, "kv_cache_tokens": 4096, "enable_prefix_caching": False}
    engine = start(folder, device=device, logprobs_mode=mode, **options)
    runner, replays = runner_of(engine), Counter()

    def counted(key, replay):
        return SimpleNamespace(replay=lambda: (replays.update([key[2:]]), replay()))

    for rows in runner.sizes.logit_rows:
        for key, function in runner.edit_graphs.functions(rows).items():
            runner.graphs[key] = counted(key, runner.graphs[key].replay if device == "cuda" else function)

    def answers():
        batches = (SETTINGS, 60), (SETTINGS[:3], 48), (SETTINGS[3:5], 7), (SETTINGS + TOO_LARGE, 20)
        return [run(engine, requests(*batch)) for batch in batches]

    graphed = answers()
    assert replays.keys() == {(True, False), (False, True), (True, True)}
    runner.graphs = {}
    assert answers() == graphed
