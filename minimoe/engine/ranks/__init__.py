"""One model over several processes. Rank 0 has the scheduler, and the others repeat its steps.

This module imports no torch.
"""

from minimoe.engine.options import EngineOptions
from minimoe.engine.ranks.place import launched_place


def follow_if_launched(model: str, options: EngineOptions) -> None:
    """On torchrun's ranks other than 0, work for rank 0 and then end the process. Elsewhere, return."""
    if (place := launched_place(options)) and place.rank:
        from minimoe.engine.ranks.follower import follow

        follow(model, options, place)
