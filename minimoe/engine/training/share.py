"""What each rank does with its own share of the model, when the weights change or the engine sleeps."""

import gc
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from minimoe.engine.capacity import GIB, Capacity
from minimoe.engine.device import warmup
from minimoe.engine.device.runner import Runner
from minimoe.engine.training.names import Names
from minimoe.engine.training.rewrite import rewrite
from minimoe.engine.training.sleep import Parked
from minimoe.models.fit import host_bytes
from minimoe.models.host_experts import HostDecoder

_NO_CACHE = Capacity(pages=1, states=1, slots=1, length=1)


class Share:
    """All ranks get the same calls."""

    def __init__(self, runner: Runner, capacity: Capacity) -> None:
        self._runner = runner
        self._capacity = capacity
        self._graphed = bool(runner.graphs)
        self._has_cache = True
        self._parked: Parked | None = None
        self._host = runner.model.host if isinstance(runner.model, HostDecoder) else None

    @cached_property
    def names(self) -> Names:
        return Names(self._runner.model.blueprint)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Ranks other than 0 get meta tensors, and the values from rank 0."""
        model = self._runner.model
        if model.communicator:
            tensors = {key: self._from_first_rank(tensor) for key, tensor in tensors.items()}
        self._drop_cached_experts()  # they would be stale, and their room serves the layer that is written
        with torch.inference_mode():
            if self._any_rank(rewrite(model, model.blueprint, self.names, tensors)):
                self._drop_graphs()
        self._wait()

    def sleep(self, level: int) -> None:
        """On the CPU, only the cache is freed."""
        runner = self._runner
        self._drop_graphs()
        self._drop_cached_experts()
        if self._has_cache:
            runner.resize(_NO_CACHE)
            self._has_cache = False
        if runner.device.type == "cuda":
            self._parked = self._parked or Parked(runner.model, keep_matrices=level == 1)
            if level == 2:
                self._parked.drop_matrices()
            gc.collect()
            torch.cuda.empty_cache()

    def host_shortage(self) -> str | None:
        """Why level 1 cannot keep the weights, if it cannot."""
        if self._runner.device.type != "cuda" or self._parked:
            return None
        return self._shortage(self._runner.model.nbytes, host_bytes(), "the host")

    def gpu_shortage(self, with_cache: bool) -> str | None:
        """Why the weights cannot wake, and the cache if wanted, if they cannot."""
        runner = self._runner
        if runner.device.type != "cuda":
            return None
        needed = self._parked.nbytes if self._parked else 0
        if with_cache:
            needed += self._capacity.pages * runner.layout.page_bytes
            needed += self._capacity.states * runner.layout.state_bytes
            needed += len(self._host.pool) if self._host else 0
        torch.cuda.empty_cache()  # a trainer's idle blocks belong to other streams
        return self._shortage(needed, torch.cuda.mem_get_info()[0], str(runner.device))

    def wake_weights(self) -> None:
        if self._parked:
            self._parked.restore()
            self._parked = None
        self._wait()

    def resume(self) -> None:
        """Make whatever steps lack. Graphs hold addresses and a few numbers, and go when those change."""
        if not self._has_cache:
            self._runner.resize(self._capacity)
            self._has_cache = True
        if self._host:
            self._host.restore()
        if self._capacity.shortcut:
            self._runner.sampler.take_shortcut()
            self._wait()
        if self._graphed and not self._runner.graphs:
            warmup.capture_graphs(self._runner)

    def _shortage(self, needed: int, free: int, place: str) -> str | None:
        if self._any_rank(needed > free):
            return f"each rank needs {needed / GIB:.1f} GiB, and {place} has {free / GIB:.1f} free"
        return None

    def _drop_cached_experts(self) -> None:
        if self._host:
            self._drop_graphs()
            self._host.release()

    def _drop_graphs(self) -> None:
        self._wait()
        self._runner.graphs = {}

    def _from_first_rank(self, tensor: Tensor) -> Tensor:
        model = self._runner.model
        assert model.communicator
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device=model.device)
        if not tensor.is_meta:
            own.copy_(tensor)
        model.communicator.broadcast(own.view(-1).view(torch.uint8))
        return own

    def _any_rank(self, flag: bool) -> bool:
        model = self._runner.model
        if model.communicator:
            return bool(model.communicator.sum(torch.tensor([int(flag)], device=model.device)))
        return flag

    def _wait(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)
