"""The sizes and the inputs of steps whose decoding rows may have drafts."""

import numpy as np
import torch
from numpy.typing import NDArray

from minimoe import kernels
from minimoe.engine.device.inputs import ForwardInputs, Inputs, SamplingInputs
from minimoe.engine.device.layout import CacheLayout
from minimoe.engine.device.sampler import SLICE
from minimoe.engine.device.sizes import StepSize, StepSizes, ladder
from minimoe.engine.device.transfer import upload
from minimoe.engine.scheduling.step import Step


def verifies(step: Step) -> bool:
    return not step.tokens and max(step.counts) > 1


class DraftSizes(StepSizes):
    """A step with drafts has logits for all its tokens, so it is kept to one slice of them."""

    def __init__(self, plain: StepSizes, drafts: int) -> None:
        super().__init__(plain.slots, plain.budget, plain.padded)
        self.drafts = drafts
        self.verified = min(SLICE, self.budget, self.slots * (drafts + 1))
        self._verifying = ladder(self.verified, first=2)
        self.logit_rows = sorted({*self.rows, *self._verifying})

    def fit(self, step: Step) -> tuple[StepSize, int]:
        if step.sampled < len(step.counts):  # even a chunk of one token, so that a drafter sees it
            return StepSize(self.pad(sum(step.counts), self._mixed), True), super().fit(step)[1]
        if not verifies(step):
            return super().fit(step)
        tokens = self.pad(sum(step.counts), self._verifying)
        return StepSize(tokens, False, self.drafts + 1), tokens

    def graphed(self) -> list[StepSize]:
        verifying = [StepSize(n, False, self.drafts + 1) for n in self._verifying if n > 1]
        return sorted(super().graphed() + verifying, reverse=True)


class DraftInputs(Inputs):
    """`last_tokens` grows into the table `progress` of kernels/drafts, whose first line it is."""

    def __init__(self, sizes: DraftSizes, layout: CacheLayout, max_length: int, device: torch.device) -> None:
        lines = 2 * sizes.drafts + 3
        super().__init__(sizes, layout, max_length, device, lines)
        self._drafts = sizes.drafts
        self.progress = self.last_tokens.view(lines, sizes.slots)
        self.sampled = self.buffer.new_zeros(sizes.slots, 4)
        self.draws = self.buffer.new_zeros(sizes.logit_rows[-1])

    def sampling(self, sampled: int) -> SamplingInputs:
        return super().sampling(sampled)._replace(positions=self.draws[:sampled])

    def _fill_tokens(
        self, to: ForwardInputs, section: NDArray, first: int, step: Step, slots: NDArray, ends: NDArray
    ) -> None:
        """With drafts, every token comes from `progress`, is sampled after, and leaves its sample there."""
        if not verifies(step):
            return super()._fill_tokens(to, section, first, step, slots, ends)
        tokens = int(ends[-1])
        counts = np.array(step.counts)
        owners = slots.repeat(counts)
        lines = self._counting[:tokens] - (ends - counts).repeat(counts)  # each token's place in its row
        to.picks[:tokens] = self._counting[:tokens]
        to.sources[:tokens] = sources = lines * self._slots + owners
        places = np.where(lines > 0, sources + self._drafts * self._slots, sources)
        self.fill_sampling(section, owners, to.positions[:tokens] + 1, places)
        if step.drafting.tokens:
            entries = np.array([sources[lines > 0], step.drafting.tokens], np.int32)
            kernels.scatter_rows(self.last_tokens, *upload(entries, self._device).unbind())
