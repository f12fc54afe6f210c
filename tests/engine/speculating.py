"""Small models whose drafts are often right, and engines that always draft."""

import torch

from minimoe.engine.speculation.payoff import Costs
from tests.checkpoints import write_checkpoint
from tests.models.driver import edit_tensors


def guessable_checkpoint(folder, family, mtp, **changes):
    """Its next-token layer passes the token's embedding on, which is a good part of what the model does."""
    write_checkpoint(folder, family, mtp=mtp, **changes)
    with edit_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(("mtp.fc.weight", "eh_proj.weight")):
                tensor.mul_(0.1).add_(torch.eye(*tensor.shape))
            elif ("o_proj" in name or "out_proj" in name) and tensor.itemsize > 1:
                tensor /= 8
    return folder


def always_draft(engine):
    """Make drafts free, so that every step has as many as it may."""
    scheduler = engine._scheduler
    scheduler.costs = Costs([1.0] * len(scheduler.costs.steps), verifying=0.5)
    return engine
