"""From a model's folder and the options to a runner that is ready, with its scheduler and limits."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minimoe.checkpoint.files import read_json
from minimoe.engine.capacity import GIB, Capacity, divide, least_bytes
from minimoe.engine.device import warmup
from minimoe.engine.device.graphs import start_cublas
from minimoe.engine.device.memory import GpuBudget, reclaim
from minimoe.engine.device.placement import NoRoom, Placement, placements
from minimoe.engine.device.runner import Runner
from minimoe.engine.device.shortcut import affordable
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.device.transfer import pinned_masks
from minimoe.engine.limits import Limits
from minimoe.engine.options import EngineOptions
from minimoe.engine.scheduling.cache import Cache
from minimoe.engine.scheduling.cache.paging import Paging
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.speculation.setup import runner_for, scheduler_for
from minimoe.engine.speculative_config import parse_speculation
from minimoe.engine.training.routes import recording
from minimoe.kernels.runtime import jit
from minimoe.kernels.types import DELTA_CHUNK
from minimoe.models.communicator import Communicator
from minimoe.models.decoder import Decoder
from minimoe.models.loader import load_model

_log = logging.getLogger("minimoe")
_CPU_CACHE_BYTES = 4 * GIB  # reserved, and resident only as it fills


class _Defaults(NamedTuple):
    slots: int
    budget: int
    small_budget: int  # of a step in which one client's prompt runs beside another's decoding


def _defaults(device: torch.device) -> _Defaults:
    """On an H100, a step of 2,048 tokens takes 20 to 40 ms, and is the largest that has a graph."""
    return _Defaults(64, 1024, 256) if device.type == "cpu" else _Defaults(1792, 16384, 2048)


class Ranks:
    """What start-up needs of the ranks that a model is split over. This class stands for a lone one."""

    communicator: Communicator | None = None
    shares_card = False
    first_on_machine = True
    on_machine = 1  # the ranks that share this host's memory

    def least(self, number: int) -> int:
        """The least of all ranks' numbers."""
        return number

    def barrier(self) -> None:
        self.least(0)


