"""From hidden states to tokens and logprobs, on the device."""

from collections.abc import Iterable, Iterator, Sequence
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
    """For a slice of rows."""

    table: Tensor  # int32 [rows, 3 + 2 * alternatives]: the fields of `TokenLogprobs`, side by side
    rows: NDArray | slice  # those that are wanted
    top: int  # and their alternatives

    def download(self) -> "Logprobs":
        return self._replace(table=download(self.table))

    def unpack(self) -> Iterator[TokenLogprobs]:
        ints = self.table.numpy()[self.rows]
        floats = ints.view(np.float32)
        width = (ints.shape[1] - 3) // 2
        best = ints[:, 3 : 3 + self.top], floats[:, 3 + width : 3 + width + self.top]
        return map(TokenLogprobs, *(x.tolist() for x in (ints[:, 0], floats[:, 1], ints[:, 2], *best)))


def entries(slices: Iterable[Logprobs]) -> list[TokenLogprobs]:
    return [entry for part in slices for entry in part.unpack()]


class SliceEdits(NamedTuple):
    """The `Edits` of one slice, on the device. Rows count from its start, and a negative one is padding."""

    entries: Sequence[Tensor] = ()  # for `adjust_logits`
    masks: Sequence[Tensor] = ()  # for `mask_logits`
    biases: Sequence[tuple[Tensor, Bias]] = ()
    reports: Sequence[Tensor] = ()  # `report_lines`
    top: int = 0
    out: Tensor | None = None  # for the table of logprobs


def report_lines(rows: int, wanted: NDArray, top: int) -> NDArray:
    """For each row its own number and its alternatives, or -1 in both if it wants no logprobs."""
    lines = np.full((2, rows), -1, np.int32)
    lines[0, wanted] = wanted
    lines[1, wanted] = top
    return lines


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
        reports = []
        for first in range(0, rows, SLICE):
            part = slice(first, min(first + SLICE, rows))
            table = self.sample_slice(part, rows, self._upload(part, edits) if edits else None)
            if edits and table is not None:
                reports.append(Logprobs(table, _within(part, edits.logprob_rows)[0], edits.top))
        return reports

    def sample_slice(self, part: slice, rows: int, edits: SliceEdits | None) -> Tensor | None:
        """The same for a part of those rows. Return its table of logprobs, if any are wanted."""
        inputs = SamplingInputs(*(line[part] for line in self._inputs.sampling(rows)))
        hidden = self.hidden[part]
        if self._coarse and edits is None and len(hidden) <= self._coarse.MOST_TOKENS:
            tokens = kernels.sample_head(hidden, self._coarse, *inputs[:-1], cap=self._model.logits_cap)
            table = None
        else:
            tokens, table = self._draw(self._model.logits(hidden), inputs, edits or SliceEdits())
        kernels.scatter_rows(self._inputs.last_tokens, inputs.slots, tokens)
        if self._model.communicator and part.stop == rows:  # only rank 0 knows the edits
            self._model.communicator.broadcast(self._inputs.last_tokens)
        return table

    def score(self, hidden: Tensor, score: Score) -> list[Logprobs]:
        reports = []
        for first in range(0, len(score.targets), SLICE):
            targets = np.array(score.targets[first : first + SLICE], np.int32)
            index = np.full(self._sizes.pad(len(targets), SLICE_SIZES), -1, np.int32)
            index[: len(targets)] = np.arange(len(targets)) + score.first + first
            logits = self._model.logits(kernels.gather_rows(hidden, upload(index, self._device)))
            table = _table(logits[: len(targets)], upload(targets, self._device), score.top)
            reports.append(Logprobs(table, slice(None), score.top))
            del logits  # before the next slice's are made
        return reports

    def _draw(
        self, logits: Tensor, inputs: SamplingInputs, edits: SliceEdits
    ) -> tuple[Tensor, Tensor | None]:
        reported = logits
        if edits.reports and not self._processed and (edits.entries or edits.biases or edits.masks):
            reported = logits.new_empty(logits.shape)
            kernels.scatter_rows(reported, edits.reports[0], logits)
        if edits.entries:
            kernels.adjust_logits(logits, *edits.entries)
        for rows, bias in edits.biases:
            self._add_bias(logits, rows, bias)
        if edits.masks:
            kernels.mask_logits(logits, *edits.masks)
        tokens = kernels.sample(logits, *inputs[:-1], flag_nan=True)
        if not edits.reports:
            return tokens, None
        if self._processed:
            kernels.process_logits(logits, inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p)
        chosen = tokens.clamp_min(0)  # a NaN row's is not reported
        return tokens, _table(reported, chosen, edits.top, edits.reports[1], edits.out)

    def _add_bias(self, logits: Tensor, rows: Tensor, bias: Bias) -> None:
        entries = self._biases.get(bias) or [upload(x, self._device) for x in (bias.tokens, bias.offsets)]
        if len(self._biases) < _KEPT_BIASES:
            self._biases[bias] = entries
        offsets = logits.new_zeros(logits.shape[1]).index_add_(0, *entries)
        logits.index_add_(0, rows, offsets.expand(len(rows), -1))

    def _upload(self, part: slice, edits: Edits) -> SliceEdits:
        def send(*columns: NDArray) -> list[Tensor]:
            own = _within(part, *columns)
            return [upload(column, self._device) for column in own] if len(own[0]) else []

        (wanted,) = _within(part, edits.logprob_rows)
        lines = report_lines(part.stop - part.start, wanted, edits.top)
        return SliceEdits(
            entries=send(edits.rows, edits.tokens, edits.penalties, edits.offsets),
            masks=send(edits.mask_rows, edits.masks),
            biases=[(sent[0], bias) for rows, bias in edits.biases if (sent := send(rows))],
            reports=upload(lines, self._device).unbind() if len(wanted) else (),
            top=edits.top,
        )


def _within(part: slice, rows: NDArray, *columns: NDArray) -> list[NDArray]:
    """The entries whose rows lie in a slice, with the rows counted from its start."""
    start, end = rows.searchsorted((part.start, part.stop))
    return [rows[start:end] - part.start, *(column[start:end] for column in columns)]


def _table(
    logits: Tensor, tokens: Tensor, top: int, counts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    chosen, ranks, top_logprobs, top_tokens = kernels.logprobs(logits, tokens, top, counts=counts)
    columns = tokens, chosen.view(torch.int32), ranks, top_tokens, top_logprobs.view(torch.int32)
    return torch.column_stack(columns, out=out)
