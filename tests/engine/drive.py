"""Runs requests through an `Engine` and gathers their outputs."""

from dataclasses import dataclass, field

import pytest
import torch

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams


@dataclass
class Answer:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    cached: int = 0
    error: str | None = None


def start(folder, *, device="cpu", as_rank=False, **options):
    """An engine that overlaps and pads as on a GPU, and whose unwritten cache would poison a result."""
    engine = Engine(str(folder), EngineOptions(device=device, **options), as_rank=as_rank)
    engine._loop.overlap = True
    runner_of(engine).sizes.padded |= not engine._leader  # the other ranks would not
    for cache in runner_of(engine).caches:
        cache.fill_(float("nan"))
    if engine.device.type == "cuda":
        torch.cuda.synchronize()  # the engine has a stream of its own
    return engine


def runner_of(engine):
    return engine._leader.local if engine._leader else engine._loop.runner


def run(engine, requests, *, staggered=False, **extras):
    """Answer (prompt, params) pairs, which arrive together or one before each step."""
    answers, arrivals = [Answer(prompt) for prompt, _ in requests], list(enumerate(requests))
    while arrivals or engine.busy:
        for _ in range(min(len(arrivals), 1) if staggered else len(arrivals)):
            number, (prompt, params) = arrivals.pop(0)
            engine.add(number, prompt, params, **extras)
        for output in engine.step():
            answer = answers[output.request_id]
            answer.tokens += output.token_ids
            answer.logprobs += output.logprobs or []
            answer.prompt_logprobs = answer.prompt_logprobs or output.prompt_logprobs
            answer.finish_reason, answer.cached = output.finish_reason, output.num_cached_tokens
            answer.error = output.error
    return answers


def assert_same(answers, expected):
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.tokens == wanted.tokens
        ours, theirs = (a.logprobs + (a.prompt_logprobs or [])[1:] for a in (answer, wanted))
        assert [(e.token_id, e.top_ids) for e in ours] == [(e.token_id, e.top_ids) for e in theirs]
        assert [e.logprob for e in ours] == pytest.approx([e.logprob for e in theirs], abs=1e-4)


def check_nan(engine):
    """Make token 7's embedding NaN for a while. The model must have a head of its own."""
    embedding, good, bad = runner_of(engine).model.embedding, list(range(40, 75)), list(range(5, 40))
    plain = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
    scored = SamplingParams(max_tokens=0, prompt_logprobs=2)
    saved = embedding[7].clone()

    def set_row(values):
        with torch.inference_mode():
            embedding[7] = values
        embedding[7, 0].item()  # waits for the write, which is not on the engine's stream

    set_row(float("nan"))
    *failed, bystander = run(
        engine, [(bad, plain), (bad[1:], scored), (bad[2:], SamplingParams()), (good, plain)]
    )
    assert all(a.finish_reason == "error" and "NaN" in a.error and not a.tokens for a in failed)
    assert len(bystander.tokens) == 4 and all(-20 < entry.logprob <= 0 for entry in bystander.logprobs)
    set_row(saved)
    again = run(engine, [(prompt, plain) for prompt in (bad, bad[1:], good)])
    assert [(answer.finish_reason, answer.cached) for answer in again] == [("length", n) for n in (0, 0, 32)]
