"""Gathers what a step's rows need beyond plain sampling: penalties, masks and logprobs."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.step import Bias, Edits

Fail = Callable[[Request, Exception], None]


def empty_masks(rows: int, words: int) -> NDArray[np.int32]:
    return np.empty((rows, words), np.int32)


def gather_edits(
    requests: Sequence[Request],
    vocab_size: int,
    fail: Fail,
    empty: Callable[[int, int], NDArray[np.int32]] = empty_masks,
) -> Edits | None:
    """`requests` are the sampled rows'. One whose constraint raises is given to `fail`."""
    special = [
        (row, request) for row, request in enumerate(requests) if not request.plain and not request.done
    ]
    if not special:
        return None
    counts = [0] * len(requests)  # of entries
    tokens = array("i")
    divisors = array("f")
    offsets = array("f")
    biases: dict[Bias, list[int]] = {}
    mask_rows: list[int] = []
    logprob_rows: list[int] = []
    top = 0
    for row, request in special:
        if penalties := request.penalties:
            counts[row] = len(penalties.tokens)
            tokens += penalties.tokens
            divisors += penalties.divisors
            offsets += penalties.offsets
            if penalties.long_bias:
                biases.setdefault(penalties.long_bias, []).append(row)
        if (wanted := request.params.logprobs) is not None:
            logprob_rows.append(row)
            top = max(top, wanted)
        if request.constraint is not None:
            mask_rows.append(row)
    masks = (empty if mask_rows else empty_masks)(len(mask_rows), -(-vocab_size // 32))
    _fill_masks(masks, [requests[row] for row in mask_rows], fail)
    return Edits(
        rows=np.arange(len(requests), dtype=np.int32).repeat(counts),
        tokens=np.asarray(tokens),
        penalties=np.asarray(divisors),
        offsets=np.asarray(offsets),
        mask_rows=np.array(mask_rows, np.int32),
        masks=masks,
        logprob_rows=np.array(logprob_rows, np.int32),
        top=top,
        biases=[(np.array(rows, np.int32), bias) for bias, rows in biases.items()],
    )


def _fill_masks(masks: NDArray[np.int32], requests: list[Request], fail: Fail) -> None:
    constraints: list[Any] = [request.constraint for request in requests]
    together = {row: each for row, each in enumerate(constraints) if hasattr(each, "fill_masks")}
    filled: dict[int, Any] = {}
    if len(together) > 1:
        with suppress(ValueError):  # asked alone, the one at fault shows
            constraints[min(together)].fill_masks(together, masks)
            filled = together
    for row, constraint in enumerate(constraints):
        try:
            if row not in filled and not constraint.fill_mask(masks[row]):
                masks[row] = -1
        except Exception as error:
            masks[row] = -1
            fail(requests[row], error)
