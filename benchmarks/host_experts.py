"""Time a model that does not fit its share of the card: one JSON line a workload, with the cache's hit rate.

    python benchmarks/host_experts.py CHECKPOINT [--share 0.28] [--set KEY=JSON ...]

`synth_checkpoint.py --compact` writes one that leaves the host's memory to the experts.
"""

import argparse
import json
import logging
import random
import time
from pathlib import Path

import torch
from bench import vocab_size
from workloads import DECODE, PREFILL

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams

UNTIMED_TOKENS = 24  # as in workloads.py


def link_rate() -> float:
    """The bytes a second that the copy engine moves from pinned memory, at best."""
    source = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    times = []
    for _ in range(8):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return source.nbytes / min(times)


class Bench:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self.link = link_rate()
        self.engine = Engine(str(folder), options)
        layers = self.engine._loop.runner.model.host.layers
        self.expert_bytes = sum(layer.size for layer in layers) / len(layers)
        self.vocabulary = range(10, vocab_size(folder) - 1200)
        self.random = random.Random(0)

    def prefill(self, lengths: list[int]) -> dict[str, float]:
        self._add(lengths, SamplingParams(max_tokens=1, temperature=0))
        return self._time(sum(lengths), outputs=len(lengths))

    def decode(self, prompt: int, sampled: bool, tokens: int) -> dict[str, float]:
        """It ends while the last step runs, as one also does when the timing starts."""
        draw = {"temperature": 0.8, "top_p": 0.95} if sampled else {"temperature": 0}
        self._add([prompt], SamplingParams(max_tokens=UNTIMED_TOKENS + tokens + 1, ignore_eos=True, **draw))
        self._await(UNTIMED_TOKENS)
        figures = self._time(tokens, outputs=tokens)
        self._await(1)
        return figures

    def _add(self, lengths: list[int], params: SamplingParams) -> None:
        for number, length in enumerate(lengths):
            self.engine.add(number, self.random.choices(self.vocabulary, k=length), params)

    def _await(self, count: int) -> None:
        while count > 0:
            outputs = self.engine.step()
            assert not any(output.error for output in outputs), outputs
            count -= len(outputs)

    def _time(self, tokens: int, outputs: int) -> dict[str, float]:
        """The misses' rate is over the whole time, the arithmetic's included."""
        before = self.engine.stats()
        start = time.perf_counter()
        self._await(outputs)
        seconds = time.perf_counter() - start
        after = self.engine.stats()
        hits = after.expert_hits - before.expert_hits
        misses = after.expert_misses - before.expert_misses
        moved = misses * self.expert_bytes / seconds
        return {
            "tokens_a_second": round(tokens / seconds, 1),
            "hit_rate": round(hits / (hits + misses), 3),
            "misses_GB_a_second": round(moved / 1e9, 1),
            "link_GB_a_second": round(self.link / 1e9, 1),
            "share_of_link": round(moved / self.link, 3),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--share", type=float, default=0.28, help="gpu_memory_utilization")
    parser.add_argument(
        "--only", nargs="+", choices=[*DECODE, *PREFILL], default=["decode_b1", "prefill_19456"]
    )
    parser.add_argument("--tokens", type=int, default=128, help="that a decoding workload times")
    parser.add_argument("--set", nargs="*", default=[], help="further engine options")
    args = parser.parse_args()
    settings = {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d ms: %(message)s")
    bench = Bench(args.checkpoint, EngineOptions(gpu_memory_utilization=args.share, **settings))
    for name in args.only:
        figures = bench.decode(*DECODE[name], args.tokens) if name in DECODE else bench.prefill(PREFILL[name])
        print(json.dumps({"workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
