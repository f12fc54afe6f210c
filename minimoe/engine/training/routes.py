"""The experts that each token was routed to, for `enable_return_routed_experts`.

The device notes them for each step. The host keeps them by cache page, so a prefix hit has them too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimoe import kernels
from minimoe.engine.device.transfer import download
from minimoe.engine.outputs import Output
from minimoe.engine.scheduling.loop import Loop, StepRunner
from minimoe.engine.scheduling.planner import Plan
from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.scheduling.step import Result, Step
from minimoe.kernels.runtime.dispatch import intercepting
from minimoe.kernels.types import Router
from minimoe.models.batch import Batch
from minimoe.models.decoder import Decoder
from minimoe.models.feed_forward import Experts


def recording(model: Decoder, budget: int) -> Decoder:
    """The same model, whose forward pass leaves each token's position and then its experts in `routes`."""
    routers = _routers(model)
    if not routers:
        raise ValueError("enable_return_routed_experts needs a model that has experts")
    k = routers[0].gating.k
    first_held = routers[0].held.start

    class Recording(type(model)):  # type: ignore[misc]
        def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
            orders = []

            def note(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                result = operator(*args, **kwargs)
                if operator is kernels.add_norm_route:
                    orders.append(result[-1])
                return result

            with intercepting(note):  # the last layer too must route every token
                hidden = super().forward(replace(batch, wanted=None), caches)
            offsets = torch.stack([order.offsets for order in orders])  # [layers, held + 1]
            rows = torch.stack([order.rows for order in orders])[..., :k].contiguous()  # [layers, tokens, k]
            after = torch.searchsorted(offsets, rows.flatten(1), right=True, out_int32=True).view(rows.shape)
            experts = (after + (first_held - 1)).masked_fill_(rows < 0, 0)  # another rank holds those
            if self.communicator:
                experts = self.communicator.sum(experts)
            routes = self.routes[: len(batch.positions)]
            routes[:, 0].copy_(batch.positions)
            routes[:, 1 : 1 + len(orders) * k].unflatten(1, (-1, k)).copy_(experts.transpose(0, 1))
            return hidden

    recorder = Recording(**vars(model))
    recorder.routes = torch.zeros(budget, 1 + len(routers) * k, dtype=torch.int32, device=model.device)
    return recorder


def _routers(model: Decoder) -> list[Router]:
    return [layer.feed_forward.router for layer in model.layers if isinstance(layer.feed_forward, Experts)]


@dataclass(slots=True, eq=False, repr=False)
class _Page:
    experts: NDArray  # [page size, layers, k]
    previous: "_Page | None"  # it outlives its place in the cache, which a window gives up


class RecordingLoop(Loop):
    """Gives outputs their `routed_experts`. It follows the first page table, since any would do."""

    def __init__(self, scheduler: Scheduler, runner: StepRunner, overlap: bool, model: Any) -> None:
        super().__init__(scheduler, runner, overlap)
        routers = _routers(model)
        self._routes = model.routes
        self._size = scheduler.cache.paging.tables[0].page_size
        self._shape = len(routers), routers[0].gating.k
        self.experts_per_token = len(routers) * routers[0].gating.k
        self._dtype = np.uint8 if routers[0].experts <= 256 else np.uint16
        self._pages: dict[int, _Page] = {}  # by their number in the pool
        self._tables: dict[int, dict[int, int]] = {}  # each slot's
        self._sampled: dict[int, tuple[Request, int, int]] = {}  # by id: with its slot, and the rows it has

    def turn(self) -> list[Output]:
        outputs = super().turn()
        for number, output in enumerate(outputs):
            if not output.error and (sampled := self._sampled.pop(output.request_id, None)):
                request, slot, start = sampled
                experts = self._read(slot, start, len(request.tokens) - 1)
                outputs[number] = output._replace(routed_experts=experts)
        self._sampled.clear()
        return outputs

    def _sample(self, plan: Plan) -> Callable[[], Result]:
        step = plan.step
        routes = download(self._routes[: sum(step.counts)])
        wait = super()._sample(plan)

        def wait_and_write() -> Result:
            result = wait()
            self._write(step, routes.numpy())
            for request, slot in zip(plan.requests[: step.sampled], step.slots, strict=False):
                answered = len(request.tokens) > request.prompt_length
                self._sampled[request.id] = request, slot, len(request.tokens) - 1 if answered else 0
            return result

        return wait_and_write

    def _write(self, step: Step, routes: NDArray) -> None:
        """A page's first token starts it anew. What a rejected draft wrote, the true token overwrites."""
        self._tables |= {admission.slot: {} for admission in step.admissions}
        taken = 0
        for table, slot, first, count in step.page_runs:
            if table == 0:
                self._tables[slot].update(enumerate(step.pages[taken : taken + count], first))
            taken += count
        experts = routes[:, 1:].astype(self._dtype).reshape(-1, *self._shape)
        positions = routes[:, 0].tolist()
        token = 0
        for slot, count in zip(step.slots, step.counts, strict=True):
            end = token + count
            while token < end:
                index, offset = divmod(positions[token], self._size)
                run = min(end - token, self._size - offset)
                if offset == 0:
                    blank = np.empty((self._size, *self._shape), self._dtype)
                    self._pages[self._tables[slot][index]] = _Page(blank, self._page(slot, index - 1))
                self._pages[self._tables[slot][index]].experts[offset : offset + run] = experts[
                    token : token + run
                ]
                token += run

    def _read(self, slot: int, start: int, end: int) -> NDArray:
        pages = []
        page = self._page(slot, (end - 1) // self._size)
        for _ in range(start // self._size, -(-end // self._size)):
            assert page
            pages.append(page.experts)
            page = page.previous
        if not pages:
            return np.empty((0, *self._shape), self._dtype)
        skipped = start % self._size
        return np.concatenate(pages[::-1])[skipped : skipped + end - start].copy()

    def _page(self, slot: int, index: int) -> _Page | None:
        return self._pages[self._tables[slot][index]] if index >= 0 else None
