"""What `fp8_activations` gains and costs on an FP8 checkpoint.

    python benchmarks/fp8_activations.py CHECKPOINT

The cost is the mean change in a prompt token's logprob. Beside it stands the change that comes from bf16
rounding alone, when the same prompts are run in smaller steps.
"""

import argparse
import json
import random
import time

import numpy as np
from workloads import PREFILL

from minimoe import LLM, SamplingParams


def run(checkpoint: str, **options: object) -> tuple[float, np.ndarray]:
    """Prompt tokens a second on `prefill_19456`, and the logprobs of 8 prompts of 1,024 tokens."""
    draw, lengths, times = random.Random(0), PREFILL["prefill_19456"], []

    def prompts(lengths: list[int]) -> list[dict[str, list[int]]]:
        return [{"prompt_token_ids": draw.choices(range(10, 30_000), k=n)} for n in lengths]

    with LLM(checkpoint, skip_tokenizer_init=True, **options) as llm:
        for batch in [prompts(lengths) for _ in range(3)]:
            start = time.perf_counter()
            llm.generate(batch, SamplingParams(max_tokens=1), use_tqdm=False)
            times.append(time.perf_counter() - start)
        scored = llm.generate(
            prompts([1024] * 8), SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
        )
    pairs = (zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True) for r in scored)
    return sum(lengths) / min(times), np.array([[entry[token].logprob for token, entry in p] for p in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    checkpoint = parser.parse_args().checkpoint
    rate, logprobs = run(checkpoint)
    print(json.dumps({"run": "default", "prefill_19456": round(rate)}))
    for option in {"fp8_activations": True}, {"max_num_batched_tokens": 1000}:
        rate, other = run(checkpoint, **option)
        change = round(float(np.abs(other - logprobs).mean()), 4)
        print(json.dumps({"run": option, "prefill_19456": round(rate), "logprob_change": change}), flush=True)


if __name__ == "__main__":
    main()
