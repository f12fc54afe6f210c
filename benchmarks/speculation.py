"""Time rounds of drafting and verifying on a GPU, and what useless drafts cost: one JSON line a figure.

    python benchmarks/speculation.py CHECKPOINT mtp      # written by synth_checkpoint.py with --mtp
    python benchmarks/speculation.py CHECKPOINT ngram

Synthetic weights say nothing about acceptance, so rounds have a fixed count of drafts. `break_even` is the
chance of each draft, given those before it, at which rounds match plain decoding. A synthetic MTP layer
drafts uselessly by itself. The n-gram lookup runs, but its drafts are replaced with distinct random tokens.
"""

import argparse
import json
import random
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from profile_step import table, trace
from workloads import Workloads

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.speculation.drafters import Guess, Lookup
from minimoe.engine.speculation.payoff import Costs

CONTEXTS = (1024, 32768)
ROUNDS = 40
SETTINGS = {"device": "cuda", "max_model_len": 34816, "max_num_seqs": 64, "kv_cache_tokens": 2**16}
GREEDY = partial(SamplingParams, temperature=0, ignore_eos=True)


class Useless(Lookup):
    """Always has drafts, and starts as sure of them as of those after a long match."""

    def __init__(self, vocab: int) -> None:
        super().__init__(range(2, 6))
        self.vocab = range(vocab)

    def guess(self, request, pending, most):
        super().guess(request, pending, most)
        return Guess(random.sample(self.vocab, most), self._acceptances[-1])


def step_ms(engine: Engine, context: int, profile: bool = False) -> float:
    """The best of three runs of steps, for one request. Its prompt is cached after the first call."""
    prompt = random.Random(context).choices(range(engine.limits.vocab_size), k=context)
    engine.add(0, prompt, GREEDY(max_tokens=None))
    while not engine.step():
        pass

    def run(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            engine.step()
        return 1e3 * (time.perf_counter() - began) / steps

    best = min(run(ROUNDS) for _ in range(3))
    if profile:
        spans = trace(partial(run, 10))
        ends = [i for i, span in enumerate(spans) if "DtoH" in span.name]
        print(table(spans[ends[1] : ends[-1] + 1], len(ends) - 2))
    engine.abort(0)
    return best


def rate(engine: Engine, workload: str, runs: int) -> float:
    def generate(prompts, new_tokens, temperature, top_p):
        answers = [[] for _ in prompts]
        for number, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True)):
            engine.add(number, prompt, GREEDY(max_tokens=count))
        while engine.busy:
            for output in engine.step():
                answers[output.request_id] += output.token_ids
        return answers

    return Workloads(generate, engine.limits.vocab_size, runs).run(workload)


def break_even(ratio: float, drafts: int) -> float:
    """The acceptance, to a hundredth, at which a round yields `ratio` tokens."""
    return bisect_left(range(101), ratio, key=lambda p: sum((p / 100) ** i for i in range(drafts + 1))) / 100


def report(**figures: object) -> None:
    print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}), flush=True)


def start(checkpoint: str, method: str, **options: object) -> tuple[Engine, Engine]:
    """An engine that speculates, and a plain one on the same weights."""
    settings = SETTINGS | options
    engine = Engine(checkpoint, EngineOptions(**settings, speculative_config={"method": method}))
    if method == "ngram":
        engine._scheduler.drafter = partial(Useless, engine.limits.vocab_size)
    return engine, Engine(checkpoint, EngineOptions(**settings), decoder=engine._loop.runner.model)


def time_rounds(engine: Engine, plain: Engine) -> None:
    for context in CONTEXTS:
        plain_ms = step_ms(plain, context)
        for drafts in 1, 2, 3:
            with fixed_count(engine, drafts):
                ms = step_ms(engine, context)
            even = break_even(ms / plain_ms, drafts)
            report(context=context, drafts=drafts, round_ms=ms, plain_ms=plain_ms, break_even=even)


def time_useless(engine: Engine, plain: Engine, workload: str, runs: int) -> None:
    useless, usual = (rate(each, workload, runs) for each in (engine, plain))
    report(workload=workload, useless_drafts=useless, plain=usual, share=useless / usual)


@contextmanager
def fixed_count(engine: Engine, drafts: int) -> Iterator[None]:
    """Drafts cost nothing, so every round has all that it may."""
    scheduler = engine._scheduler
    usual = scheduler.costs, scheduler.most
    scheduler.costs, scheduler.most = Costs([1.0] * len(scheduler.costs.steps), verifying=0.5), drafts
    before = engine.stats().draft_tokens
    yield
    assert engine.stats().draft_tokens - before >= (3 * ROUNDS - 1) * drafts
    scheduler.costs, scheduler.most = usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("method", choices=["mtp", "ngram"])
    parser.add_argument("--runs", type=int, default=1, help="of batch_64")
    parser.add_argument("--profile", action="store_true", help="show the kernels of a round of three drafts")
    parser.add_argument("--set", nargs="*", default=[], help="further options of the engine, as KEY=JSON")
    args = parser.parse_args()
    options = {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}
    engine, plain = start(args.checkpoint, args.method, **options)
    time_rounds(engine, plain)
    for workload in "decode_b1", "batch_64":
        time_useless(engine, plain, workload, args.runs)
    if args.profile:
        with fixed_count(engine, 3):
            step_ms(engine, CONTEXTS[0], profile=True)


if __name__ == "__main__":
    main()
