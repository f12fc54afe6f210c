"""Show what an FP8 cache does to a real model's logprobs, beside what bf16 does.

    python benchmarks/fp8_cache.py [MODEL] [--tokens 512]

The text is Python's own language reference. Each line compares with a run in float32, so this needs the CPU.
"""

import argparse
import json
from pydoc_data.topics import topics

import torch

from minimoe import LLM, SamplingParams

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS = {
    "float32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "bf16, FP8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}


def score(model: str, tokens: int, options: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's logprob, and the likeliest token in its place."""
    with LLM(model, device="cpu", kv_cache_tokens=2 * tokens, **options) as llm:
        ids = llm.get_tokenizer().encode(" ".join(topics["execmodel"].split()))[:tokens]
        params = SamplingParams(max_tokens=1, prompt_logprobs=1)
        (result,) = llm.generate([{"prompt_token_ids": ids}], params, use_tqdm=False)
    places = result.prompt_logprobs[1:]
    own = [place[token].logprob for place, token in zip(places, ids[1:], strict=True)]
    return torch.tensor(own), torch.tensor([min(place, key=lambda t: place[t].rank) for place in places])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    results = {name: score(args.model, args.tokens, options) for name, options in RUNS.items()}
    exact, exact_best = results["float32"]
    for name, (logprobs, best) in results.items():
        figures = {
            "mean_change": (logprobs - exact).abs().mean(),
            "same_best_token": (best == exact_best).float().mean(),
            "perplexity": logprobs.mean().neg().exp(),
        }
        print(json.dumps({"run": name} | {key: round(float(value), 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
