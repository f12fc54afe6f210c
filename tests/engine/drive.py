"""Runs requests through an `Engine` and gathers their outputs."""

from dataclasses import dataclass, field

import torch

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions


@dataclass
class Answer:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    cached: int = 0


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
    return answers
