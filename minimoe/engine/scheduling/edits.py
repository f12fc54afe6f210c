"""Gathers what a step's rows need beyond plain sampling: penalties, masks and logprobs."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.step import Bias, Edits


def gather_edits(
    requests: Sequence[Request], vocab_size: int, fail: Callable[[Request, Exception], None]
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
    constrained = sum(request.constraint is not None for _, request in special)
    masks = np.zeros((constrained, -(-vocab_size // 32)), np.int32)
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
            try:
                if request.constraint.fill_mask(masks[len(mask_rows)]):
                    mask_rows.append(row)
            except Exception as error:
                fail(request, error)
    return Edits(
        rows=np.arange(len(requests), dtype=np.int32).repeat(counts),
        tokens=np.asarray(tokens),
        penalties=np.asarray(divisors),
        offsets=np.asarray(offsets),
        mask_rows=np.array(mask_rows, np.int32),
        masks=masks[: len(mask_rows)],
        logprob_rows=np.array(logprob_rows, np.int32),
        top=top,
        biases=[(np.array(rows, np.int32), bias) for bias, rows in biases.items()],
    )
