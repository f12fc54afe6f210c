"""Small models whose drafts are often right, and engines that always draft."""

import torch

from minimoe.engine.speculation.drafters import Guess
from minimoe.engine.speculation.payoff import Acceptance, Costs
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


def foretell(engine, answers):
    """Draft these answers' own tokens, but for every fifth. A lookup finds nothing in random text."""
    texts = [answer.prompt + answer.tokens for answer in answers]

    class Foreteller:
        on_device = False

        def guess(self, request, pending, most):
            known = list(request.tokens)
            text = next((text for text in texts if text[: len(known)] == known), [])
            agreed = max(n for n in range(len(pending) + 1) if pending[:n] == text[len(known) :][:n])
            places = range(request.computed + agreed, len(text))[:most]
            return Guess([text[i] ^ (i % 5 == 0) for i in places], Acceptance(0.8)) if places else None

    engine._scheduler.drafter = Foreteller
    return always_draft(engine)
