"""Runs steps on the device: from a CUDA graph where there is one, and else by the same code directly."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.engine.capacity import Capacity
from minimoe.engine.device.inputs import Inputs
from minimoe.engine.device.layout import CacheLayout
from minimoe.engine.device.sampler import Logprobs, Sampler, entries
from minimoe.engine.device.sizes import StepSize, StepSizes
from minimoe.engine.device.transfer import download
from minimoe.engine.scheduling.step import Edits, Result, Step
from minimoe.models.batch import Batch, StateRows
from minimoe.models.decoder import Decoder


class Runner:
    """Starts with a cache of one page and one state, which is enough to warm up, and without graphs."""

    def __init__(
        self,
        model: Decoder,
        sizes: StepSizes,
        max_length: int,
        cache_dtype: torch.dtype,
        processed_logprobs: bool = False,
    ) -> None:
        self._processed_logprobs = processed_logprobs
        self.model = model
        self.device = model.device
        self.layout = CacheLayout(model.cache_specs, cache_dtype, model.device)
        self._allocate(sizes, max_length, pages=1, states=1)
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}  # by size, and by count of sampled rows
        self._scores: list[list[Logprobs]] = []

    def resize(self, capacity: Capacity) -> None:
        """Allocate the real cache, and inputs for only as many rows and tokens as can run on it."""
        del self.caches, self.inputs, self.sampler
        sizes = StepSizes(capacity.slots, self.sizes.budget, self.sizes.padded)
        self._allocate(sizes, capacity.length, capacity.pages, capacity.states)

    def forward(self, step: Step) -> None:
        size = self.sizes.of(sum(step.counts), len(step.counts))
        self.inputs.send(step, size, self.sizes.pad(step.sampled, self.sizes.rows))
        if size in self.graphs and not step.scores:
            self.graphs[size].replay()
            self._scores = []
        else:
            hidden = self.run_model(size, scored=bool(step.scores))
            self._scores = [[part.download() for part in self.sampler.score(hidden, s)] for s in step.scores]

    def sample(self, step: Step, edits: Edits | None) -> Callable[[], Result]:
        rows = self.sizes.pad(step.sampled, self.sizes.rows)
        logprobs = []
        if rows in self.graphs and edits is None:
            self.graphs[rows].replay()
        elif rows:
            logprobs = [part.download() for part in self.sampler.sample(rows, edits)]
        last_tokens = download(self.inputs.last_tokens)
        scores = self._scores
        done = None
        if self.device.type == "cuda":
            done = torch.cuda.Event()
            done.record()

        def wait() -> Result:
            if done is not None:
                done.synchronize()
            tokens = last_tokens.numpy()[step.slots[: step.sampled]].tolist()
            by_row = dict(zip(edits.logprob_rows.tolist(), entries(logprobs), strict=True)) if edits else {}
            return Result(tokens, by_row, [entries(parts) for parts in scores])

        return wait

    def run_model(self, size: StepSize, scored: bool = False) -> Tensor:
        """Run the step that was last sent. Give the sampler its hidden states, and return all if `scored`."""
        inputs = self.inputs.forward(size)
        kernels.scatter_rows(self.inputs.page_tables.view(-1), inputs.places, inputs.pages)
        states = StateRows(inputs.state_sources, inputs.state_targets, inputs.snapshots)
        batch = Batch(
            tokens=kernels.gather_rows(self.inputs.buffer, inputs.sources),
            positions=inputs.positions,
            live=inputs.live,
            starts=inputs.starts,
            lengths=inputs.lengths,
            slots=inputs.slots,
            prefill=size.prefill,
            page_tables=self.inputs.page_tables.unbind(),
            locations=inputs.locations,
            layer_tables=self.layout.layer_tables,
            states=states if self.layout.state_bytes else None,
            wanted=None if scored else inputs.picks,
        )
        hidden = self.model.forward(batch, self.caches)
        kernels.scatter_rows(self.sampler.hidden, inputs.picks, hidden)
        return hidden

    def close(self) -> None:
        """Give the device's memory back. The runner is unusable afterwards."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        del self.graphs, self.sampler, self.inputs, self.caches, self.model
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _allocate(self, sizes: StepSizes, max_length: int, pages: int, states: int) -> None:
        layout = self.layout
        self.sizes = sizes
        self.inputs = Inputs(sizes, layout, max_length, self.device)
        self.sampler = Sampler(self.model, self.inputs, sizes, self._processed_logprobs)
        self.caches = layout.allocate(pages, states)
