"""Which drafts are worth their cost: their chances are measured, and set against what a larger step takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_VERIFYING = 1.03  # a step with any draft takes so much longer, for its padding and its wider kernels


@dataclass(slots=True)
class Acceptance:
    """How often one request's drafts were right, given that those before them were."""

    prior: float  # weighs as much as one try
    fading: float = 0.98  # of what was measured, with each token; so a drafter that failed is tried again
    length: int = 0  # of the request, at the last try
    hits: float = 0.0
    tries: float = 0.0

    def chance(self, length: int) -> float:
        weight = self.fading ** (length - self.length)
        return (self.hits * weight + self.prior) / (self.tries * weight + 1)

    def note(self, length: int, drafted: int, accepted: int) -> None:
        weight = self.fading ** (length - self.length)
        self.length = length
        self.hits = self.hits * weight + accepted
        self.tries = self.tries * weight + min(accepted + 1, drafted)


class Costs(NamedTuple):
    steps: Sequence[float]  # the time of a step of each number of tokens, up to the most that one may verify
    drafting: float = 0.0  # of one draft for each row on the device, as a share of the step without drafts
    verifying: float = _VERIFYING

    def counts(self, offers: Sequence[tuple[float, int]]) -> list[int]:
        """How many of each row's drafts give the most tokens a second. An offer is a chance and a count."""
        rows = len(offers)
        drafts = [(chance**i, row) for row, (chance, most) in enumerate(offers) for i in range(1, most + 1)]
        drafts.sort(reverse=True)
        best = rows / self.steps[rows] * self.verifying
        tokens = float(rows)
        taken = 0
        for count, (chance, _) in enumerate(drafts[: len(self.steps) - 1 - rows], 1):
            tokens += chance
            if (rate := tokens / self.steps[rows + count]) > best:
                best = rate
                taken = count
        counts = [0] * rows
        for _, row in drafts[:taken]:
            counts[row] += 1
        return counts

    def depth(self, offers: Sequence[tuple[float, int]]) -> int:
        """How many drafts the device should make, if it must make as many for every row."""
        rows = len(offers)
        rates = [rows / self.steps[rows]]
        tokens = float(rows)
        size = rows
        while chances := [chance ** len(rates) for chance, most in offers if most >= len(rates)]:
            tokens += sum(chances)
            size += len(chances)
            if size >= len(self.steps):
                break
            drafting = len(rates) * self.drafting * self.steps[rows]
            rates.append(tokens / (self.steps[size] * self.verifying + drafting))
        return rates.index(max(rates))
