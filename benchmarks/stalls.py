"""Time what a long prompt does to others, through `LLM` from three threads.

    python benchmarks/stalls.py CHECKPOINT [--tokens 32768] [--set KEY=JSON ...]

One thread reads a stream. The second sends the long prompt, and 50 ms later the third sends one of 50 tokens.
The figures are medians of the runs after the first, in milliseconds.
"""

import argparse
import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from minimoe import LLM, SamplingParams

SHORT_TOKENS = 50
SHORT_DELAY = 0.05


def prompt(tokens: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.choices(range(10, 500), k=tokens)}


def first_token(llm: LLM, request: dict[str, list[int]], delay: float = 0.0) -> float:
    time.sleep(delay)
    start = time.perf_counter()
    llm.generate([request], SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    return time.perf_counter() - start


def measure(llm: LLM, tokens: int) -> dict[str, float]:
    """Seconds, of one run."""
    running = threading.Event()
    over = threading.Event()

    def read_stream() -> list[float]:
        arrivals = []
        for _ in llm.stream(prompt(128), SamplingParams(max_tokens=None, ignore_eos=True, detokenize=False)):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 20:
                running.set()
            if over.is_set():
                return arrivals
        raise RuntimeError("the stream ended before the long prompt did")

    alone = first_token(llm, prompt(tokens))
    long_prompt = prompt(tokens)
    with ThreadPoolExecutor(3) as pool:
        stream = pool.submit(read_stream)
        stream.add_done_callback(lambda _: running.set())
        running.wait()
        long = pool.submit(first_token, llm, long_prompt)
        short = pool.submit(first_token, llm, prompt(SHORT_TOKENS), SHORT_DELAY)
        try:
            figures = {"short_first_token": short.result(), "long_first_token": long.result()}
            time.sleep(SHORT_DELAY)  # for the stream's token that closes the last gap
        finally:
            over.set()
        gap = max(later - earlier for earlier, later in pairwise(stream.result()))
    return {"longest_gap": gap, **figures, "long_first_token_alone": alone}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=32768, help="the long prompt's length")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], help="further arguments of LLM")
    args = parser.parse_args()
    settings = {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}
    llm = LLM(args.checkpoint, skip_tokenizer_init=True, **settings)
    _, *runs = (measure(llm, args.tokens) for _ in range(1 + args.runs))
    print(
        json.dumps(
            {f"{name}_ms": round(1e3 * statistics.median(run[name] for run in runs), 1) for name in runs[0]}
        )
    )


if __name__ == "__main__":
    main()
