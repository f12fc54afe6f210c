"""Where a process stands among the ranks."""

import os
from typing import NamedTuple

from minimoe.engine.options import EngineOptions


class Place(NamedTuple):
    """A rank among all ranks, and among those of its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def launched_place(options: EngineOptions) -> Place | None:
    """This process's place if torchrun started the model's ranks, or None if they are ours to start."""
    size = int(options.tensor_parallel_size)
    env = os.environ
    if size == 1 or "RANK" not in env or env.get("WORLD_SIZE", "1") == "1":
        return None
    if env["WORLD_SIZE"] != str(size):
        raise ValueError(
            f"tensor_parallel_size is {size}, but torchrun started {env['WORLD_SIZE']} ranks (WORLD_SIZE): "
            "the two must be equal"
        )
    return Place(int(env["RANK"]), size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
