"""Replay a real model's routing on real text through the cache of experts, and print the hit rates.

    python benchmarks/expert_hits.py [MODEL] [--tokens 1024]

The model reads each text once, on the CPU. Its choices then go through `fetch_experts` a token at a time, as
one decoding request would make them. The texts come with Python: its language reference, and a module.
"""

import argparse
import inspect
import json
import textwrap
from pydoc_data.topics import topics

import torch
from torch import Tensor

from minimoe import LLM, SamplingParams, kernels
from minimoe.kernels.runtime.dispatch import intercepting

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = {"prose": " ".join(topics["execmodel"].split()), "code": inspect.getsource(textwrap.TextWrapper)}
SHARES = (0.25, 0.5)  # of each layer's experts that are cached


def routing(llm: LLM, ids: list[int]) -> list[Tensor]:
    """For each layer, [tokens, experts]: whether the token chose the expert."""
    layers = []

    def note(operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        if operator.__name__ == "add_norm_route":
            offsets, _, rows = result[-1]
            chosen = torch.bucketize(rows, offsets, right=True) - 1
            layers.append(torch.zeros(len(rows), len(offsets) - 1).scatter_(1, chosen, 1))
        return result

    with intercepting(note):  # scoring takes every token through the last layer's experts too
        llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return layers


def hit_rate(layers: list[Tensor], share: float) -> float:
    counts = torch.zeros(3, dtype=torch.int64)
    for chosen in layers:
        experts = chosen.shape[1]
        slots = int(share * experts)
        pool = torch.zeros(experts, dtype=torch.uint8)
        tables = pool, pool.clone()[:, None], torch.arange(experts).int(), torch.arange(experts), counts
        for offsets in torch.nn.functional.pad(chosen.cumsum(1), (1, 0)).int():
            kernels.fetch_experts(*tables, offsets, slots=slots, overflow=slots)
    return round(float(counts[0] / counts.sum()), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    sizes = {"kv_cache_tokens": 2 * args.tokens, "max_num_batched_tokens": args.tokens}
    with LLM(args.model, device="cpu", **sizes) as llm:
        for name, text in TEXTS.items():
            layers = routing(llm, llm.get_tokenizer().encode(text)[: args.tokens])
            rates = {f"{share:.0%} cached": hit_rate(layers, share) for share in SHARES}
            print(json.dumps({"text": name, "tokens": len(layers[0])} | rates), flush=True)
    even = [torch.stack([row[torch.randperm(len(row))] for row in chosen]) for chosen in layers]
    print(json.dumps({"text": "even routing"} | {f"{s:.0%} cached": hit_rate(even, s) for s in SHARES}))


if __name__ == "__main__":
    main()
