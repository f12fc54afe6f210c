"""What only a GPU has: graphs, kernels that are compiled ahead, and a memory budget."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.precompile import compile_model
from minimoe.kernels.runtime import jit
from minimoe.models.loader import load_model
from tests.checkpoints import write_checkpoint
from tests.engine.drive import check_nan, run, start

pytestmark = pytest.mark.gpu

SMALL = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", gpu=True)


def requests(count, longest, **params):
    draw = random.Random(count)
    prompts = [draw.choices(range(500), k=draw.randint(1, longest)) for _ in range(count)]
    return [
        (p, SamplingParams(max_tokens=draw.randint(1, 20), seed=i, **params)) for i, p in enumerate(prompts)
    ]


def test_graphs_give_what_direct_launches_give(folder):
    engine = start(
        folder, device="cuda", max_num_seqs=600, kv_cache_tokens=65536, enable_prefix_caching=False
    )
    batch = requests(700, 40, top_p=0.9)
    batch[::3] = [(prompt, replace(params, temperature=0.0)) for prompt, params in batch[::3]]
    graphed = run(engine, batch) + run(engine, batch[:30], staggered=True)
    engine._loop.runner.graphs = {}
    assert run(engine, batch) + run(engine, batch[:30], staggered=True) == graphed


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
def test_a_hybrids_graphs_and_hits_give_what_direct_launches_give(family, tmp_path):
    engine = start(write_checkpoint(tmp_path, family, gpu=True), device="cuda", kv_cache_tokens=32768)

    def turns():
        engine.reset_prefix_cache()
        first = run(
            engine, [(p, replace(params, max_tokens=70)) for p, params in requests(12, 300, ignore_eos=True)]
        )
        return first + run(engine, [(a.prompt + a.tokens, SamplingParams(seed=0)) for a in first])

    graphed = turns()
    assert all(a.error is None and a.cached >= len(a.prompt) - 64 for a in graphed[12:])
    engine._loop.runner.graphs = {}
    assert turns() == graphed


def test_steps_do_not_follow_the_callers_stream(folder):
    batch, streams = requests(30, 100), [torch.cuda.Stream(), torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]):
        engine = start(folder, kv_cache_tokens=4096, enable_prefix_caching=False, **SMALL)
    expected, step = run(engine, batch), engine.step

    def step_in_a_busy_stream():
        streams.reverse()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(random.randrange(4_000_000))  # cycles
            outputs = step()
            assert torch.cuda.current_stream() == streams[0]
        return outputs

    engine.step = step_in_a_busy_stream
    assert run(engine, batch) == expected


def test_nan_logits_fail_their_request_alone(folder):
    check_nan(start(folder, kv_cache_tokens=4096, **SMALL))


def test_a_long_bias_holds_with_graphs_and_without(folder):
    for eager in (False, True):
        engine = start(folder, kv_cache_tokens=4096, enforce_eager=eager, **SMALL)
        assert bool(engine._loop.runner.graphs) != eager
        answers = run(engine, requests(12, 40, logit_bias=dict.fromkeys(range(300), 100.0)))
        assert all(token < 300 for answer in answers for token in answer.tokens)


class EvenTokens:
    finished = False

    def fill_mask(self, out):
        out[:] = 0x55555555
        return True

    def advance(self, token):
        assert token % 2 == 0


def test_requests_launch_only_kernels_that_were_built_at_the_start(folder, monkeypatch):
    built, launched = set(), set()
    build, launch = jit.build, jit.launch
    monkeypatch.setattr(jit, "build", lambda kernels, arch: (built.update(kernels), build(kernels, arch)))
    engine = start(folder, device="cuda", max_num_seqs=600, kv_cache_tokens=65536)
    monkeypatch.setattr(jit, "launch", lambda k, *args, **more: (launched.add(k), launch(k, *args, **more)))
    for count, longest, top in (1, 3000, 0), (3, 10, 3), (11, 900, 20), (90, 40, 128), (700, 40, 1):
        batch = requests(count, longest, logprobs=top, prompt_logprobs=top, repetition_penalty=1.2, top_k=9)
        answers = run(engine, batch, constraint=EvenTokens())
        assert all(answer.finish_reason == "length" for answer in answers)
    assert launched and not launched - built


@pytest.mark.parametrize(
    ("family", "fp8"), [("gpt_oss", False), ("deepseek_v2", False), ("deepseek_v3", True)]
)
def test_compiling_ahead_names_the_kernels_that_loading_launches(family, fp8, tmp_path, monkeypatch):
    folder, card = write_checkpoint(tmp_path, family, gpu=True, fp8=fp8), torch.device("cuda", 0)
    built, launched, launch = set(), set(), jit.launch
    monkeypatch.setattr(jit, "build", lambda kernels, arch: built.update(kernels))
    compile_model(str(folder), jit.target(card).arch, EngineOptions())
    monkeypatch.setattr(jit, "launch", lambda k, *args, **more: (launched.add(k), launch(k, *args, **more)))
    load_model(folder, card)
    assert {"layout/copy.cu", "products/pack.cu"} <= {
        kernel.source for kernel in launched
    } and not launched - built


def free_bytes():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def test_an_engine_keeps_to_its_share_and_gives_it_back(folder):
    start(folder, kv_cache_tokens=64, **SMALL).close()  # loads what the process then keeps
    gc.collect()
    torch.cuda.empty_cache()
    before, share = free_bytes(), 2**31
    for free in (lambda engines: engines[0].close(), list.clear):
        engines = [start(folder, device="cuda", gpu_memory_utilization=share / torch.cuda.mem_get_info()[1])]
        run(engines[0], requests(40, 1000, logprobs=5))
        assert share / 2 < before - free_bytes() <= share
        free(engines)
        assert before - free_bytes() < share / 8


@pytest.mark.parametrize("option", [{"kv_cache_tokens": 10**10}, {"gpu_memory_utilization": 1.0}])
def test_more_memory_than_there_is_is_refused(folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        start(folder, **SMALL, **option)
