"""What each card holds, and what a decode step exchanges, when a model is split. Needs no GPU or weights.

python benchmarks/scaling.py benchmarks/configs/gpt-oss-120b.json

It builds each rank's share on the meta device, and counts the collectives that the runner really calls.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from minimoe.engine.device.sizes import StepSize
from minimoe.engine.options import EngineOptions
from minimoe.engine.startup import load
from minimoe.kernels.runtime import jit
from minimoe.models.communicator import Communicator
from minimoe.models.loader import check_split

ROWS = (1, 64, 1792)


class Ring:
    """A back end that only notes the bytes that one card would send in a ring, for each collective."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.sent: list[float] = []

    def allreduce(self, tensors: list[Tensor], options: object) -> None:
        self.sent.append(2 * (self.size - 1) / self.size * tensors[0].nbytes)

    def _allgather_base(self, whole: Tensor, part: Tensor, options: object) -> None:
        self.sent.append((self.size - 1) * part.nbytes)

    def broadcast(self, tensors: list[Tensor], options: object) -> None:
        self.sent.append(tensors[0].nbytes)


def figures(folder: Path, size: int) -> list[str]:
    check_split(folder, size)
    ring, weights = Ring(size), 0
    for rank in range(size):
        group = Communicator(rank, size, ring) if size > 1 else None
        runner, _ = load(folder, torch.device("meta"), EngineOptions(), group)
        weights = max(weights, runner.model.nbytes)
    cache = sum(runner.layout.page_bytes / t.page_size for t in runner.layout.tables if t.window is None)
    counts, sent = [], []
    for rows in ROWS:
        ring.sent.clear()
        runner.run_model(StepSize(rows, False))
        runner.sampler.sample(rows)
        counts.append(len(ring.sent))
        sent.append(f"{sum(ring.sent) / 1e6:,.1f}")
    return [str(size), f"{weights / 2**30:.1f}", f"{cache / 2**10:.1f}", str(counts[0]), *sent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path, help="a model's config.json")
    parser.add_argument("--cards", type=int, nargs="+", default=[1, 2, 4, 8])
    args = parser.parse_args()
    titles = ["Cards", "Weights, GiB", "Cache, KiB a token", "Collectives"]
    titles += [f"MB sent, {rows:,} row{'s' * (rows > 1)}" for rows in ROWS]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    with tempfile.TemporaryDirectory() as folder, jit.collecting("sm_90a"):
        shutil.copy(args.config, Path(folder, "config.json"))
        for size in args.cards:
            print("|", " | ".join(figures(Path(folder), size)), "|", flush=True)


if __name__ == "__main__":
    main()
