"""Follows each request from `add` to its last output."""

import math

from minimoe.engine.outputs import Output, Stats
from minimoe.engine.scheduling.cache import Cache
from minimoe.engine.scheduling.edits import empty_masks, gather_edits
from minimoe.engine.scheduling.planner import Plan, Planner
from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.step import Edits, Result


class Scheduler:
    """A step goes through `plan`, then `edits` and `settle`, then `commit`.

    The next step may be planned before that commit, but gets its `edits` and `settle` after it, when
    all its tokens are known.
    """

    def __init__(self, cache: Cache, slots: int, small_budget: int, vocab_size: int) -> None:
        self.cache = cache
        self.empty_masks = empty_masks
        self._vocab_size = vocab_size
        self._planner = Planner(cache, slots, small_budget, vocab_size)
        self._requests: dict[int, Request] = {}
        self._outputs: list[Output] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._outputs)

    def stats(self) -> Stats:
        waiting = self._planner.waiting
        pages = self.cache.pages
        running = len(self._requests) - waiting
        return Stats(running, waiting, pages.total - pages.free, pages.total, **self._planner.totals)

    def add(self, request: Request) -> None:
        if request.id in self._requests:
            raise ValueError(f"request id {request.id} is in use")
        self._planner.add(request)
        self._requests[request.id] = request

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)
        if self._outputs:
            self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def reset(self, error: str) -> None:
        """End every request with an error and forget the cache, whatever state they were left in."""
        self._outputs += [Output(request_id, [], "error", error=error) for request_id in self._requests]
        self._requests = {}
        self._planner.clear()

    def plan(self) -> Plan | None:
        return self._planner.plan()

    def edits(self, plan: Plan) -> Edits | None:
        rows = plan.requests[: plan.step.sampled]
        return gather_edits(rows, self._vocab_size, self._fail_constraint, self.empty_masks)

    def settle(self, plan: Plan) -> None:
        self._planner.settle(plan)

    def commit(self, plan: Plan, result: Result) -> None:
        """Record a step's tokens. A request that was preempted meanwhile keeps its token."""
        for request, entries in zip(plan.scored, result.scores, strict=True):
            if any(math.isnan(entry.logprob) for entry in entries):
                self._fail_on_nan(request)
            if not request.done:
                request.scores.extend(entries)
        generated = 0
        for row, token in enumerate(result.tokens):
            request = plan.requests[row]
            if token < 0:
                self._fail_on_nan(request)
            if request.done:
                continue
            try:
                output = request.answer(token, None if request.plain else result.logprobs.get(row))
            except Exception as error:
                self._fail_constraint(request, error)
                continue
            self._outputs.append(output)
            generated += len(output.token_ids)
            if output.finish_reason:
                self._finish(request)
        self._planner.totals["generated_tokens"] += generated

    def _fail_on_nan(self, request: Request) -> None:
        """Any of its pages may be where the NaN came from, or have it now."""
        self.cache.forget(request.lease)
        if not request.done:
            self._fail(request, "the model's logits are NaN: a value overflowed, or the weights are damaged")

    def _fail_constraint(self, request: Request, error: Exception) -> None:
        self._fail(request, f"the output constraint failed: {error}")

    def _fail(self, request: Request, message: str) -> None:
        self._outputs.append(Output(request.id, [], "error", num_cached_tokens=request.cached, error=message))
        self._finish(request)

    def _finish(self, request: Request) -> None:
        request.done = True
        del self._requests[request.id]
        self._planner.remove(request)
