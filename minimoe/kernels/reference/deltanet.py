"""Gated DeltaNet, token by token."""

import itertools
from collections.abc import Iterator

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
    recurrent: bool = False,
    accepted: Tensor | None = None,
    row_tokens: int = 1,
) -> DeltaPlan:
    """Record a step's rows. Plain torch needs no work lists."""
    return DeltaPlan(starts, lengths, sources, targets, snapshots, accepted=accepted, row_tokens=row_tokens)


def gated_delta(x: Tensor, qkvz: Tensor, net: DeltaNet, states: Tensor, plan: DeltaPlan) -> Tensor:
    """A head's state maps keys to values. Each token decays it, and then corrects its own key's value."""
    qkv, z = qkvz.split([net.channels, net.value_heads * net.value_dim], 1)
    b, a = (x.float() @ net.gates.float().T).chunk(2, 1)  # [tokens, value heads]
    beta = b.sigmoid()
    decay = torch.exp(-net.a_log.exp() * functional.softplus(a + net.dt_bias))
    out = x.new_zeros(len(x), net.value_heads, net.value_dim, dtype=torch.float32)
    inputs = torch.cat([qkv.float(), beta, decay], 1)  # all that a token gives to the state
    starts = plan.starts.tolist()
    snapshots = plan.snapshots.tolist()
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        if start == end:
            continue
        source = int(plan.sources[row])
        target = int(plan.targets[row])
        accepted = -1 if plan.accepted is None else int(plan.accepted[row])
        earlier = _drafts(states[source], net)[:accepted] if accepted > 0 else inputs[:0]
        own = torch.cat([earlier, inputs[start:end]])
        first = int(plan.lengths[row]) - len(own)  # the position that the state has reached
        state = states[source, : net.state_size].clone() if first else states.new_zeros(net.state_size)
        kept = end if accepted < 0 else start + 1
        for token, output in enumerate(_recur(own, state, first, net), start - len(earlier)):
            if token >= start:
                out[token] = output
                for index in snapshots[token], target if token == kept - 1 else -1:
                    if index >= 0:
                        states[index, : net.state_size] = state
        if target >= 0:
            _drafts(states[target], net)[: end - kept] = inputs[kept:end]
    return (rms_norm(out, net.norm, net.eps).flatten(1) * functional.silu(z.float())).to(x.dtype)


def _recur(inputs: Tensor, state: Tensor, first: int, net: DeltaNet) -> Iterator[Tensor]:
    """Take each token into the state, and yield what its queries read: [value heads, value dim]."""
    qkv, beta, decay = inputs.split([net.channels, net.value_heads, net.value_heads], 1)
    matrix, history = unpack_state(state, net)
    q, k, v = _convolve(qkv, history, first, net)
    for i in range(len(inputs)):
        matrix *= decay[i, :, None, None]
        error = v[i] - (matrix @ k[i, :, :, None])[..., 0]
        matrix.addcmul_((beta[i, :, None] * error)[..., None], k[i, :, None, :])
        history[(first + i) % len(history)] = qkv[i]
        yield (matrix @ q[i, :, :, None])[..., 0]


def _drafts(state: Tensor, net: DeltaNet) -> Tensor:
    """A view of the inputs of a state's drafts. The GPU fills the same room in a way of its own."""
    records = state[net.state_size :]
    return records.view(len(records) // net.draft_size, net.draft_size)[
        :, : net.channels + 2 * net.value_heads
    ]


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
    inputs = torch.cat([earlier.float(), qkv])
    mixed = functional.silu((inputs.unfold(0, taps, 1) * net.conv.T.float()).sum(2))
    keys = net.key_heads * net.key_dim
    q, k, v = mixed.split([keys, keys, net.channels - 2 * keys], 1)

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (net.key_heads, -1))
        x = x * torch.rsqrt(x.square().sum(2, keepdim=True) + _L2_EPS)
        return x.repeat_interleave(net.value_heads // net.key_heads, 1)

    return unit(q) * net.key_dim**-0.5, unit(k), v.unflatten(1, (net.value_heads, -1))