class Started(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    limits: Limits
    capacity: Capacity


def load(
    folder: Path,
    device: torch.device,
    options: EngineOptions,
    communicator: Communicator | None = None,
    decoder: Decoder | None = None,
    **placing: Any,
) -> tuple[Runner, Limits]:
    """Load the model, and apply the options that do not depend on memory. `placing` is for `load_model`."""
    dtype = None if options.dtype in (None, "auto") else getattr(torch, str(options.dtype))
    speculation = parse_speculation(options.speculative_config)
    model = decoder or load_model(
        folder,
        device,
        dtype,
        communicator,
        fp8_activations=options.fp8_activations,
        invariant=options.batch_invariant,
        predicts=speculation.method == "mtp",
        overrides=options.hf_overrides,
        **placing,
    )
    length = options.max_model_len or model.max_positions
    if length > model.max_positions:
        raise ValueError(f"max_model_len is {length}, and the model has {model.max_positions} positions")
    slots, budget, _ = _defaults(device)
    budget = options.max_num_batched_tokens or max(budget, options.max_num_seqs or 0)
    slots = min(options.max_num_seqs or slots, budget)  # a running request takes a token of every step
    ends = tuple(token for token in _end_tokens(folder, options) if 0 <= token < model.vocab_size)
    limits = Limits(model.vocab_size, length, min(Limits.max_logprobs, model.vocab_size), ends)
    cache_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else model.dtype
    if options.enable_return_routed_experts:
        model = recording(model, budget)
    sizes = StepSizes(slots, budget, padded=device.type != "cpu")
    processed = options.logprobs_mode == "processed_logprobs"
    return runner_for(speculation)(model, sizes, length, cache_dtype, processed), limits


def start(
    folder: Path, device: torch.device, options: EngineOptions, ranks: Ranks, decoder: Decoder | None = None
) -> Started:
    """Start this rank's share of the model, while any other ranks start theirs."""
    name = f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else "CPU"
    _log.info(f"Device: {name}, in {'float32' if options.dtype == 'float32' else 'bfloat16'}")
    if device.type == "cuda":
        return _start_on_gpu(folder, device, options, ranks, decoder)
    runner, limits = load(folder, device, options, ranks.communicator, decoder)
    return _add_cache(runner, limits, options, None if options.kv_cache_tokens else _CPU_CACHE_BYTES)


def _start_on_gpu(
    folder: Path, device: torch.device, options: EngineOptions, ranks: Ranks, decoder: Decoder | None
) -> Started:
    if ranks.shares_card:
        if options.kv_cache_tokens is None:
            raise ValueError(
                f"ranks that share {device} need kv_cache_tokens: for a GPU each, leave device out"
            )
        _log.warning(f"The ranks share {device}, over Gloo and without graphs: that is slower than one rank")
    plain = Placement(options, GpuBudget(options, decoder.nbytes if decoder else 0), ranks.least)
    if decoder or ranks.shares_card or not options.enable_host_experts:
        return _fill_gpu(folder, device, ranks, decoder, plain)
    reason = ""
    for placement in placements(plain, device, ranks.on_machine):
        placement.reason = reason
        try:
            return _fill_gpu(folder, device, ranks, None, placement)
        except NoRoom as error:
            reason = str(error)
        reclaim()
    raise ValueError(reason)


def _fill_gpu(
    folder: Path, device: torch.device, ranks: Ranks, decoder: Decoder | None, placement: Placement
) -> Started:
    options = placement.options
    graphed = not (options.enforce_eager or ranks.shares_card)
    budget = placement.budget
    start = time.perf_counter()
    try:
        cublas = start_cublas()
        runner, limits = load(
            folder, device, options, ranks.communicator, decoder, host=placement.host, admit=placement.admit
        )
        cublas.join()
        loaded = time.perf_counter()
        kernels = _compile(runner, ranks)
        built = time.perf_counter()
        budget.measure(runner, limits.max_logprobs, graphed)
        weights = runner.model.nbytes
        steps = budget.needed - weights
        room = ranks.least(budget.limit - budget.needed)  # the scheduler's page numbers serve every rank
        _log.info(
            f"GPU memory: {budget.free / GIB:.1f} GiB free; weights take {weights / GIB:.1f}, "
            f"steps and graphs {steps / GIB:.1f}, and {room / GIB:.1f} is left for the cache"
        )
        room = placement.cache_room(runner, _paging(runner), limits.max_model_len, room)
        started = _add_cache(runner, limits, options, room)
        placement.fill(runner, limits.max_logprobs)
        if graphed:
            warmup.capture_graphs(runner)
    except torch.OutOfMemoryError as error:
        kind = ValueError if ranks.communicator else NoRoom  # other ranks would not join another attempt
        raise kind(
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


def _paging(runner: Runner) -> Paging:
    layout = runner.layout
    return Paging(layout.tables, runner.sizes.budget, DELTA_CHUNK if layout.state_bytes else None)


def _add_cache(runner: Runner, limits: Limits, options: EngineOptions, room: int | None) -> Started:
    """Allocate the cache that was asked for, or what `room` bytes hold, and fit the context to it."""
    layout = runner.layout
    paging = _paging(runner)
    shortcut = 0
    if room and runner.device.type == "cuda":
        sizes = layout.page_bytes, layout.state_bytes
        needed = least_bytes(paging, *sizes, limits.max_model_len, options.kv_cache_tokens)
        shortcut = affordable(runner.model, room - needed)
        room -= shortcut
    capacity = divide(
        room, paging, layout.page_bytes, layout.state_bytes, runner.sizes.slots, limits.max_model_len, options
    )
    capacity = capacity._replace(shortcut=shortcut)
    runner.resize(capacity)
    if shortcut:
        runner.sampler.take_shortcut()
    cache = Cache(paging, capacity.pages, capacity.states, options.enable_prefix_caching)
    small_budget = _defaults(runner.device).small_budget
    scheduler = scheduler_for(runner)(cache, capacity.slots, small_budget, limits.vocab_size)
    if runner.device.type == "cuda":
        scheduler.empty_masks = pinned_masks
    return Started(runner, scheduler, replace(limits, max_model_len=capacity.length), capacity)


def _end_tokens(folder: Path, options: EngineOptions) -> list[int]:
    ends: list[int] = []
    generation = folder / "generation_config.json"
    config = read_json(folder / "config.json") | dict(options.hf_overrides or {})
    for source in (
        read_json(generation) if generation.exists() else {},
        config,
        config.get("text_config") or {},
    ):
        ids = source.get("eos_token_id")
        ends += [] if ids is None else ids if isinstance(ids, list) else [ids]
    return list(dict.fromkeys(ends))
