"""Where the experts lie: on the GPU if they fit, and else in host memory. Start-up tries each in turn."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minimoe.engine.capacity import GIB, least_bytes
from minimoe.engine.device import warmup
from minimoe.engine.device.memory import GpuBudget
from minimoe.engine.device.runner import Runner
from minimoe.engine.options import EngineOptions
from minimoe.engine.scheduling.cache.paging import Paging
from minimoe.models.decoder import Decoder
from minimoe.models.host_experts import HostDecoder, HostExperts

_log = logging.getLogger("minimoe")

# Unless the user has chosen, weights fit only if they leave the cache so many tokens: beside the usual steps,
# and beside small ones.
_AMPLE_CONTEXT = 32768
_USEFUL_CONTEXT = 4096
# Small steps take gigabytes less, and cost less speed than experts in host memory would.
_SMALL_SEQS = 256
_SMALL_TOKENS = 4096
# Beside host experts, each byte of KV cache costs hits. By default it gets room for so many tokens and
# states, within this share of what the two caches divide.
_CACHE_TOKENS = 65536
_CACHE_STATES = 16
_CACHE_SHARE = 0.25


class NoRoom(ValueError):
    """The weights leave too little of the GPU. All ranks raise it together."""


@dataclass
class Placement:
    """All weights on the GPU, with no other to turn to."""

    options: EngineOptions
    budget: GpuBudget
    least: Callable[[int], int]  # of all ranks' numbers
    host: HostExperts | None = None
    context: int = _USEFUL_CONTEXT
    reason: str = ""  # why the placement before it failed

    def admit(self, nbytes: int) -> None:
        """Hear what the weights will take of the GPU, before any is read."""

    def cache_room(self, runner: Runner, paging: Paging, length: int, room: int) -> int:
        """How much of `room` the KV cache may take, if the model has `length` positions."""
        return room

    def fill(self, runner: Runner, max_logprobs: int) -> None:
        """Use what the cache has left, before the graphs are captured."""

    def _require(self, nbytes: int, what: str) -> None:
        if (spare := self.least(self.budget.limit - nbytes)) < 0:
            raise NoRoom(
                f"{what} {nbytes / GIB:.1f} GiB, which is {-spare / GIB:.2f} GiB more than "
                f"the {self.budget.limit / GIB:.1f} GiB of the GPU that this engine may take"
            )


class IfTheyFit(Placement):
    """The same, but it raises `NoRoom` where the next placement would help."""

    def admit(self, nbytes: int) -> None:
        self._require(nbytes, "the weights take")
        if self.reason:
            sizes = (
                f"{self.options.max_num_seqs:,} requests and {self.options.max_num_batched_tokens:,} tokens"
            )
            _log.info(f"Trying steps of at most {sizes}: {self.reason}")

    def cache_room(self, runner: Runner, paging: Paging, length: int, room: int) -> int:
        layout = runner.layout
        context = self.options.max_model_len or min(length, self.context)
        tokens = self.options.kv_cache_tokens
        wanted = least_bytes(paging, layout.page_bytes, layout.state_bytes, context, tokens)
        if room < wanted < self.least(room + runner.model.nbytes):
            raise NoRoom(
                f"the weights leave {(wanted - room) / GIB:.2f} GiB too little for steps and the cache"
            )
        return room


class InHostMemory(Placement):
    host: HostExperts

    def admit(self, nbytes: int) -> None:
        self._require(nbytes, "the model does not fit: even with its experts in host memory, it takes")
        _log.warning(f"Keeping the experts in host memory, which is slower: {self.reason}")

    def cache_room(self, runner: Runner, paging: Paging, length: int, room: int) -> int:
        self._before = torch.cuda.memory_allocated()
        if self.options.kv_cache_tokens:
            return room
        layout = runner.layout

        def holding(tokens: int) -> int:
            return paging.needed(tokens) * layout.page_bytes + _CACHE_STATES * layout.state_bytes

        usual = min(holding(_CACHE_TOKENS), int(_CACHE_SHARE * room))
        return min(room, max(usual, holding(self.options.max_model_len or min(length, self.context))))

    def fill(self, runner: Runner, max_logprobs: int) -> None:
        host = self.host
        cache = torch.cuda.memory_allocated() - self._before
        host.allocate(len(host.pool) + self.budget.allowed - self.budget.needed - cache)
        warmup.run_largest_step(runner, max_logprobs)  # its memory went back to the driver with the old pool
        experts = sum(layer.experts for layer in host.layers)
        _log.info(
            f"Experts: {host.nbytes / GIB:.1f} GiB in host memory; {len(host.pool) / GIB:.1f} GiB of the GPU "
            f"cache {sum(host.slots):,} of the {experts:,} ({sum(host.slots) / experts:.0%})"
        )


def placements(first: Placement, device: torch.device, ranks: int) -> Iterator[Placement]:
    """What to try in turn. Host experts keep the long steps, since each step streams them all."""
    options = first.options
    seqs = options.max_num_seqs or _SMALL_SEQS
    tokens = options.max_num_batched_tokens or max(_SMALL_TOKENS, seqs)
    small = replace(options, max_num_seqs=seqs, max_num_batched_tokens=tokens)
    if small != options:
        yield IfTheyFit(options, first.budget, first.least, context=_AMPLE_CONTEXT)
    yield IfTheyFit(small, first.budget, first.least)
    yield InHostMemory(
        replace(options, max_num_seqs=seqs), first.budget, first.least, HostExperts(device, ranks)
    )


def expert_counts(model: Decoder) -> Tensor:
    """The hits and misses from now on, in host memory. Each step updates them as it ends."""
    if not isinstance(model, HostDecoder):
        return torch.zeros(2, dtype=torch.int64)
    model.host.reset_counts()
    return model.host.counts
