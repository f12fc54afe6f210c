"""Each operator's twin in plain torch: its specification, and the oracle of its tests.

Twins take the operators' arguments but `prefetch`, on any device, and leave checking them to the operators.
They compute in float32 and round once.
"""

from minimoe.kernels.reference.attention import attention, plan_attention
from minimoe.kernels.reference.copy import copy, fold, gather_rows, last_tokens, scatter_rows, unfold
from minimoe.kernels.reference.deltanet import gated_delta, plan_delta
from minimoe.kernels.reference.drafts import accept_drafts, place_rows
from minimoe.kernels.reference.fetch import fetch_experts
from minimoe.kernels.reference.linear import grouped_linear, grouped_mlp, head_linear, linear, pack_weights
from minimoe.kernels.reference.norm import add_rms_norm, rms_norm
from minimoe.kernels.reference.rope import rope_and_store, rope_and_store_latent
from minimoe.kernels.reference.routing import (
    add_norm_route,
    join_branches,
    order_rows,
    permute,
    route,
    unpermute,
    unpermute_add_rms_norm,
)
from minimoe.kernels.reference.sampling import (
    adjust_logits,
    cap_logits,
    coarsen,
    logprobs,
    mask_logits,
    process_logits,
    sample,
    sample_head,
)
