"""Engines whose ranks are processes: what they answer, and how they end."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from minimoe import LLM, SamplingParams
from minimoe.engine.device.runner import Runner
from tests.checkpoints import load_reference, reference_logprobs, write_checkpoint
from tests.engine.drive import run, start
from tests.engine.speculating import always_draft, guessable_checkpoint
from tests.parallel.processes import has_ended, listening, ranks_under, wait_for

TIGHT = {"dtype": "float32", "kv_cache_tokens": 112, "max_num_batched_tokens": 40, "max_num_seqs": 6}
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


def requests():
    draw = random.Random(0)
    shared = draw.choices(range(500), k=32)
    kinds = [
        {"temperature": 0.0},
        {"top_p": 0.9, "logprobs": 3, "prompt_logprobs": 2},
        {"top_k": 20},
        {"repetition_penalty": 1.5, "logit_bias": {514: 4}, "logprobs": 0},  # only rank 0 hears of these
    ]
    prompts = [shared[:cut] + draw.choices(range(500), k=n) for cut in (0, 32) for n in (1, 50, 9, 30)]
    growing = [
        ([i], SamplingParams(max_tokens=40, seed=i, ignore_eos=True)) for i in range(3)
    ]  # outgrow the cache
    return growing + [
        (p, SamplingParams(max_tokens=12 - i, seed=i, **kinds[i % 4])) for i, p in enumerate(prompts)
    ]


# One for each kind of cache. A process is slow to start, so test_shares.py runs all families on threads.
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "gemma4_text"])
def test_two_ranks_match_one_rank_and_transformers(family, tmp_path):
    drafting = family == "qwen3_5_moe_text"
    folder = guessable_checkpoint(tmp_path, family, True) if drafting else write_checkpoint(tmp_path, family)
    config = {"method": "mtp"} if drafting else None
    engine = start(folder, tensor_parallel_size=2, speculative_config=config, **TIGHT)
    answers, stats = run(always_draft(engine) if drafting else engine, requests()), engine.stats()
    assert bool(stats.accepted_tokens) == drafting
    engine.close()
    assert stats.preemptions and not ranks_under()

    reference = load_reference(folder)
    for answer, alone in zip(answers, run(start(folder, **TIGHT), requests()), strict=True):
        assert answer.tokens == alone.tokens
        entries, own = ((a.prompt_logprobs or [None])[1:] + a.logprobs for a in (answer, alone))
        assert [e.logprob for e in entries] == pytest.approx([e.logprob for e in own], abs=1e-4)
        rows = reference_logprobs(reference, answer.prompt + answer.tokens)[-len(entries) - 1 : -1]
        for entry, row in zip(entries, rows, strict=True):
            expected = row[[entry.token_id, *entry.top_ids]].tolist()
            assert [entry.logprob, *entry.top_logprobs] == pytest.approx(expected, abs=1e-3)


def test_ranks_listen_on_loopback_and_go_with_their_llm(model):
    threads, before = torch.get_num_threads(), listening(psutil.Process())
    llm = LLM(model, device="cpu", tensor_parallel_size=2)
    [rank] = ranks_under()
    addresses = (listening(psutil.Process()) - before) | listening(rank)
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()  # the default group is the caller's to use

    rank.send_signal(signal.SIGINT)
    stream = llm.stream("Hello", ENDLESS)
    next(stream)
    stream.close()
    with pytest.raises(ValueError, match="context limit"):
        llm.generate({"prompt_token_ids": [1] * 5000})
    [result] = llm.generate("Hello", SamplingParams(max_tokens=3), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3

    del llm, stream
    gc.collect()
    assert has_ended(rank) and torch.get_num_threads() == threads
    assert not [thread for thread in threading.enumerate() if thread.name == "minimoe-ranks"]


def test_killing_a_rank_fails_open_requests_and_ends_the_other_ranks(model):
    with LLM(model, device="cpu", tensor_parallel_size=4) as llm, ThreadPoolExecutor() as pool:
        ranks = ranks_under()
        calls = [pool.submit(llm.generate, prompt, ENDLESS, use_tqdm=False) for prompt in "ab"]
        wait_for(lambda: llm._session._engine.stats().running == 2)
        ranks[1].kill()
        for call in calls:
            with pytest.raises(ChildProcessError, match="rank 2 has died"):
                call.result(30)
        wait_for(lambda: all(map(has_ended, ranks)))
        with pytest.raises(ChildProcessError, match="rank 2 has died"):
            llm.generate("Hello", use_tqdm=False)


def test_a_step_that_rank_0_cuts_short_ends_the_ranks(model, monkeypatch):
    def interrupted(runner, step):
        raise KeyboardInterrupt

    with LLM(model, device="cpu", tensor_parallel_size=2) as llm:
        monkeypatch.setattr(Runner, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hello", use_tqdm=False)
        assert not ranks_under()
        with pytest.raises(ChildProcessError, match="rank 0 was cut short"):
            llm.generate("Hello", use_tqdm=False)


def test_a_rank_that_dies_before_it_connects_ends_the_start(model):
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(LLM, model, device="cpu", tensor_parallel_size=2)
        wait_for(ranks_under)[0].kill()
        with pytest.raises(ChildProcessError, match="rank 1 ended during start-up"):
            starting.result(30)


def test_what_a_rank_refuses_is_raised_by_rank_0(model, monkeypatch, capfd):
    monkeypatch.setattr("minimoe.engine.ranks.leader.settings", lambda *_: {"device": "cuda"})
    with pytest.raises(ChildProcessError, match=r"rank 1 failed: its device .* the same as rank 0's"):
        LLM(model, device="cpu", tensor_parallel_size=2)
    assert not ranks_under() and "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_ranks_do_not_outlive_a_program_that_never_closes_them(model, ending):
    script = "import sys, minimoe; llm = minimoe.LLM(sys.argv[1], tensor_parallel_size=2, device='cpu'); "
    command = [sys.executable, "-c", script + "print(flush=True); sys.stdin.read()", model]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True, env=env) as program:
        program.stdout.readline()
        [rank] = ranks_under(program.pid)
        if ending == "kill":
            program.kill()
        _, log = program.communicate(timeout=60)
    wait_for(lambda: has_ended(rank))
    assert program.returncode == (0 if ending == "exit" else -9) and "Traceback" not in log, log
