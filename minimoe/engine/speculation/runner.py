"""Runs steps with drafts. The device moves each row to its true length, and accepts drafts after sampling."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from minimoe.engine.device.inputs import ForwardInputs
from minimoe.engine.device.runner import Runner
from minimoe.engine.device.sampler import Logprobs
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.scheduling.step import Edits, Result, Step
from minimoe.engine.speculation.inputs import DraftInputs, DraftSizes
from minimoe.engine.speculative_config import SpeculativeConfig
from minimoe.kernels.drafts.drafts import accept_drafts, place_rows
from minimoe.models.batch import Batch, CacheSpec, StateSpec


class DraftRunner(Runner):
    """A draft is accepted while it equals what the model samples there, so no answer changes."""

    sizes: DraftSizes
    inputs: DraftInputs

    def __init__(self, config: SpeculativeConfig, *plain: Any) -> None:
        self.config = config
        self._drafts = config.num_speculative_tokens
        super().__init__(*plain)

    def endings(self) -> dict[Hashable, Callable[[], object]]:
        return {("end", rows, 0): partial(self._end, rows, 0) for rows in reversed(self.sizes.rows)}

    def _cache_specs(self) -> list[CacheSpec | StateSpec]:
        return [
            StateSpec(spec.size + self._drafts * spec.draft_size) if isinstance(spec, StateSpec) else spec
            for spec in super()._cache_specs()
        ]

    def _make_inputs(self, sizes: StepSizes, max_length: int) -> None:
        self.max_length = max_length
        self.sizes = DraftSizes(sizes, self._drafts)
        self.inputs = DraftInputs(self.sizes, self.layout, max_length, self.device)

    def _forward(self, batch: Batch, inputs: ForwardInputs) -> Tensor:
        return super()._forward(self._placed(batch, inputs), inputs)

    def _placed(self, batch: Batch, inputs: ForwardInputs) -> Batch:
        own = self.inputs
        accepted = place_rows(
            own.progress,
            own.sampled,
            own.draws,
            own.page_tables,
            starts=inputs.starts,
            slots=inputs.slots,
            sources=inputs.sources,
            picks=inputs.picks,
            lengths=inputs.lengths,
            positions=inputs.positions,
            snapshots=inputs.snapshots,
            locations=inputs.locations,
        )
        return replace(batch, states=replace(batch.states, accepted=accepted)) if batch.states else batch

    def _sample(self, step: Step, edits: Edits | None) -> list[Logprobs]:
        logprobs = super()._sample(step, edits)
        rows = self.sizes.pad(step.sampled, self.sizes.rows)
        if graph := self.graphs.get(("end", rows, step.drafting.depth)):
            graph.replay()
        elif rows:
            self._end(rows, step.drafting.depth)
        return logprobs

    def _end(self, rows: int, depth: int) -> None:
        """What follows sampling. `depth` is the number of drafts to make for the next step."""
        self._accept(rows, 0)

    def _accept(self, rows: int, ahead: int) -> Tensor:
        inputs = self.inputs
        page_table = inputs.page_tables[self.layout.layer_tables[-1]]
        return accept_drafts(inputs.progress, inputs.sampled[:rows], page_table, ahead, self.max_length)

    def _result(self, step: Step, last_tokens: NDArray, *logprobs: Any) -> Result:
        lines = last_tokens.reshape(2 * self._drafts + 3, -1)[:, step.slots[: step.sampled]]
        drafts = lines[1 : 1 + step.drafting.depth].T.tolist() if step.drafting.depth else []
        return Result(lines[0].tolist(), *logprobs)._replace(accepted=lines[-2].tolist(), drafts=drafts)
