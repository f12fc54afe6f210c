"""Drafts with the model's next-token layer (MTP), on the device, at the end of each step.

The layer caches an entry for each position, made from its hidden state and the token after it. The forward
pass stores those whose next token is an input. A row's last entry waits for the sampling, and is the start of
the first draft. Later drafts continue from the layer's own results, in entries that the next step overwrites.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimoe import kernels
from minimoe.engine.device.inputs import SAMPLING_LINES, ForwardInputs, sampling_views
from minimoe.engine.device.sampler import Logprobs
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.device.transfer import staging
from minimoe.engine.scheduling.step import Edits, Step
from minimoe.engine.speculation.inputs import verifies
from minimoe.engine.speculation.runner import DraftRunner
from minimoe.engine.speculative_config import SpeculativeConfig
from minimoe.models.batch import Batch, CacheSpec, StateSpec
from minimoe.models.decoder import Decoder
from minimoe.models.predictor import Predictor

_PENALTIES = 16384  # entries for all rows: a dozen long answers. Rows beyond them draft without.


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
        self._most_rows = sizes.rows[bisect_left(sizes.rows, min(self.sizes.verified // 2, sizes.slots))]
        self._starts = SAMPLING_LINES * -(-self._most_rows // 4) * 4  # in `_rows`, after the settings
        zeros = self.inputs.buffer.new_zeros
        self._rows = zeros(self._starts + self._most_rows + 1)
        self._following = zeros(1)
        self._penalties = zeros(4, _PENALTIES) - 1  # the arguments of `adjust_logits`
        self._penalized = False

    def _send_rows(self, slots: NDArray) -> None:
        """Drafts are drawn with their requests' own settings and noise, so that they agree most often."""
        pinned = staging(len(self._rows), self.device)
        host = pinned.numpy()
        host[: self._starts] = 0
        self.inputs.fill_sampling(host[: self._starts], slots, slots, slots)
        host[self._starts :] = np.arange(self._most_rows + 1).clip(max=len(slots))
        self._rows.copy_(pinned, non_blocking=True)

    def _sample(self, step: Step, edits: Edits | None) -> list[Logprobs]:
        if step.drafting.depth and (self._penalized or (edits and len(edits.rows))):
            self._send_penalties(step, edits)
        return super()._sample(step, edits)

    def _send_penalties(self, step: Step, edits: Edits | None) -> None:
        """Drafts take the penalties of their row's first token, which lag by a step's few tokens."""
        pinned = staging(self._penalties.numel(), self.device).view(4, -1)
        host = pinned.numpy()
        host[0] = -1
        if edits:
            owners = np.full(sum(step.counts), -1)  # by row of logits
            counts = np.array(step.counts if verifies(step) else [1] * step.sampled)
            owners[counts.cumsum() - counts] = np.arange(step.sampled)
            rows = owners[edits.rows]
            taken = np.flatnonzero(rows >= 0)[:_PENALTIES]
            columns = rows, edits.tokens, edits.penalties.view(np.int32), edits.offsets.view(np.int32)
            host[:, : len(taken)] = [column[taken] for column in columns]
        self._penalized = bool(host[0, 0] >= 0)
        self._penalties.copy_(pinned, non_blocking=True)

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
        for i in range(depth):
            batch = Batch(
                tokens=tokens,
                positions=positions[i],
                live=self._rows[-1:],
                starts=self._rows[self._starts :][: rows + 1],
                lengths=positions[i + 1],
                slots=slots,
                prefill=False,
                page_tables=[self.inputs.page_tables[self.layout.layer_tables[-1]]],
                locations=[locations[i]],
                layer_tables=[0],
            )
            embedded = kernels.gather_rows(embedding, tokens)
            hidden = self._predictor.forward(hidden, embedded, batch, self.caches[-1])
            tokens = self._draw(hidden, positions[i + 2])
            kernels.scatter_rows(self.inputs.progress[i + 1], slots, tokens)

    def _draw(self, hidden: Tensor, positions: Tensor) -> Tensor:
        logits = replace(self.model, head=self._predictor.head).logits(hidden)
        rows, tokens, penalties, offsets = self._penalties.unbind()
        kernels.adjust_logits(
            logits, rows, tokens, penalties.view(torch.float32), offsets.view(torch.float32)
        )
        settings = sampling_views(self._rows[: self._starts], len(hidden))._replace(positions=positions)
        drafts = kernels.sample(logits, *settings[:-1])
        if self.model.communicator:  # only rank 0 knows the penalties
            self.model.communicator.broadcast(drafts)
        return drafts
