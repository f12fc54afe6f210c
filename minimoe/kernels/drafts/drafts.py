"""Speculative decoding's two operators. They serve the engine's own tables, so they are not public.

`progress` is int32 `[2 * drafts + 3, slots]`. A slot's lines are: its last token; its drafts; the sample that
follows each draft; how many drafts its last step accepted; and its cached tokens. The sample that follows the
last token takes that token's place.

`sampled` is int32 `[slots, 4]`, by row: its slot, and of its sampled tokens the first one's row of logits,
their number, and the first one's position. A row with none has (-1, -1, 0, 0).
"""

import struct

import torch
from torch import Tensor

from minimoe.kernels.runtime import jit
from minimoe.kernels.runtime.checks import check
from minimoe.kernels.runtime.dispatch import divert_cpu, operator
from minimoe.kernels.types import DELTA_CHUNK

_THREADS = 128


@operator
def place_rows(
    progress: Tensor,
    sampled: Tensor,
    draws: Tensor,
    page_tables: Tensor,
    *,
    starts: Tensor,
    slots: Tensor,
    sources: Tensor,
    picks: Tensor,
    lengths: Tensor,
    positions: Tensor,
    snapshots: Tensor,
    locations: Tensor,
) -> Tensor:
    """Move a step's decoding rows, whose first source is their slot, to their true lengths.

    That rewrites the last four inputs. A snapshot on a row's first token goes to the token that ends a chunk,
    or to none. It also fills `sampled`, and `draws` with the position of the token that each row of logits
    gives. Returns `accepted` for `plan_delta`. A decoding row has at most a page of tokens.
    """
    device = progress.device
    check("sampled", sampled, torch.int32, (progress.shape[1], 4), device)
    check("page_tables", page_tables, torch.int32, (len(locations), len(sampled), None), device)
    divert_cpu(progress)
    accepted = torch.empty_like(lengths)
    arrays = starts, slots, sources, picks, lengths, positions, snapshots if len(snapshots) else None
    step = struct.pack(
        "7Q16s2i", *map(jit.pointer, arrays), jit.rows(locations), len(lengths), len(locations)
    )
    arguments = _progress(progress), step, jit.rows(page_tables[0]), sampled, draws, accepted
    kernel = jit.Kernel("drafts/drafts.cu", f"place_rows<{_THREADS}, {DELTA_CHUNK}>")
    jit.launch(kernel, device, -(-len(sampled) // _THREADS), _THREADS, *arguments)
    return accepted


@operator
def accept_drafts(progress: Tensor, sampled: Tensor, page_table: Tensor, ahead: int, limit: int) -> Tensor:
    """Accept each row's drafts while they equal the samples before them, and bring `progress` up to date.

    Returns int32 `[2 * ahead + 5, rows]`. A row's lines are: its slot; the row of logits that gave its last
    token; that token; the cache locations of `ahead` positions from the last cached one on; and `ahead + 2`
    such positions. From `limit` on, positions stand still and have no location.
    """
    device = progress.device
    check("sampled", sampled, torch.int32, (None, 4), device)
    check("page_table", page_table, torch.int32, (progress.shape[1], None), device)
    divert_cpu(progress)
    rows = len(sampled)
    out = progress.new_empty(2 * ahead + 5, rows)
    arguments = _progress(progress), sampled, rows, jit.rows(page_table), ahead, limit, jit.rows(out)
    kernel = jit.Kernel("drafts/drafts.cu", f"accept_drafts<{_THREADS}>")
    jit.launch(kernel, device, -(-rows // _THREADS), _THREADS, *arguments)
    return out


def _progress(progress: Tensor) -> bytes:
    return struct.pack("16s2i", jit.rows(progress), (len(progress) - 3) // 2, progress.shape[1])
