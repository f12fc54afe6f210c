"""Rotary position embedding as a config describes it: on all or part of a head, plain or with YaRN."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe.checkpoint.config import MOST_TOKENS, Config


class Rope(NamedTuple):
    cos_sin: Tensor  # [positions, 2 * pairs that turn] float32: each position's cosines, then its sines
    rotary_dim: int  # value i of a head turns with value i + rotary_dim / 2
    softmax_factor: float = 1.0  # what DeepSeek's YaRN multiplies the attention scale by


def read_rope(config: Config, size: int, device: torch.device, partial: bool, layer_type: str | None) -> Rope:
    """Take the keys of transformers 4 (`rope_scaling`, `rope_theta`) or 5 (`rope_parameters`).

    `size` is a head's, and `partial` says that the family may turn only a part of it. A family with a RoPE
    for each type of layer gives `layer_type`.
    """
    rope = config.section(config.pick("rope_scaling", "rope_parameters"))
    newer = config.section("rope_parameters")  # a model card's `rope_scaling` may be pasted beside it
    if layer_type:
        if layer_type not in rope:
            raise rope.error(layer_type, "each type of layer needs its own RoPE")
        rope = newer = rope.section(layer_type)

    def holder(key: str) -> Config:
        return next((section for section in (rope, newer) if key in section), config)

    theta = holder("rope_theta").number("rope_theta", 10000.0)
    share = holder("partial_rotary_factor").number("partial_rotary_factor", 1)
    pairs = int(size * share) // 2
    if not 0 < pairs <= size // 2 or (share != 1 and not partial):
        demand = f"it must leave from 2 to {size} values to turn" if partial else "supported: 1.0"
        raise holder("partial_rotary_factor").error("partial_rotary_factor", demand)
    kinds = ["default", "yarn", *["proportional"] * partial]
    kind = rope.choice(rope.pick("rope_type", "type"), kinds, None if "factor" in rope else "default")
    rotary_dim = size if kind == "proportional" else 2 * pairs  # there, the slowest pairs stand still
    periods = theta ** (torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / rotary_dim)  # over 2 pi
    positions = config.tokens("max_position_embeddings")
    if kind == "yarn":
        if theta == 1:
            raise holder("rope_theta").error("rope_theta", "YaRN needs another")
        return _yarn(rope, periods, theta, positions, device)
    factor = rope.number("factor", 1) if kind == "proportional" else 1
    return Rope(_table(1 / periods / factor, positions, 1.0, device), rotary_dim)


def _yarn(rope: Config, periods: Tensor, theta: float, positions: int, device: torch.device) -> Rope:
    size = 2 * len(periods)
    trained = rope.number("original_max_position_embeddings", positions)
    factor = rope.number("factor", positions / trained)
    if trained * factor > MOST_TOKENS:
        raise rope.error("factor", f"it stretches {trained:,.0f} positions past {MOST_TOKENS:,}")

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

    # Pairs that turn often within the trained context keep their speed; slow ones are slowed by `factor`.
    outward = (math.floor, math.ceil) if rope.flag("truncate", True) else (float, float)
    low = max(outward[0](pair_that_turns(rope.number("beta_fast", 32))), 0)
    high = min(outward[1](pair_that_turns(rope.number("beta_slow", 1))), size - 1)
    kept = 1 - ((torch.arange(size // 2, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own = rope.number("mscale", 0, zero=True)
    overall = rope.number("mscale_all_dim", 0, zero=True)
    magnitude = rope.number("attention_factor", gain(own) / gain(overall) if own and overall else gain(1))
    table = _table(frequencies, max(positions, int(trained * factor)), magnitude, device)
    return Rope(table, size, gain(overall) ** 2)


def _table(frequencies: Tensor, positions: int, magnitude: float, device: torch.device) -> Tensor:
    """Made in place and on the device: it can take hundreds of megabytes."""
    table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32, device=device)
    if table.is_meta:
        return table
    cos, sin = table.chunk(2, 1)
    torch.outer(torch.arange(positions, dtype=torch.float32, device=device), frequencies.to(device), out=sin)
    torch.cos(sin, out=cos)
    sin.sin_()
    return table if magnitude == 1 else table.mul_(magnitude)
