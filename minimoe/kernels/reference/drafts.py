"""Speculative decoding's bookkeeping, row by row."""

import itertools

import torch
from torch import Tensor

from minimoe.kernels.types import DELTA_CHUNK, PAGE_SIZE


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
    accepted = torch.full_like(lengths, -1)
    sampled[:] = sampled.new_tensor([-1, -1, 0, 0])
    for row, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end:
            continue
        slot = int(slots[row])
        if sources[start] == slot:
            accepted[row], first = progress[-2:, slot].tolist()
            lengths[row] = first + end - start
            positions[start:end] = own = torch.arange(first, first + end - start, device=starts.device)
            locations[:, start:end] = _locations(page_tables[:, slot], own)
            if len(snapshots):
                snapshots[start:end] = torch.where((own + 1) % DELTA_CHUNK == 0, snapshots[start], -1)
        else:
            start = end - 1
        if picks[start] >= 0:
            draws[picks[start:end]] = positions[start:end] + 1
            sampled[row] = sampled.new_tensor([slot, int(picks[start]), end - start, int(positions[start])])
    return accepted


def accept_drafts(progress: Tensor, sampled: Tensor, page_table: Tensor, ahead: int, limit: int) -> Tensor:
    drafts = (len(progress) - 3) // 2
    out = progress.new_full((2 * ahead + 5, len(sampled)), -1)
    out[3 + ahead :] = 0
    for row, (slot, pick, count, first) in enumerate(sampled.tolist()):
        if not count:
            continue
        lines = progress[:, slot].tolist()
        samples = [lines[0], *lines[drafts + 1 :]]
        accepted = next((i for i in range(count - 1) if samples[i] != lines[i + 1]), count - 1)
        progress[[0, -2, -1], slot] = progress.new_tensor([samples[accepted], accepted, first + accepted + 1])
        wanted = first + accepted + torch.arange(ahead + 2, device=out.device)
        positions = wanted.clamp_max(limit - 1)
        out[:3, row] = out.new_tensor([slot, pick + accepted, samples[accepted]])
        out[3 : 3 + ahead, row] = _locations(page_table[slot], positions).where(wanted < limit, -1)[:ahead]
        out[3 + ahead :, row] = positions
    return out


def _locations(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[..., positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
