"""The operators that are worth tuning for the CPU. The others run there as `reference` writes them."""

from minimoe.kernels.cpu.attention import attention
from minimoe.kernels.cpu.linear import grouped_linear, grouped_mlp, linear, pack_weights
from minimoe.kernels.cpu.rope import rope_and_store
from minimoe.kernels.cpu.routing import unpermute_add_rms_norm

__all__ = [
    "attention",
    "grouped_linear",
    "grouped_mlp",
    "linear",
    "pack_weights",
    "rope_and_store",
    "unpermute_add_rms_norm",
]
