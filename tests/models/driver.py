"""Runs a decoder on one sequence, without the engine."""

import itertools

import torch

from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.batch import Batch
from minimoe.models.loader import load_model

IDS = torch.randint(0, 515, (70,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.inference_mode()
def logprobs(decoder, ids=IDS, cuts=(), padding=0):
    """Feed `ids` in steps that end at `cuts`, through scattered pages of a cache full of NaN."""
    device = decoder.device

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    pages = list(range(2 * (len(ids) // PAGE_SIZE) + 1, 0, -2))
    specs = decoder.cache_specs
    groups = list(dict.fromkeys(specs))
    caches = [
        torch.full((pages[0] + 1, *spec.page_shape), torch.nan, dtype=decoder.dtype, device=device)
        for spec in specs
    ]
    logits = []
    for start, end in itertools.pairwise([0, *cuts, len(ids)]):
        locations = [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(start, end)]
        batch = Batch(
            tokens=ints(ids[start:end] + [0] * padding),
            positions=ints([*range(start, end), *[0] * padding]),
            live=ints([end - start]),
            starts=ints([0, end - start]),
            lengths=ints([end]),
            slots=ints([0]),
            prefill=end - start > 1,
            page_tables=[ints([pages])] * len(groups),
            locations=[ints(locations + [-1] * padding)] * len(groups),
            layer_groups=[groups.index(spec) for spec in specs],
        )
        logits.append(decoder.logits(decoder.forward(batch, caches)[: end - start]))
    return torch.cat(logits).log_softmax(-1).cpu()


def load(folder, dtype=torch.float32, device="cpu"):
    return load_model(folder, torch.device(device), dtype)
