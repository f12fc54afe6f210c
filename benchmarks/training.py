"""Time what a training loop waits for, on a GPU: new weights from the same card, sleeping, and waking.

    python benchmarks/training.py CHECKPOINT [--set KEY=JSON ...]

The card must hold the checkpoint's tensors beside the engine: lower `gpu_memory_utilization` for a large one.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from minimoe import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--set", nargs="*", default=[], help="further arguments of LLM")
    parser.add_argument("--runs", type=int, default=2)
    args = parser.parse_args()
    settings = {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}
    files = args.checkpoint.glob("*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file, "cuda").items()}
    free = torch.cuda.mem_get_info()[0]  # by the driver's count, so kernels and graphs are in it
    llm = LLM(args.checkpoint, skip_tokenizer_init=True, **settings)

    def answer() -> list[int]:
        [result] = llm.generate([11] * 16, SamplingParams(temperature=0), use_tqdm=False)
        return result.outputs[0].token_ids

    def seconds(function, *arguments) -> float:
        start = time.perf_counter()
        function(*arguments)
        return round(time.perf_counter() - start, 2)

    expected = answer()
    for _ in range(args.runs):
        held = free - torch.cuda.mem_get_info()[0]
        figures = {"model": args.checkpoint.name, "held_gib": round(held / 2**30, 1)}
        figures["load_weights"] = seconds(llm.load_weights, tensors)
        figures["sleep"] = seconds(llm.sleep)
        figures["share_freed"] = round(1 - (free - torch.cuda.mem_get_info()[0]) / held, 3)
        figures["wake_up"] = seconds(llm.wake_up)
        figures["same_answer"] = answer() == expected
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
