"""Show where a step's time goes on the GPU, kernel by kernel.

    python benchmarks/profile_step.py CHECKPOINT decode:1x1024 decode:64x320 sampled:1x1024 prefill:1x128

A case is KIND:REQUESTSxTOKENS, where TOKENS is each request's context or prompt. `sampled` is a decode
step with a temperature and top-p. From Python: `print(profile(llm, "decode:1x1024"))`.

Kernels overlap under programmatic dependent launch, so each is charged the time from the end of the one
before it to its own end. `gap` is the part of that before it started. A kernel has one line for each
kernel that it follows, which tells apart its places in a layer.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from minimoe import LLM, SamplingParams
from minimoe.engine.engine import Engine

STEPS = 10
FIRST_ID = 2**40  # clear of the request ids that the LLM gives out


class Span(NamedTuple):
    end: float  # microseconds
    start: float
    name: str


def profile(llm: LLM, case: str) -> str:
    """Run one case on an idle LLM, and return its table."""
    kind, requests, tokens = parse(case)
    engine = llm._session._engine
    try:
        if kind == "prefill":
            seconds, spans, steps = prefill(engine, requests, tokens)
        else:
            seconds, spans, steps = decode(engine, requests, tokens, kind == "sampled")
    finally:
        for request in range(requests):
            engine.abort(FIRST_ID + request)
    return f"{case}: {seconds * 1e6:,.0f} us by the clock, unprofiled\n{table(spans, steps)}\n"


def parse(case: str) -> tuple[str, int, int]:
    if not (match := re.fullmatch(r"(decode|sampled|prefill):([1-9]\d*)x([1-9]\d*)", case)):
        raise ValueError(f"a case looks like decode:8x512, sampled:1x1024 or prefill:1x128, not {case!r}")
    return match[1], int(match[2]), int(match[3])


def add(engine: Engine, requests: int, tokens: int, params: SamplingParams) -> None:
    for request in range(requests):
        engine.add(FIRST_ID + request, random.choices(range(engine.limits.vocab_size), k=tokens), params)


def decode(engine: Engine, requests: int, tokens: int, sampled: bool) -> tuple[float, list[Span], int]:
    temperature, top_p = (0.8, 0.95) if sampled else (0.0, 1.0)
    params = SamplingParams(max_tokens=None, temperature=temperature, top_p=top_p, ignore_eos=True)
    add(engine, requests, tokens, params)
    for _ in range(requests * tokens // 1024 + STEPS):
        if len(engine.step()) == requests:
            break
    else:
        raise RuntimeError(f"{requests} requests of {tokens} tokens do not run at once")

    def run() -> None:
        for _ in range(STEPS):
            engine.step()

    seconds = timed(run) / STEPS
    spans = trace(run)
    ends = [i for i, span in enumerate(spans) if "DtoH" in span.name]  # the last thing in a step
    return seconds, spans[ends[1] : ends[-1] + 1], len(ends) - 2


def prefill(engine: Engine, requests: int, tokens: int) -> tuple[float, list[Span], int]:
    def run() -> None:
        while engine.busy:
            engine.step()

    params, times = SamplingParams(max_tokens=1, temperature=0.0), []
    for _ in range(2):
        add(engine, requests, tokens, params)
        times.append(timed(run))
    add(engine, requests, tokens, params)
    spans = trace(run)
    return min(times), [Span(spans[0].start, spans[0].start, "start"), *spans], 1


def timed(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def trace(run: Callable[[], None]) -> list[Span]:
    """What the GPU does during `run`, in the order of finishing."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    if not on_gpu:
        raise RuntimeError("torch.profiler recorded nothing on the GPU")
    return sorted(Span(event["ts"] + event["dur"], event["ts"], short(event["name"])) for event in on_gpu)


def short(name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::|\(\w[\w :]*\)(?=-?\d)", "", name)
    return name.partition("(")[0].replace("__nv_bfloat16", "bf16").replace(", ", ",").strip()


def table(spans: list[Span], steps: int) -> str:
    """Each line's figures for one of `steps` steps, in microseconds. The first span only marks the start."""
    charges, gaps = defaultdict(list), defaultdict(float)
    for before, span in pairwise(spans):
        charges[span.name, before.name].append(span.end - before.end)
        gaps[span.name, before.name] += max(0.0, span.start - before.end)
    total = spans[-1].end - spans[0].end
    lines = [
        f"{'calls':>5} {'total':>9} {'share':>6} {'mean':>8} {'min':>8} {'max':>8} {'gap':>6}  kernel (after)"
    ]
    for (name, before), times in charges.items():
        calls, spent = len(times), sum(times)
        lines.append(
            f"{calls / steps:5.0f} {spent / steps:9.1f} {spent / total:6.1%} {spent / calls:8.1f} "
            f"{min(times):8.1f} {max(times):8.1f} {gaps[name, before] / calls:6.1f}  "
            f"{name[:64]} ({before.partition('<')[0][:20]})"
        )
    idle = sum(gaps.values()) / steps
    lines.append(f"{(len(spans) - 1) / steps:5.0f} {total / steps:9.1f} in all, of which gaps {idle:.1f}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("cases", nargs="*", default=["decode:1x1024", "decode:64x320", "prefill:1x1024"])
    args = parser.parse_args()
    try:
        for case in args.cases:
            parse(case)
    except ValueError as error:
        parser.error(str(error))
    llm = LLM(args.checkpoint, device="cuda", skip_tokenizer_init=True)
    for case in args.cases:
        print(profile(llm, case), flush=True)


if __name__ == "__main__":
    main()
