"""Runs steps on the device: from a CUDA graph where there is one, and else by the same code directly."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.engine.device.cache import CacheLayout
from minimoe.engine.device.inputs import Inputs
from minimoe.engine.device.sampler import Logprobs, Sampler, entries
from minimoe.engine.device.sizes import StepSize, StepSizes
from minimoe.engine.device.transfer import download
from minimoe.engine.scheduling.step import Edits, Result, Step
from minimoe.models.batch import Batch
from minimoe.models.decoder import Decoder


class Runner:
    """Starts with a cache of one page, which is enough to warm up, and without graphs."""

    def __init__(self, model: Decoder, sizes: StepSizes, max_length: int) -> None:
        self.model, self.sizes, self.device = model, sizes, model.device
        self.layout = CacheLayout(model)
        self.caches = self.layout.allocate(1)
        self.inputs = Inputs(sizes, len(self.layout.windows), max_length, model.device)
        self.sampler = Sampler(model, self.inputs, sizes)
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}  # by size, and by count of sampled rows
        self._scores: list[list[Logprobs]] = []

    def forward(self, step: Step) -> None:
        size = self.sizes.of(sum(step.counts), len(step.counts))
        self.inputs.send(step, size, self.sizes.pad(step.sampled, self.sizes.rows))
        if size in self.graphs and not step.scores:
            self.graphs[size].replay()
            self._scores = []
        else:
            hidden = self.run_model(size)
            self._scores = [[part.download() for part in self.sampler.score(hidden, s)] for s in step.scores]

    def sample(self, step: Step, edits: Edits | None) -> Callable[[], Result]:
        rows, logprobs = self.sizes.pad(step.sampled, self.sizes.rows), []
        if rows in self.graphs and edits is None:
            self.graphs[rows].replay()
        elif rows:
            logprobs = [part.download() for part in self.sampler.sample(rows, edits)]
        last_tokens, scores, done = download(self.inputs.last_tokens), self._scores, None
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

    def run_model(self, size: StepSize) -> Tensor:
        """Run the step that was last sent. Give the sampler its hidden states, and return all of them."""
        inputs = self.inputs.forward(size)
        kernels.scatter_rows(self.inputs.page_tables.view(-1), inputs.places, inputs.pages)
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
