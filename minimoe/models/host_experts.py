"""Experts that stay in host memory, while the device caches each layer's most recently used."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.kernels.runtime import pinned
from minimoe.models.batch import Batch
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import MLP

# Tokens. A step of up to so many has too little arithmetic to hide copies behind. It gains more by skipping
# the experts that no token chose, and those are not known a layer ahead.
_SMALL_STEP = 2048
_OVERFLOWS = 2  # layers take them in turn, so that one is filled while the other is read


class _Layer:
    """One stack's experts in host memory, and the tables of its cache."""

    def __init__(self, stack: MLP, device: torch.device) -> None:
        """Take the matrices from `stack`. Biases and row scales are small, and stay on the device."""
        products = stack.gate_up, stack.down
        sizes = [product.data[0].nbytes for product in products]
        self.experts = len(stack.down.data)
        self.size = sum(sizes)  # an expert's two matrices lie end to end
        self.home = pinned.empty(self.experts * self.size, device).view(self.experts, self.size)
        moved = []
        for product, columns in zip(products, self.home.split(sizes, 1), strict=True):
            data = columns.view(product.data.dtype).view(product.data.shape)
            if not data.is_meta:  # one by one, since torch would stage a strided copy in pageable memory
                for expert in range(self.experts):
                    data[expert] = product.data[expert]
            product.data.set_()  # type: ignore[call-overload]  # frees it, whoever still holds the stack
            moved.append(replace(product, data=data))
        self.stack = MLP(*moved)

    def cache(self, pool: Tensor, start: int, slots: int, overflow: int, counts: Tensor) -> None:
        """Take `slots` places in `pool` from the byte `start`, and fill them with the first experts."""
        queue = torch.arange(self.experts, dtype=torch.int32, device=pool.device)
        places = start + self.size * queue.long()
        pool[start : start + slots * self.size] = self.home[:slots].flatten()
        tables = pool, self.home, queue, places, counts
        self.fetch = partial(kernels.fetch_experts, *tables, slots=slots, overflow=overflow)
        gate_up = replace(self.stack.gate_up, pool=pool, places=places)
        down = replace(self.stack.down, pool=pool[gate_up.data[0].nbytes :], places=places)
        self.cached = MLP(gate_up, down)


class HostExperts:
    """Every stack that is given to `keep`, as a layer. This machine has `ranks` such shares of the model.

    The device's part is one `pool`. It has each layer's slots, and before them the overflows, which hold what
    a step needs of a layer beyond its slots.
    """

    def __init__(self, device: torch.device, ranks: int = 1) -> None:
        on_gpu = device.type == "cuda"
        self.device = device
        self.ranks = ranks
        self.layers: list[_Layer] = []
        self.slots: list[int] = []  # by layer
        self.pool = torch.empty(0, dtype=torch.uint8, device=device)
        self._counts = torch.zeros(3, dtype=torch.int64, device=device)
        self.counts = torch.zeros(2, dtype=torch.int64, pin_memory=on_gpu)  # hits and misses, for the host
        self._streams: Any = torch.cuda if on_gpu else torch.cpu
        self._side = self._streams.Stream(priority=-1)
        self._streaming = False
        self._arrivals: dict[int, Any] = {}  # an event for each layer that is on its way

    @property
    def nbytes(self) -> int:
        """Of host memory."""
        return sum(layer.home.nbytes for layer in self.layers)

    def keep(self, stack: MLP) -> MLP:
        """Move a stack's matrices off the device, and return what runs it from there."""
        self.layers.append(layer := _Layer(stack, self.device))
        self.release()  # or the next layer's small weights would settle in those large blocks
        return HostStack(layer.stack.gate_up, layer.stack.down, partial(self._run, len(self.layers) - 1))

    def serve(self, decoder: Decoder) -> Decoder:
        """The decoder whose stacks were kept, ready to run on the least pool."""
        if not self.layers:
            return decoder
        self.allocate()
        return HostDecoder(**vars(decoder), host=self)

    def allocate(self, nbytes: int = 0) -> None:
        """Fill a new pool of at most `nbytes`, or else the least one. Capture any graph afterwards."""
        self.slots = self._deal(nbytes)
        self.release()
        self.pool = self.pool.new_empty(self._pool_bytes(self.slots))
        overflow = self._overflow_bytes(self.slots)
        start = _OVERFLOWS * overflow
        for index, (layer, slots) in enumerate(zip(self.layers, self.slots, strict=True)):
            layer.cache(self.pool, start, slots, index % _OVERFLOWS * overflow, self._counts)
            start += slots * layer.size

    def release(self) -> None:
        """Give the pool's memory back, while the device is idle. `pool` keeps its length."""
        self.pool.untyped_storage().resize_(0)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def restore(self) -> None:
        """Fill a released pool again, from the experts as they are now."""
        if not self.pool.untyped_storage().nbytes():
            self.allocate(len(self.pool))

    def reset_counts(self) -> None:
        self._counts.zero_()
        self.counts.copy_(self._counts[:2])

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        """Around a forward pass. A large one streams the layers, and any reports the counts when it ends."""
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._streaming = tokens > _SMALL_STEP and not capturing
        try:
            yield
        finally:  # a step that is cut short must leave no copy running beside the next
            if self._streaming:
                self._streams.current_stream().wait_stream(self._side)
            self._streaming = False
            self._arrivals.clear()
        if not self._counts.is_meta:
            self.counts.copy_(self._counts[:2], non_blocking=True)

    def _run(self, index: int, x: Tensor, offsets: Tensor, *rest: Tensor | None) -> Tensor:
        arrival = self._arrivals.pop(index, None)
        if arrival is None:
            self.layers[index].fetch(offsets)
        if self._streaming and index + 2 < len(self.layers):  # the last layer sees only the sampled tokens
            self._fetch_ahead(index + 1)
        if arrival is not None:
            arrival.wait()
        return self.layers[index].cached(x, offsets, *rest)

    def _fetch_ahead(self, index: int) -> None:
        """Fetch a whole layer beside the current stream, once that has read the layer's overflow."""
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            self.layers[index].fetch()
            self._arrivals[index] = arrival = self._streams.Event()
            arrival.record()

    def _deal(self, nbytes: int) -> list[int]:
        """Each layer's slots: as many for all as fit, and then one more for the first few."""

        def dealt(share: int, extra: int = 0) -> list[int]:
            return [min(share + (index < extra), layer.experts) for index, layer in enumerate(self.layers)]

        shares = range(1, max(layer.experts for layer in self.layers) + 1)
        share = bisect_right(shares, nbytes, key=lambda share: self._pool_bytes(dealt(share)))
        extras = range(1, len(self.layers))
        return dealt(share, bisect_right(extras, nbytes, key=lambda n: self._pool_bytes(dealt(share, n))))

    def _overflow_bytes(self, slots: Sequence[int]) -> int:
        return max((layer.experts - own) * layer.size for layer, own in zip(self.layers, slots, strict=True))

    def _pool_bytes(self, slots: Sequence[int]) -> int:
        cached = sum(own * layer.size for layer, own in zip(self.layers, slots, strict=True))
        return cached + _OVERFLOWS * self._overflow_bytes(slots)


@dataclass(frozen=True)
class HostStack(MLP):
    """Its matrices are those in host memory."""

    run: Callable[..., Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(*args, **kwargs)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HostDecoder(Decoder):
    host: HostExperts

    @property
    def nbytes(self) -> int:
        """On the device."""
        return super().nbytes - self.host.nbytes + self.host.pool.nbytes

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        with self.host.step(len(batch.tokens)):
            return super().forward(batch, caches)
