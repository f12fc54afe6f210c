"""Drafts with the model's next-token layer (MTP), on the device, at the end of each step.

The layer caches an entry for each position, made from its hidden state and the token after it. The forward
pass stores those whose next token is an input. A row's last entry waits for the sampling, and is the start of
the first draft. Later drafts continue from the layer's own results, in entries that the next step overwrites.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from minimoe import kernels
from minimoe.engine.device.inputs import SAMPLING_LINES, ForwardInputs, sampling_views
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.device.transfer import staging
from minimoe.engine.scheduling.step import Step
from minimoe.engine.speculation.runner import DraftRunner
from minimoe.engine.speculative_config import SpeculativeConfig
from minimoe.models.batch import Batch, CacheSpec, StateSpec
from minimoe.models.decoder import Decoder
from minimoe.models.predictor import Predictor


class MtpRunner(DraftRunner):
    def __init__(self, config: SpeculativeConfig, model: Decoder, *plain: Any) -> None:
        if model.predictor is None:
            raise ValueError(
                'speculative_config\'s method "mtp" needs a next-token layer, as Qwen3.5, GLM and '
                'DeepSeek-V3 have, and this checkpoint has none: "ngram" works with any model'
            )
        super().__init__(config, model, *plain)

    @property
    def _predictor(self) -> Predictor:
        assert self.model.predictor
        return self.model.predictor

    def forward(self, step: Step) -> None:
        if step.drafting.following >= 0:
            self._following.fill_(step.drafting.following)
        if step.drafting.depth:
            self._send_rows(np.array(step.slots[: step.sampled], np.int32))
        super().forward(step)

    def endings(self) -> dict[Hashable, Callable[[], object]]:
        sizes = [rows for rows in reversed(self.sizes.rows) if rows <= self._most_rows]
        keys = [(rows, depth) for rows in sizes for depth in range(self._drafts, 0, -1)]
        drafting: dict[Hashable, Callable[[], object]] = {
            ("end", *key): partial(self._end, *key) for key in keys
        }
        return drafting | super().endings()

    def _cache_specs(self) -> list[CacheSpec | StateSpec]:
        return [*super()._cache_specs(), self._predictor.layer.mixer.cache_spec]

    def _make_inputs(self, sizes: StepSizes, max_length: int) -> None:
        super()._make_inputs(sizes, max_length)
        self._most_rows = min(
            rows for rows in self.sizes.rows if rows >= min(self.sizes.verified // 2, sizes.slots)
        )
        self._settings = SAMPLING_LINES * -(-self._most_rows // 4) * 4
        self._rows = self.inputs.buffer.new_zeros(
            self._settings + self._most_rows + 1
        )  # settings, then starts
        self._following = self.inputs.buffer.new_zeros(1)

    def _send_rows(self, slots: np.ndarray) -> None:
        """Drafts are drawn with their requests' own settings and noise, so that they agree most often."""
        pinned = staging(len(self._rows), self.device)
        host = pinned.numpy()
        host[: self._settings] = 0
        self.inputs.fill_sampling(host[: self._settings], slots, slots, slots)
        host[self._settings :] = np.arange(self._most_rows + 1).clip(max=len(slots))
        self._rows.copy_(pinned, non_blocking=True)

    def _forward(self, batch: Batch, inputs: ForwardInputs) -> Tensor:
        *tables, table = batch.layer_tables
        *caches, cache = self.caches
        batch = self._placed(batch, inputs)
        hidden = self.model.forward(replace(batch, layer_tables=tables, wanted=None), caches)
        if batch.prefill or batch.row_tokens > 1:
            following = batch.tokens.roll(-1)
            if batch.prefill:  # a row that is not sampled is the last
                kernels.scatter_rows(following, batch.live - 1, self._following)
            embedded = kernels.gather_rows(self.model.embedding, following)
            self._predictor.store(hidden, embedded, batch.positions, batch.locations[table], cache)
        return hidden

    def _end(self, rows: int, depth: int) -> None:
        ahead = max(depth, 1)
        slots, picks, tokens, *lines = self._accept(rows, ahead).unbind()
        locations = lines[:ahead]
        positions = lines[ahead:]
        hidden = kernels.gather_rows(self.sampler.hidden, picks)
        embedding = self.model.embedding
        if not depth:
            embedded = kernels.gather_rows(embedding, tokens)
            return self._predictor.store(hidden, embedded, positions[0], locations[0], self.caches[-1])
        logits = replace(self.model, head=self._predictor.head).logits
        settings = sampling_views(self._rows[: self._settings], rows)
        for i in range(depth):
            batch = Batch(
                tokens=tokens,
                positions=positions[i],
                live=self._rows[-1:],
                starts=self._rows[self._settings :][: rows + 1],
                lengths=positions[i + 1],
                slots=slots,
                prefill=False,
                page_tables=[self.inputs.page_tables[self.layout.layer_tables[-1]]],
                locations=[locations[i]],
                layer_tables=[0],
            )
            hidden = self._predictor.forward(
                hidden, kernels.gather_rows(embedding, tokens), batch, self.caches[-1]
            )
            tokens = kernels.sample(logits(hidden), *settings._replace(positions=positions[i + 2])[:-1])
            kernels.scatter_rows(self.inputs.progress[i + 1], slots, tokens)
