"""Gated DeltaNet, token by token."""

import torch
from torch import Tensor
from torch.nn import functional

from minimoe.kernels.reference.norm import rms_norm
from minimoe.kernels.types import DeltaNet, DeltaPlan

_L2_EPS = 1e-6


def plan_delta(
    starts: Tensor,
    lengths: Tensor,
    sources: Tensor,
    targets: Tensor,
    snapshots: Tensor,
    *,
    prefill: bool = True,
) -> DeltaPlan:
    """Record a step's rows. Plain torch needs no work lists."""
    return DeltaPlan(starts, lengths, sources, targets, snapshots)


def gated_delta(x: Tensor, qkvz: Tensor, net: DeltaNet, states: Tensor, plan: DeltaPlan) -> Tensor:
    """A head's state maps keys to values. Each token decays it, and then corrects its own key's value."""
    qkv, z = qkvz.split([net.channels, net.value_heads * net.value_dim], 1)
    b, a = (x.float() @ net.gates.float().T).chunk(2, 1)  # [tokens, value heads]
    beta = b.sigmoid()
    decay = torch.exp(-net.a_log.exp() * functional.softplus(a + net.dt_bias))
    out = x.new_zeros(len(x), net.value_heads, net.value_dim, dtype=torch.float32)
    starts = plan.starts.tolist()
    snapshots = plan.snapshots.tolist()
    rows = zip(
        starts, starts[1:], plan.lengths.tolist(), plan.sources.tolist(), plan.targets.tolist(), strict=False
    )
    for start, end, length, source, target in rows:
        if start == end:
            continue
        first = length - (end - start)  # the row's first position
        state = states[source].clone() if first else states.new_zeros(net.state_size)
        matrix, history = unpack_state(state, net)
        q, k, v = _convolve(qkv[start:end], history, first, net)
        for i, token in enumerate(range(start, end)):
            matrix *= decay[token, :, None, None]
            error = v[i] - (matrix @ k[i, :, :, None])[..., 0]  # [value heads, value dim]
            matrix.addcmul_((beta[token, :, None] * error)[..., None], k[i, :, None, :])
            out[token] = (matrix @ q[i, :, :, None])[..., 0]
            history[(first + i) % len(history)] = qkv[token]
            if snapshots[token] >= 0:
                states[snapshots[token]] = state
        if target >= 0:
            states[target] = state
    return (rms_norm(out, net.norm, net.eps).flatten(1) * functional.silu(z.float())).to(x.dtype)


def unpack_state(state: Tensor, net: DeltaNet) -> tuple[Tensor, Tensor]:
    """Views of the matrices [value heads, value dim, key dim], and of the convolution's history.

    That is [taps, channels], and holds position p's inputs in row p % taps. The last taps - 1 are of use.
    """
    size = net.value_heads * net.value_dim * net.key_dim
    history = state[size:].view(net.conv.dtype)[: net.conv.numel()]
    return state[:size].view(net.value_heads, net.value_dim, net.key_dim), history.view(net.conv.shape)


def _convolve(qkv: Tensor, history: Tensor, first: int, net: DeltaNet) -> tuple[Tensor, Tensor, Tensor]:
    """The causal convolution and SiLU: unit queries and keys, and values, each [tokens, value heads, dim]."""
    taps = len(history)
    earlier = history.roll(-first, 0)[1:]  # zeros before position 0
    inputs = torch.cat([earlier, qkv]).float()
    mixed = functional.silu((inputs.unfold(0, taps, 1) * net.conv.T.float()).sum(2))
    keys = net.key_heads * net.key_dim
    q, k, v = mixed.split([keys, keys, net.channels - 2 * keys], 1)

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (net.key_heads, -1))
        x = x * torch.rsqrt(x.square().sum(2, keepdim=True) + _L2_EPS)
        return x.repeat_interleave(net.value_heads // net.key_heads, 1)

    return unit(q) * net.key_dim**-0.5, unit(k), v.unflatten(1, (net.value_heads, -1))
