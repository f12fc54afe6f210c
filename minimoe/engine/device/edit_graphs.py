"""Sampling with penalties, masks or logprobs from a CUDA graph: the edits lie padded at fixed addresses.

What does not fit them is launched directly: several slices of rows, long biases, or very many entries or
alternatives. Such steps are long enough to hide their launches, or rare.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial

import numpy as np
import torch

from minimoe.engine.device.sampler import SLICE, Logprobs, Sampler, SliceEdits, report_lines
from minimoe.engine.device.transfer import upload_into
from minimoe.engine.scheduling.step import Edits

_TOP = 20  # alternatives: the most that OpenAI's API gives
_ROW_ENTRIES = 1024
_LEAST_ROWS = 32  # fewer rows get the entries, and the memory for logits, of so many


class EditGraphs:
    def __init__(self, sampler: Sampler, vocab_size: int) -> None:
        self._sampler = sampler
        self._top = min(_TOP, vocab_size)
        rows = min(len(sampler.hidden), SLICE)
        padding = partial(torch.full, fill_value=-1, dtype=torch.int32, device=sampler.hidden.device)
        entry_rows, tokens, *factors = padding((4, _most_entries(rows))).unbind()
        self._entries = entry_rows, tokens, *(line.view(torch.float32) for line in factors)
        self._masks = padding((rows, -(-vocab_size // 32)))
        self._lines = padding((3, rows))  # each mask's row, and then `report_lines`
        self._table = padding((rows, 3 + 2 * self._top))

    def functions(self, rows: int) -> dict[Hashable, Callable[[], object]]:
        """What to capture for so many rows, by its key. None takes more memory than a plain slice may."""
        most = max(len(self._table), _LEAST_ROWS)
        return {
            ("edits", rows, changes, reports): partial(self._sample, rows, changes, reports)
            for changes, reports in ((True, False), (False, True), (True, True))
            if rows * (changes + reports) <= most  # with both, the logits are copied
        }

    def replay(
        self, graphs: Mapping[Hashable, torch.cuda.CUDAGraph], rows: int, edits: Edits
    ) -> list[Logprobs] | None:
        """Like `Sampler.sample`. Or do nothing and return None, if no graph takes these edits."""
        reports = len(edits.logprob_rows) > 0
        graph = graphs.get(("edits", rows, len(edits.rows) + len(edits.mask_rows) > 0, reports))
        if not graph or edits.biases or edits.top > self._top or len(edits.rows) > _most_entries(rows):
            return None
        lines = np.full(self._lines.shape, -1, np.int32)
        lines[0, : len(edits.mask_rows)] = edits.mask_rows
        lines[1:, :rows] = report_lines(rows, edits.logprob_rows, edits.top)
        sent = lines, edits.masks, edits.rows, edits.tokens, edits.penalties, edits.offsets
        for buffer, values in zip((self._lines, self._masks, *self._entries), sent, strict=True):
            if len(values):
                upload_into(buffer[: len(values)], values)
        graph.replay()
        return [Logprobs(self._table[:rows], edits.logprob_rows, edits.top)] if reports else []

    def _sample(self, rows: int, changes: bool, reports: bool) -> None:
        mask_rows, *lines = self._lines[:, :rows].unbind()
        entries = [column[: _most_entries(rows)] for column in self._entries]
        edits = SliceEdits(entries, (mask_rows, self._masks[:rows])) if changes else SliceEdits()
        if reports:
            edits = edits._replace(reports=lines, top=self._top, out=self._table[:rows])
        self._sampler.sample_slice(slice(0, rows), rows, edits)
        if changes:
            entries[0].fill_(-1)  # so that the host need send no padding


def _most_entries(rows: int) -> int:
    return max(rows, _LEAST_ROWS) * _ROW_ENTRIES
