"""The cache of experts: which stay, which go, and where each lies."""

import torch
from torch import Tensor


def fetch_experts(
    pool: Tensor,
    home: Tensor,
    queue: Tensor,
    places: Tensor,
    counts: Tensor,
    offsets: Tensor | None = None,
    *,
    slots: int,
    overflow: int,
) -> None:
    """Move the needed experts to the front of the queue, and copy in those that were not cached."""
    size = home.shape[1]
    before = queue.tolist()
    rows = [1] * len(before) if offsets is None else offsets.diff().tolist()
    after = sorted(before, key=lambda expert: rows[expert] == 0)
    misses = [expert for expert in before[slots:] if rows[expert]]
    kept = set(after[:slots])
    freed = [int(places[expert]) for expert in before[:slots] if expert not in kept]
    spare = range(overflow, overflow + (len(misses) - len(freed)) * size, size)
    for expert, place in zip(misses, [*freed, *spare], strict=True):
        pool[place : place + size] = home[expert]
        places[expert] = place
    queue.copy_(torch.tensor(after))
    counts[0] += sum(map(bool, rows)) - len(misses)
    counts[1] += len(misses)
