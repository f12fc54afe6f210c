"""Time the first token of a long prompt, without the prefix cache's help and with it.

python benchmarks/prefix_cache.py CHECKPOINT [--tokens 16384] [--new 128]
"""

import argparse
import json
import random
import time

from minimoe import LLM, SamplingParams


def measure(llm: LLM, tokens: int = 16384, new: int = 128, runs: int = 4) -> dict[str, float]:
    """The best of `runs`, each on a fresh prompt and then on that prompt with its last `new` replaced."""
    params = SamplingParams(max_tokens=1, temperature=0.0, detokenize=False)
    draw = random.Random()  # unseeded, so that a second call on one LLM finds nothing cached

    def first_token(prompt: list[int], cached: int) -> float:
        start = time.perf_counter()
        (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        if result.num_cached_tokens != cached:
            raise RuntimeError(f"{result.num_cached_tokens} tokens came from the cache, not {cached}")
        return elapsed

    cold, warm = [], []
    for _ in range(runs):
        prompt = draw.choices(range(10, 30_000), k=tokens)
        cold.append(first_token(prompt, 0))
        warm.append(first_token(prompt[:-new] + draw.choices(range(10, 30_000), k=new), tokens - new))
    figures = {"uncached_ms": 1e3 * min(cold), "cached_ms": 1e3 * min(warm), "ratio": min(cold) / min(warm)}
    return {name: round(value, 2) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=16384, help="the prompt's length")
    parser.add_argument("--new", type=int, default=128, help="how many of its last tokens are not cached")
    args = parser.parse_args()
    if not 0 < args.new < args.tokens or (args.tokens - args.new) % 16:
        parser.error("the cached part, --tokens less --new, must be a positive multiple of 16")
    print(json.dumps(measure(LLM(args.checkpoint, skip_tokenizer_init=True), args.tokens, args.new)))


if __name__ == "__main__":
    main()
