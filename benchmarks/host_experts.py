"""Time a model that does not fit its share of the card: one JSON line a workload, with the cache's hit rate.

    python benchmarks/host_experts.py FOLDER [--model gpt-oss-120b] [--share 0.28] [--set KEY=JSON ...]

A FOLDER with no checkpoint gets a synthetic one, in which every layer's experts are the same bytes of the
file. So it takes 6 GB for gpt-oss-120b, and is loaded as the 65 GB that it stands for. Only minimoe reads it.
"""

import argparse
import json
import logging
import random
import re
import time
from pathlib import Path

import synth_checkpoint
import torch
from bench import vocab_size
from workloads import DECODE, PREFILL

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams

HEADER_BYTES = 32 << 20  # left free for the header, which is written last
UNTIMED_TOKENS = 24  # as in workloads.py


def write_checkpoint(config: synth_checkpoint.Config, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    header, written = {}, {}
    with (folder / "model.safetensors").open("wb") as file:
        start = file.seek(8 + HEADER_BYTES)
        for name, tensor in (item for shard in synth_checkpoint.shards(config) for item in shard.items()):
            key = re.sub(r"layers\.\d+", "", name) if ".experts." in name else name
            if key not in written:
                written[key] = file.tell() - start, file.tell() - start + tensor.nbytes
                file.write(tensor.view(-1).view(torch.uint8).cpu().numpy().data)
            kind = synth_checkpoint.TYPE_NAMES[tensor.dtype]
            header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": written[key]}
        file.seek(0)
        file.write(HEADER_BYTES.to_bytes(8, "little") + json.dumps(header).encode().ljust(HEADER_BYTES))
    (folder / "config.json").write_text(json.dumps(config))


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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="gpt-oss-120b", help="of benchmarks/configs, for an empty folder")
    parser.add_argument("--layers", type=int, help="keep only so many of them")
    parser.add_argument("--share", type=float, default=0.28, help="gpu_memory_utilization")
    parser.add_argument(
        "--only", nargs="*", choices=[*DECODE, *PREFILL], default=["decode_b1", "prefill_19456"]
    )
    parser.add_argument("--tokens", type=int, default=128, help="that a decoding workload times")
    parser.add_argument("--set", nargs="*", default=[], help="further engine options")
    args = parser.parse_args()
    settings = {key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)}
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d ms: %(message)s")
    if not (args.folder / "config.json").exists():
        write_checkpoint(synth_checkpoint.read_config(args.model, args.layers), args.folder)
    if args.only:
        bench = Bench(args.folder, EngineOptions(gpu_memory_utilization=args.share, **settings))
    for name in args.only:
        figures = bench.decode(*DECODE[name], args.tokens) if name in DECODE else bench.prefill(PREFILL[name])
        print(json.dumps({"workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
