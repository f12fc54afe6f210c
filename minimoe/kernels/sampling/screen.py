"""Sampling straight from hidden states, which reads little of the output matrix and gives the same tokens."""

import struct
from dataclasses import replace

import torch
from torch import Tensor

from minimoe.kernels.products.linear import launch_few
from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import activation_types, check, require
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.sampling.sampling import check_draws, sample
from minimoe.kernels.types import CoarseWeights

_UNIT_BYTES = 768  # kUnitBytes
_MOST_ROWS = 2048  # for a block of `rescore_logits`


@operator
def coarsen(weight: Tensor, *, out: CoarseWeights | None = None) -> CoarseWeights:
    """`weight`, `[vocab, columns]`, with a copy in 6 bits for `sample_head`. It may reuse `out`'s."""
    check("weight", weight, activation_types(weight), (None, None), weight.device, strided=True, aligned=True)
    require(out is None or out.weight.shape == weight.shape, "out must be made from a weight of that shape")
    divert_cpu(weight)
    rows, columns = weight.shape
    require(CoarseWeights.takes(columns), f"weight must be a multiple of 64 wide, up to 4,096, not {columns}")
    tiles = -(-rows // 16)
    out = out or CoarseWeights(
        weight,
        weight.new_empty(tiles, columns // 64, _UNIT_BYTES, dtype=torch.uint8),
        weight.new_empty(16 * tiles, 2, dtype=torch.float32),
        weight.new_zeros(1, dtype=torch.int32),
    )
    kernel = jit.Kernel("sampling/screen.cu", f"coarsen<{columns}>")
    jit.launch(kernel, weight.device, 2 * tiles, 256, jit.rows(weight), rows, out.codes, out.facts)
    return replace(out, weight=weight)


@operator
def sample_head(
    x: Tensor,
    head: CoarseWeights,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    cap: float | None = None,
) -> Tensor:
    """`linear` in float32, `cap_logits`, and `sample` with `flag_nan`, for one to four rows of `x`.

    Unless a row has a filter, only logits that could win are computed. One stream at a time may use `head`.
    """
    vocab, columns = head.weight.shape
    device = x.device
    check("x", x, activation_types(x), (None, columns), device, strided=True, aligned=True)
    require(0 < len(x) <= head.MOST_TOKENS, f"x must have 1 to {head.MOST_TOKENS} rows, not {len(x)}")
    require(head.weight.device == device, f"head must be made on {device}, not on {head.weight.device}")
    settings = (temperature, top_k, top_p, min_p, seeds, positions)
    draws = check_draws(x, *settings)
    divert_cpu(x)

    sms = jit.target(device).sms
    logits = x.new_empty(len(x), vocab, dtype=torch.float32)
    guesses = x.new_empty(3 * sms, 4, dtype=torch.int64)
    arguments = struct.pack(
        "16s16s2Q48s16s2Q3if",
        *(jit.rows(x), jit.rows(head.weight), jit.pointer(head.codes), jit.pointer(head.facts), draws),
        *(jit.rows(logits), jit.pointer(guesses), jit.pointer(head.pause)),
        *(len(x), vocab, len(guesses), cap or 0.0),
    )
    kernel = jit.Kernel("sampling/screen.cu", f"bound_logits<{columns}>")
    jit.launch(kernel, device, len(guesses), 256, arguments)
    launch_few(x, head.weight, None, logits, False, unless=guesses)  # for a call that is not screened
    kernel = jit.Kernel("sampling/screen.cu", f"rescore_logits<{columns}, {_MOST_ROWS}>")
    jit.launch(kernel, device, max(sms, -(-vocab // _MOST_ROWS)), 256, arguments)
    return sample(logits, *settings, flag_nan=True)
