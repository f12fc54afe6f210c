"""Operators on torch tensors: CUDA kernels on the GPU, their plain-torch twins on the CPU.

An operator given `prefetch=True` reads the inputs that its docstring names while earlier kernels still run.
The caller promises that those were written before the latest launch without `prefetch`.
"""

from minimoe.kernels.attention.paged import attention, plan_attention
from minimoe.kernels.attention.rope import rope_and_store, rope_and_store_latent
from minimoe.kernels.deltanet.deltanet import gated_delta, plan_delta
from minimoe.kernels.layout.copy import copy
from minimoe.kernels.layout.fetch import fetch_experts
from minimoe.kernels.layout.reorder import fold, gather_rows, last_tokens, scatter_rows, unfold
from minimoe.kernels.norms.norm import (
    add_rms_norm,
    join_branches,
    rms_norm,
    unpermute,
    unpermute_add_rms_norm,
)
from minimoe.kernels.products.grouped import grouped_linear, grouped_mlp
from minimoe.kernels.products.linear import head_linear, linear
from minimoe.kernels.products.pack import pack_weights
from minimoe.kernels.routing.routing import add_norm_route, order_rows, permute, route
from minimoe.kernels.runtime.nvrtc import KernelError
from minimoe.kernels.sampling.sampling import (
    adjust_logits,
    cap_logits,
    logprobs,
    mask_logits,
    process_logits,
    sample,
)
from minimoe.kernels.sampling.screen import coarsen, sample_head
from minimoe.kernels.types import (
    DELTA_CHUNK,
    GEGLU,
    PAGE_SIZE,
    AttentionPlan,
    CoarseWeights,
    DeltaNet,
    DeltaPlan,
    Gating,
    PackedWeights,
    Router,
    RowOrder,
    SwiGLU,
)

__all__ = [
    "DELTA_CHUNK",
    "GEGLU",
    "PAGE_SIZE",
    "AttentionPlan",
    "CoarseWeights",
    "DeltaNet",
    "DeltaPlan",
    "Gating",
    "KernelError",
    "PackedWeights",
    "Router",
    "RowOrder",
    "SwiGLU",
    "add_norm_route",
    "add_rms_norm",
    "adjust_logits",
    "attention",
    "cap_logits",
    "coarsen",
    "copy",
    "fetch_experts",
    "fold",
    "gated_delta",
    "gather_rows",
    "grouped_linear",
    "grouped_mlp",
    "head_linear",
    "join_branches",
    "last_tokens",
    "linear",
    "logprobs",
    "mask_logits",
    "order_rows",
    "pack_weights",
    "permute",
    "plan_attention",
    "plan_delta",
    "process_logits",
    "rms_norm",
    "rope_and_store",
    "rope_and_store_latent",
    "route",
    "sample",
    "sample_head",
    "scatter_rows",
    "unfold",
    "unpermute",
    "unpermute_add_rms_norm",
]
