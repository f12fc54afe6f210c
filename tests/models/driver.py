"""Runs a decoder on one sequence without the engine, and edits checkpoints."""

import contextlib
import itertools
import json

import torch
from safetensors.torch import load_file, save_file

from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.batch import Batch, StateRows, StateSpec
from minimoe.models.loader import load_model

IDS = torch.randint(0, 515, (70,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.inference_mode()
def logprobs(decoder, ids=IDS, cuts=(), padding=0):
    """Feed `ids` in steps that end at `cuts`, through scattered pages and states, in a cache full of NaN."""
    device = decoder.device

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    pages = list(range(2 * (len(ids) // PAGE_SIZE) + 1, 0, -2))
    specs = decoder.cache_specs
    tables = [spec for spec in dict.fromkeys(specs) if not isinstance(spec, StateSpec)]
    caches = [
        torch.full((pages[0] + 1, *spec.page_shape), torch.nan, dtype=decoder.dtype, device=device)
        if spec in tables
        else torch.full((3, spec.size), torch.nan, device=device)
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
            page_tables=[ints([pages])] * len(tables),
            locations=[ints(locations + [-1] * padding)] * len(tables),
            layer_tables=[tables.index(spec) if spec in tables else -1 for spec in specs],
            states=StateRows(ints([2]), ints([2]), ints([-1] * (end - start + padding))),
        )
        logits.append(decoder.logits(decoder.forward(batch, caches)[: end - start]))
    return torch.cat(logits).log_softmax(-1).cpu()


def load(folder, dtype=torch.float32, device="cpu"):
    return load_model(folder, torch.device(device), dtype)


def edit_config(folder, **changes):
    """Replace keys of config.json. None removes one."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


@contextlib.contextmanager
def edit_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def shard(folder, count=3):
    """Deal the one file's tensors out to shards with an index, and return the shards' paths."""
    tensors = load_file(folder / "model.safetensors")
    files = [f"model-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]
    weight_map = dict(zip(tensors, itertools.cycle(files)))
    for file in files:
        save_file({name: t for name, t in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "model.safetensors").unlink()
    return [folder / file for file in files]
