"""From hidden states to tokens and logprobs, on the device."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimoe import kernels
from minimoe.engine.device.inputs import Inputs, SamplingInputs
from minimoe.engine.device.sizes import StepSizes, ladder
from minimoe.engine.device.transfer import download, upload
from minimoe.engine.outputs import TokenLogprobs
from minimoe.engine.scheduling.step import Bias, Edits, Score
from minimoe.kernels.types import CoarseWeights
from minimoe.models.decoder import Decoder

SLICE = 512  # rows of logits that exist at once: enough for the output product to be bound by arithmetic
SLICE_SIZES = ladder(SLICE)
_KEPT_BIASES = 32  # stay on the device while their requests run; each may take 2 MB


class Logprobs(NamedTuple):
    """The fields of `TokenLogprobs`, for a slice of rows."""

    tokens: Tensor
    chosen: Tensor
    ranks: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    def download(self) -> "Logprobs":
        return Logprobs(*map(download, self))


def entries(slices: Iterable[Logprobs]) -> list[TokenLogprobs]:
    return [TokenLogprobs(*row) for part in slices for row in zip(*(t.tolist() for t in part), strict=True)]


class Sampler:
    def __init__(self, model: Decoder, inputs: Inputs, sizes: StepSizes, processed: bool) -> None:
        self._model = model
        self._processed = processed  # a sampled token's logprobs are those that it was drawn with
        self._inputs = inputs
        self._device = model.device
        self._sizes = sizes
        self.hidden = torch.zeros(
            sizes.logit_rows[-1], model.hidden_size, dtype=model.dtype, device=model.device
        )
        self._biases: WeakKeyDictionary[Bias, list[Tensor]] = WeakKeyDictionary()
        self._coarse: CoarseWeights | None = None

    def take_shortcut(self) -> None:
        """Make the coarse copy of the output matrix, or bring it up to date."""
        head = self._model.head
        assert isinstance(head, Tensor)
        self._coarse = kernels.coarsen(head[: self._model.vocab_size], out=self._coarse)

    def sample(self, rows: int, edits: Edits | None = None) -> list[Logprobs]:
        """Sample from the first `rows` of `hidden` into the slots' last tokens. Return wanted logprobs."""
        inputs = self._inputs.sampling(rows)
        reports = []
        for first in range(0, rows, SLICE):
            part = slice(first, min(first + SLICE, rows))
            if report := self._sample_slice(part, SamplingInputs(*(t[part] for t in inputs)), edits):
                reports.append(report)
        if self._model.communicator:  # only rank 0 knows the edits
            self._model.communicator.broadcast(self._inputs.last_tokens)
        return reports

    def score(self, hidden: Tensor, score: Score) -> list[Logprobs]:
        reports = []
        for first in range(0, len(score.targets), SLICE):
            targets = np.array(score.targets[first : first + SLICE], np.int32)
            index = np.full(self._sizes.pad(len(targets), SLICE_SIZES), -1, np.int32)
            index[: len(targets)] = np.arange(len(targets)) + score.first + first
            logits = self._model.logits(kernels.gather_rows(hidden, upload(index, self._device)))
            reports.append(_logprobs(logits[: len(targets)], upload(targets, self._device), score.top))
            del logits  # before the next slice's are made
        return reports

    def _sample_slice(self, part: slice, inputs: SamplingInputs, edits: Edits | None) -> Logprobs | None:
        hidden = self.hidden[part]
        if self._coarse and not edits and len(hidden) <= self._coarse.MOST_TOKENS:
            tokens = kernels.sample_head(hidden, self._coarse, *inputs[:-1], cap=self._model.logits_cap)
            kernels.scatter_rows(self._inputs.last_tokens, inputs.slots, tokens)
            return None
        logits = self._model.logits(hidden)
        wanted = self._within(part, edits.logprob_rows) if edits else []
        raw = logits
        if edits and not edits.only_reports:
            if wanted and not self._processed:
                raw = kernels.gather_rows(logits, wanted[0])
            if adjusted := self._within(part, edits.rows, edits.tokens, edits.penalties, edits.offsets):
                kernels.adjust_logits(logits, *adjusted)
            for rows, bias in edits.biases:
                if biased := self._within(part, rows):
                    self._add_bias(logits, biased[0], bias)
            if masked := self._within(part, edits.mask_rows, edits.masks):
                kernels.mask_logits(logits, *masked)
        tokens = kernels.sample(logits, *inputs[:-1], flag_nan=True)
        kernels.scatter_rows(self._inputs.last_tokens, inputs.slots, tokens)
        if not (edits and wanted):
            return None
        if self._processed:
            kernels.process_logits(logits, inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p)
            raw = logits if edits.only_reports else kernels.gather_rows(logits, wanted[0])
        chosen = kernels.gather_rows(tokens, wanted[0]).clamp_min_(0)  # a NaN row's is not reported
        return _logprobs(raw[: len(chosen)], chosen, edits.top)

    def _add_bias(self, logits: Tensor, rows: Tensor, bias: Bias) -> None:
        entries = self._biases.get(bias) or [upload(x, self._device) for x in (bias.tokens, bias.offsets)]
        if len(self._biases) < _KEPT_BIASES:
            self._biases[bias] = entries
        offsets = logits.new_zeros(logits.shape[1]).index_add_(0, *entries)
        logits.index_add_(0, rows, offsets.expand(len(rows), -1))

    def _within(self, part: slice, rows: NDArray, *columns: NDArray) -> list[Tensor]:
        """Upload the entries whose rows lie in a slice, with the rows counted from its start."""
        start, end = rows.searchsorted((part.start, part.stop))
        if start == end:
            return []
        arrays = rows[start:end] - part.start, *(column[start:end] for column in columns)
        return [upload(values, self._device) for values in arrays]


def _logprobs(logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
    chosen, ranks, top_logprobs, top_tokens = kernels.logprobs(logits, tokens, top)
    return Logprobs(tokens, chosen, ranks, top_tokens, top_logprobs)
