"""What one GPU can show of a split model. Run with -s for the figures."""

import faulthandler
import random
import sys
from collections import Counter

import pytest
import torch

from minimoe.engine.params import SamplingParams
from minimoe.models.communicator import Communicator
from tests.checkpoints import write_checkpoint
from tests.engine.accuracy import TOP, check_answers
from tests.engine.drive import run, runner_of, start

pytestmark = pytest.mark.gpu

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "kv_cache_tokens": 2048}
MODELS = {
    "gpt_oss": {"num_local_experts": 5, "num_key_value_heads": 1},  # uneven experts, and a repeated KV head
    "deepseek_v3": {"fp8": True},
    "olmoe": {},
}


@pytest.fixture(autouse=True)
def deadline():
    """A collective that hangs cannot be interrupted, so show where it is and end the process."""
    faulthandler.dump_traceback_later(90, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def requests(**params):
    draw = random.Random(0)
    prompts = [draw.choices(range(500), k=length) for length in (150, 1, 70, 9, 33, 100, 17, 64, 120, 50)]
    return [(p, SamplingParams(max_tokens=8 + 2 * i, seed=i, **params)) for i, p in enumerate(prompts)]


@pytest.mark.parametrize("family", MODELS)
def test_two_ranks_that_share_the_card_are_within_the_bf16_bound(family, tmp_path):
    folder = write_checkpoint(tmp_path, family, gpu=True, **MODELS[family])
    engine = start(folder, device="cuda:0", tensor_parallel_size=2, **SMALL)
    try:
        assert runner_of(engine).model.communicator.backend.name() == "gloo"
        answers = run(engine, requests(logprobs=TOP, prompt_logprobs=TOP), staggered=True)
    finally:
        engine.close()
    check_answers(folder, "cuda", {family: answers})


def test_the_graphs_hold_the_collectives_of_an_nccl_group(tmp_path, monkeypatch):
    calls, original = Counter(), Communicator._run

    def counted(group, collective, *arguments):
        calls[collective, torch.cuda.is_current_stream_capturing()] += 1
        original(group, collective, *arguments)

    monkeypatch.setattr(Communicator, "_run", counted)
    folder = write_checkpoint(tmp_path, "gpt_oss", gpu=True, **MODELS["gpt_oss"])
    engine = start(folder, device="cuda", as_rank=True, enable_prefix_caching=False, **SMALL)
    try:
        runner = runner_of(engine)
        assert runner.model.communicator.backend.name() == "nccl"
        assert calls["allreduce", True] == 2 * len(runner.model.layers) * len(runner.sizes.graphed())
        samplings = sum(1 + len(runner.edit_graphs.functions(rows)) for rows in runner.sizes.rows)
        assert calls["_allgather_base", True] == calls["broadcast", True] == samplings

        calls.clear()
        graphed = run(engine, requests(), staggered=True)
        assert not calls["allreduce", False] and not calls["_allgather_base", False]
        scored = run(engine, requests(logprobs=TOP, prompt_logprobs=TOP), staggered=True)
        runner.graphs = {}
        assert run(engine, requests(), staggered=True) == graphed
    finally:
        engine.close()
    assert not any(thread.is_alive() for thread in engine._leader._threads)
    check_answers(folder, "cuda", {"one rank": scored})
