"""Gated DeltaNet: a mixer that keeps one state of fixed size for a request, where attention keeps pages."""

from dataclasses import dataclass

from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import DeltaNet, DeltaPlan
from minimoe.models.batch import Batch, StateSpec
from minimoe.models.parts import Linear


@dataclass(frozen=True)
class GatedDelta:
    qkvz: Linear  # to [queries, keys, values, output gates]
    net: DeltaNet
    out: Linear
    invariant: bool = False

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.net.state_size, self.net.draft_size)

    def plan(self, batch: Batch, table: int) -> DeltaPlan:
        assert batch.states is not None
        states = batch.states.sources, batch.states.targets, batch.states.snapshots
        return kernels.plan_delta(
            batch.starts,
            batch.lengths,
            *states,
            prefill=batch.prefill,
            recurrent=self.invariant,
            accepted=batch.states.accepted,
            row_tokens=batch.row_tokens,
        )

    def __call__(self, x: Tensor, cache: Tensor, plan: DeltaPlan) -> Tensor:
        mixed = kernels.gated_delta(x, self.qkvz(x), self.net, cache, plan, prefetch=True)
        return self.out(mixed)  # from [tokens, value heads * value size]
