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
from contextlib import closing
from functools import partial

from profile_step import table, trace
from workloads import Workloads

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.speculation.drafters import Guess, Lookup
from minimoe.engine.speculation.payoff import Costs

CONTEXTS = (1024, 32768)
ROUNDS = 100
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
        start = time.perf_counter()
        for _ in range(steps):
            engine.step()
        return 1e3 * (time.perf_counter() - start) / steps

    best = min(run(ROUNDS) for _ in range(3))
    if profile:
        spans = trace(partial(run, 10))
        ends = [i for i, span in enumerate(spans) if "DtoH" in span.name]
        print(table(spans[ends[1] : ends[-1] + 1], len(ends) - 2))
    engine.abort(0)
    return best


def rates(engine: Engine, runs: int) -> dict[str, float]:
    def generate(prompts, new_tokens, temperature, top_p):
        answers = [[] for _ in prompts]
        for number, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True)):
            engine.add(number, prompt, GREEDY(max_tokens=count))
        while engine.busy:
            for output in engine.step():
                answers[output.request_id] += output.token_ids
        return answers

    workloads = Workloads(generate, engine.limits.vocab_size, runs)
    return {name: workloads.run(name) for name in ("decode_b1", "batch_64")}


def break_even(ratio: float, drafts: int) -> float:
    """The acceptance, to a hundredth, at which a round yields `ratio` tokens."""
    return bisect_left(range(101), ratio, key=lambda p: sum((p / 100) ** i for i in range(drafts + 1))) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("method", choices=["mtp", "ngram"])
    parser.add_argument("--runs", type=int, default=3, help="of batch_64; 0 times only the rounds")
    parser.add_argument("--profile", action="store_true", help="show the kernels of a round of three drafts")
    parser.add_argument("--set", nargs="*", default=[], help="further options of the engine, as KEY=JSON")
    args = parser.parse_args()
    settings = SETTINGS | {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}

    def report(**figures: object) -> None:
        print(
            json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}),
            flush=True,
        )

    engine = Engine(args.checkpoint, EngineOptions(**settings, speculative_config={"method": args.method}))
    with closing(
        Engine(args.checkpoint, EngineOptions(**settings), decoder=engine._loop.runner.model)
    ) as plain:
        plain_ms = {context: step_ms(plain, context) for context in CONTEXTS}
        plain_rates = rates(plain, args.runs) if args.runs else {}

    scheduler = engine._scheduler
    costs = scheduler.costs
    if args.method == "ngram":
        scheduler.drafter = partial(Useless, engine.limits.vocab_size)
    scheduler.costs = Costs([1.0] * len(costs.steps), verifying=0.5)
    for context in CONTEXTS:
        for scheduler.most in (1, 2, 3):
            before = engine.stats()
            ms = step_ms(engine, context, args.profile and scheduler.most == 3)
            after = engine.stats()
            steps = (
                after.generated_tokens
                - after.accepted_tokens
                - before.generated_tokens
                + before.accepted_tokens
            )
            assert after.draft_tokens - before.draft_tokens >= (steps - 1) * scheduler.most
            even = break_even(ms / plain_ms[context], scheduler.most)
            report(
                context=context,
                drafts=scheduler.most,
                round_ms=ms,
                plain_ms=plain_ms[context],
                break_even=even,
            )

    scheduler.costs = costs
    for name, rate in rates(engine, args.runs).items() if args.runs else ():
        report(workload=name, useless_drafts=rate, plain=plain_rates[name], share=rate / plain_rates[name])


if __name__ == "__main__":
    main()
