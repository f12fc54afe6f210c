"""From a model's folder and the options to a runner that is ready, with its pool and limits."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from minimoe.checkpoint.files import read_json
from minimoe.engine.device import warmup
from minimoe.engine.device.memory import GIB, GpuBudget
from minimoe.engine.device.runner import Runner
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.limits import Limits
from minimoe.engine.options import EngineOptions
from minimoe.engine.scheduling.pages import PagePool, Paging
from minimoe.kernels.runtime import jit
from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.communicator import Communicator
from minimoe.models.loader import load_model

_log = logging.getLogger("minimoe")
_CPU_CACHE_BYTES = 4 * GIB  # reserved, and resident only as it fills


class Ranks:
    """What start-up needs of the ranks that a model is split over. This class stands for a lone one."""

    communicator: Communicator | None = None
    shares_card = False
    first_on_machine = True

    def least(self, number: int) -> int:
        """The least of all ranks' numbers."""
        return number

    def barrier(self) -> None:
        self.least(0)


class Started(NamedTuple):
    runner: Runner
    pool: PagePool
    limits: Limits


def choose_device(options: EngineOptions, local_rank: int = 0) -> torch.device:
    """The device that the options name for a machine's rank, once they are known to suit it."""
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        if options.gpu_memory_utilization is not None:
            raise ValueError("gpu_memory_utilization needs a GPU: on the CPU, use kv_cache_tokens")
        if options.fp8_activations:
            raise ValueError("fp8_activations needs a Hopper GPU: on the CPU it would gain nothing")
        return device
    if device.index is None and options.tensor_parallel_size > 1:
        device = torch.device("cuda", local_rank)
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f'device "{device}" is not available: torch finds {found} CUDA devices')
    if options.dtype == "float32":
        raise ValueError('dtype "float32" runs on the CPU only: the GPU kernels compute in "bfloat16"')
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def load(
    folder: Path, device: torch.device, options: EngineOptions, communicator: Communicator | None = None
) -> tuple[Runner, Limits]:
    """Load the model, and apply the options that do not depend on memory."""
    dtype = None if options.dtype in (None, "auto") else getattr(torch, str(options.dtype))
    model = load_model(folder, device, dtype, communicator, fp8_activations=options.fp8_activations)
    length = options.max_model_len or model.max_positions
    if length > model.max_positions:
        raise ValueError(f"max_model_len is {length}, and the model has {model.max_positions} positions")
    slots, budget = (64, 1024) if device.type == "cpu" else (1792, 16384)
    budget = options.max_num_batched_tokens or max(budget, options.max_num_seqs or 0)
    slots = min(options.max_num_seqs or slots, budget)  # a running request takes a token of every step
    ends = tuple(token for token in _end_tokens(folder) if 0 <= token < model.vocab_size)
    limits = Limits(model.vocab_size, length, min(Limits.max_logprobs, model.vocab_size), ends)
    return Runner(model, StepSizes(slots, budget, padded=device.type != "cpu"), length), limits


def start(folder: Path, device: torch.device, options: EngineOptions, ranks: Ranks) -> Started:
    """Start this rank's share of the model, while any other ranks start theirs."""
    if device.type == "cuda":
        return _start_on_gpu(folder, device, options, ranks)
    runner, limits = load(folder, device, options, ranks.communicator)
    return _add_cache(runner, limits, options, _CPU_CACHE_BYTES)


def _start_on_gpu(folder: Path, device: torch.device, options: EngineOptions, ranks: Ranks) -> Started:
    if ranks.shares_card:
        if options.kv_cache_tokens is None:
            raise ValueError(
                f"ranks that share {device} need kv_cache_tokens: for a GPU each, leave device out"
            )
        _log.warning(f"The ranks share {device}, over Gloo and without graphs: that is slower than one rank")
    start, budget = time.perf_counter(), GpuBudget(options.gpu_memory_utilization)
    try:
        runner, limits = load(folder, device, options, ranks.communicator)
        loaded = time.perf_counter()
        kernels = _compile(runner, ranks)
        built = time.perf_counter()
        needed, weights = budget.measure(runner, limits.max_logprobs), runner.model.nbytes
        room = (budget.allowed if options.kv_cache_tokens is None else budget.free) - needed
        room = ranks.least(room)  # the scheduler's page numbers serve every rank
        _log.info(
            f"GPU memory: {budget.free / GIB:.1f} GiB free; weights take {weights / GIB:.1f}, "
            f"steps and graphs {(needed - weights) / GIB:.1f}, and {room / GIB:.1f} is left for the cache"
        )
        started = _add_cache(runner, limits, options, room)
        if not ranks.shares_card:
            warmup.capture_graphs(runner)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"the GPU's {budget.free / GIB:.1f} GiB of free memory cannot hold the weights and the largest "
            "step: free some, or lower max_num_batched_tokens and max_num_seqs"
        ) from error
    _log.info(
        f"Start-up: {loaded - start:.1f} s for weights, {built - loaded:.1f} s for {kernels} kernels, "
        f"{time.perf_counter() - built:.1f} s for {len(runner.graphs)} graphs"
    )
    return started


def _compile(runner: Runner, ranks: Ranks) -> int:
    """Compile the kernels that the disk cache lacks, and count all. A machine's first rank goes first."""
    ranks.barrier()  # NCCL would time out on a rank that is still reading
    with jit.collecting() as kernels:
        warmup.rehearse(runner)
    for first in (True, False):
        if first == ranks.first_on_machine:
            jit.build(kernels, jit.target(runner.device).arch)
        ranks.barrier()
    return len(kernels)


def _add_cache(runner: Runner, limits: Limits, options: EngineOptions, room: int) -> Started:
    """Allocate the cache that was asked for, or what `room` bytes hold, and fit the context to it."""
    layout, length = runner.layout, limits.max_model_len
    paging, tables = Paging(PAGE_SIZE, layout.windows, runner.sizes.budget), len(layout.windows)
    if options.kv_cache_tokens is None:
        pages = min(max(room, 0) // layout.page_bytes, runner.sizes.slots * tables * -(-length // PAGE_SIZE))
    else:
        pages = tables * -(-options.kv_cache_tokens // PAGE_SIZE)
        if runner.device.type == "cuda" and pages * layout.page_bytes > room:
            most = max(room, 0) // layout.page_bytes // tables * PAGE_SIZE
            raise ValueError(f"kv_cache_tokens is {options.kv_cache_tokens}, and the GPU has room for {most}")
    longest = paging.longest(pages, length)
    if longest < (options.max_model_len or 1):
        wanted = f"max_model_len is {length}, and " if options.max_model_len else ""
        raise ValueError(
            f"{wanted}the KV cache holds a request of at most {longest} tokens: "
            "give it more with kv_cache_tokens or gpu_memory_utilization"
        )
    runner.caches = layout.allocate(pages)
    size = pages * layout.page_bytes / GIB
    _log.info(f"KV cache: {size:.2f} GiB, for {pages // tables * PAGE_SIZE:,} tokens in every layer")
    if longest < length:
        _log.info(f"Lowered the context limit from {length:,} to {longest:,} tokens, to fit the cache")
    pool = PagePool(pages, paging, options.enable_prefix_caching)
    return Started(runner, pool, replace(limits, max_model_len=longest))


def _end_tokens(folder: Path) -> list[int]:
    ends: list[int] = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        ids = read_json(path).get("eos_token_id") if path.exists() else None
        ends += [] if ids is None else ids if isinstance(ids, list) else [ids]
    return list(dict.fromkeys(ends))
