"""From logits to tokens and their log-probabilities."""

import math

import torch
from torch import Tensor

from minimoe.kernels.reference.linear import linear
from minimoe.kernels.types import CoarseWeights

_WORD = (1 << 32) - 1
_LONG = (1 << 64) - 1


def _clean(logits: Tensor) -> Tensor:
    return logits.nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)


def _mix(h: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words held in int64."""
    h = (h ^ h >> 16) * 0x85EBCA6B & _WORD
    h = (h ^ h >> 13) * 0xC2B2AE35 & _WORD
    return h ^ h >> 16


def _gumbel(seed: int, position: int, tokens: Tensor) -> Tensor:
    """Gumbel noise that depends on the seed, the position and the token alone. The key is SplitMix64's."""
    z = seed + (position + 1) * 0x9E3779B97F4A7C15 & _LONG
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _LONG
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _LONG
    z ^= z >> 31
    h = _mix(_mix(tokens ^ z & _WORD) + (z >> 32) & _WORD)
    return -torch.log(-torch.log1p(-(h.double() + 0.5) / 2**32))


def _kept(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The tokens of one row that top-k, top-p and min-p leave. Equal logits stay or go together."""
    kept = logits > -math.inf
    if 0 < top_k < len(logits):
        kept &= logits >= logits.topk(top_k).values[-1]
    if top_p < 1 and kept.any():
        ranked = logits[kept].sort(descending=True).values
        mass = (ranked.double() / temperature).softmax(0).cumsum(0)
        kept &= logits >= ranked[(mass[:-1] < top_p).sum()]
    if min_p > 0:
        kept &= torch.exp((logits - logits.max()) / temperature) >= min_p
    return kept.nonzero()[:, 0]


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    flag_nan: bool = False,
) -> Tensor:
    """Draw a token for each row by the Gumbel-max trick, or take the best if the temperature is zero."""
    flagged = logits.isnan().any(1) & flag_nan
    logits = _clean(logits)
    tokens = logits.argmax(-1)
    for row in (temperature >= 1e-5).nonzero()[:, 0].tolist():
        heat = float(temperature[row])
        kept = _kept(logits[row], heat, int(top_k[row]), float(top_p[row]), float(min_p[row]))
        if len(kept):
            noise = _gumbel(int(seeds[row]), int(positions[row]), kept)
            tokens[row] = kept[(logits[row, kept].double() / heat + noise).argmax()]
    return tokens.masked_fill(flagged, -1).int()


def coarsen(weight: Tensor, *, out: CoarseWeights | None = None) -> CoarseWeights:
    """Plain torch takes no shortcut, and needs no copy."""
    return CoarseWeights(weight)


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
    logits = linear(x, head.weight, out_dtype=torch.float32)
    if cap:
        cap_logits(logits, cap)
    return sample(logits, temperature, top_k, top_p, min_p, seeds, positions, flag_nan=True)


def process_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    """Divide by the temperature, and set what the filters drop to -inf, in place."""
    for row in (temperature >= 1e-5).nonzero()[:, 0].tolist():
        heat = float(temperature[row])
        own = _clean(logits[row])
        kept = _kept(own, heat, int(top_k[row]), float(top_p[row]), float(min_p[row]))
        logits[row] = -math.inf
        logits[row, kept] = own[kept] / heat


def cap_logits(logits: Tensor, cap: float) -> None:
    logits.div_(cap).tanh_().mul_(cap)


def adjust_logits(logits: Tensor, rows: Tensor, tokens: Tensor, penalty: Tensor, offset: Tensor) -> None:
    """Apply a repetition penalty, then an offset, to distinct (row, token) pairs, in place."""
    rows, tokens, penalty, offset = (column[rows >= 0] for column in (rows, tokens, penalty, offset))
    x = logits[rows, tokens]
    logits[rows, tokens] = torch.where(x > 0, x / penalty, x * penalty) + offset


def mask_logits(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    """Set to -inf, in place, each token t of `rows` for which bit t % 32 of word t // 32 is clear."""
    rows, allowed = rows[rows >= 0], allowed[rows >= 0]
    bits = allowed[..., None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def logprobs(
    logits: Tensor, tokens: Tensor, n: int, *, counts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the tokens' log-probabilities and ranks, then those and the ids of each row's best `n`."""
    if counts is not None:  # skipped rows are zero
        rows = (counts >= 0).nonzero()[:, 0]
        parts = logprobs(logits[rows], tokens[rows], n)
        chosen, ranks, *top = (x.new_zeros(len(logits), *x.shape[1:]).index_copy_(0, rows, x) for x in parts)
        return chosen, ranks, top[0], top[1]
    logits = _clean(logits)
    normalised = logits.log_softmax(-1)
    chosen = tokens.long()[:, None]
    ranks = 1 + (logits > logits.gather(1, chosen)).sum(-1, dtype=torch.int32)
    best = chosen.new_empty(len(logits), n)
    if n:  # topk breaks ties as it likes, so it only narrows the field for a stable sort
        for row, floor in enumerate(logits.topk(n).values[:, -1]):
            field = (logits[row] >= floor).nonzero()[:, 0]
            best[row] = field[logits[row, field].argsort(descending=True, stable=True)[:n]]
    return normalised.gather(1, chosen)[:, 0], ranks, normalised.gather(1, best), best.int()
