"""Rotary position embedding as a config describes it: plain, or stretched by YaRN."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from minimoe.checkpoint.config import Config


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [size / 2] float32, on the CPU
    max_positions: int
    magnitude: float = 1.0  # multiplies the cosines and sines
    softmax_factor: float = 1.0  # what DeepSeek's YaRN multiplies the attention scale by

    def table(self, device: torch.device) -> Tensor:
        """[positions, size] float32: each position's cosines, then its sines."""
        half = len(self.frequencies)
        if device.type == "meta":
            return torch.empty(self.max_positions, 2 * half, device=device)
        angles = torch.arange(self.max_positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.magnitude).to(device)


def read_rope(config: Config, size: int) -> Rope:
    """Take the keys of transformers 4 (`rope_scaling`, `rope_theta`) or 5 (`rope_parameters`)."""
    rope = config.section(config.pick("rope_scaling", "rope_parameters"))
    newer = config.section("rope_parameters")  # a model card's `rope_scaling` may be pasted beside it
    theta = next((c for c in (rope, newer) if "rope_theta" in c), config).number("rope_theta", 10000.0)
    for section in config, rope:
        section.choice("partial_rotary_factor", [1.0], 1.0)
    max_positions = config.size("max_position_embeddings")
    periods = theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)  # over 2 pi
    kind = rope.pick("rope_type", "type")
    if rope.choice(kind, ["default", "yarn"], None if "factor" in rope else "default") == "default":
        return Rope(1 / periods, max_positions)

    trained = rope.number("original_max_position_embeddings", max_positions)
    factor = rope.number("factor", max_positions / trained)

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

    # Pairs that turn often within the trained context keep their speed; slow ones are slowed by `factor`.
    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    kept = 1 - ((torch.arange(size // 2, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, overall = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    magnitude = rope.number("attention_factor", gain(own) / gain(overall) if own and overall else gain(1))
    return Rope(frequencies, max(max_positions, int(trained * factor)), magnitude, gain(overall) ** 2)
