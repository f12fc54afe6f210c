"""The grouped product, and the rule that chooses its tiles."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.kernels import jit, reference
from minimoe.kernels.checks import activation_types, check, require
from minimoe.kernels.pack import FORMATS
from minimoe.kernels.types import PackedWeights, SwiGLU


_OVER = 1


def grouped_linear(
    x: Tensor,
    weights: PackedWeights,
    offsets: Tensor | None = None,
    source: Tensor | None = None,
    *,
    prefetch: bool = False,
) -> Tensor:
    """Multiply each group's rows by its own matrix, add its bias, and apply the weights' activation.

    Group `g` owns rows `offsets[g]` to `offsets[g + 1]` of the result; other rows are undefined. Row
    `r` is computed from `x[source[r]]`, or from `x[r]` without a `source`. One group needs no `offsets`.
    `prefetch` promises that the kernel launched just before wrote neither weights nor offsets.
    """
    groups, rows, columns = weights.shape
    check("x", x, activation_types(x), (None, columns), x.device, strided=True, aligned=True)
    check("offsets", offsets, torch.int32, (groups + 1,), x.device)
    check("source", source, torch.int32, (None,), x.device)
    require(
        weights.data.device == x.device, f"weights must be packed on {x.device}, not on {weights.data.device}"
    )
    require(offsets is not None or groups == 1, f"offsets are needed for {groups} groups")
    if x.is_cpu:
        return reference.grouped_linear(x, weights, offsets, source)
    require(len(x) * x.stride(0) < 2**35, "x must span less than 64 GiB")

    gated = weights.activation is not None
    out = x.new_empty(len(x if source is None else source), rows // 2 if gated else rows)
    card = jit.target(x.device)
    name, chunk_bytes = FORMATS[weights.format]
    tiling = _tiling(len(out), weights.shape, chunk_bytes, card)
    matrices = f"Matrices<{name}, {groups}, {out.shape[1]}, {columns}, {int(gated)}>"
    kernel = jit.Kernel("grouped.cu", f"grouped_linear<{matrices}, Tiling<{', '.join(map(str, tiling))}>>")
    most_items = min(len(out), groups + len(out) // tiling.tokens) * -(-rows // (64 * tiling.bands))
    act = weights.activation or SwiGLU()
    epilogue = struct.pack("4f", weights.factor, act.alpha, act.limit, act.shift)
    jit.launch(
        kernel,
        x.device,
        min(most_items, card.processors * tiling.blocks * _OVER),
        tiling.threads,
        *(
            jit.rows(x),
            weights.data,
            weights.bias,
            offsets,
            source,
            jit.rows(out),
            len(out),
            epilogue,
            prefetch,
        ),
        shared=tiling.stages * tiling.stage_bytes(chunk_bytes) + 1024,
    )
    return out


class _Tiling(NamedTuple):
    """`Tiling` in grouped.cu."""

    tokens: int
    bands: int
    split: int
    chunks: int
    stages: int
    blocks: int

    @property
    def threads(self) -> int:
        return 128 * self.bands * self.split + (64 if self.tokens <= 32 else 128)

    def stage_bytes(self, chunk_bytes: int) -> int:
        return self.chunks * (128 * self.tokens + self.bands * chunk_bytes)


@functools.lru_cache(maxsize=4096)
def _tiling(count: int, shape: tuple[int, int, int], chunk_bytes: int, card: jit.Target) -> _Tiling:
    groups, rows, columns = shape
    mean = count / groups
    busiest = count if groups == 1 else mean + 3 * mean**0.5  # larger groups take several items
    all_chunks = -(-columns // 64)

    def filled(tokens: int, bands: int, stage_weights: int, blocks: int, most_split: int = 1) -> _Tiling:
        most = max(1, stage_weights // (bands * chunk_bytes))
        chunks = max(n for n in range(1, most + 1) if all_chunks % n == 0)
        split = max(n for n in range(1, most_split + 1) if chunks % n == 0)
        tiling = _Tiling(tokens, bands, split, chunks, 0, blocks)
        room = card.shared_bytes // blocks - 3072 - 8 * groups - 256 * tokens * (split - 1)
        room = min(room, 96 * 1024 if blocks == 2 else (32 if tokens == 8 else 56) * 1024 if blocks == 3 else room)
        return tiling._replace(stages=max(2, min(8, room // tiling.stage_bytes(chunk_bytes))))

    if not card.hopper:
        return filled(8 if busiest <= 8 else 32 if busiest <= 32 else 64, 2, 8500, 1)
    if busiest <= 8:
        if min(count, groups) * rows // 64 <= 264:
            return filled(8, 1, 20000, 2, 3)
        return filled(8, 1, 8500, 3)
    if busiest <= 32:
        return filled(32, 1, 8500, 3)
    if busiest <= 64:
        return filled(64, 3, 20000, 1)
    return filled(192, 3, 0, 1)
