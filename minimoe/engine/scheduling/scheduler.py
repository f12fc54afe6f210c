"""Decides what each step computes, and turns its results into outputs."""

from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import numpy as np

from minimoe.engine.outputs import FinishReason, Output, Stats, TokenLogprobs
from minimoe.engine.scheduling.pages import PagePool
from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.step import Admission, Edits, Result, Score, Step


@dataclass(slots=True)
class Plan:
    """A step, and the requests behind it. Slots may change hands before its result arrives."""

    step: Step = field(default_factory=Step)
    requests: list[Request] = field(default_factory=list)  # by row
    scored: list[Request] = field(default_factory=list)  # by score


class Scheduler:
    """First come, first served, within one token budget a step.

    A step goes through `plan`, then `edits` and `settle`, then `commit`. The next step may be planned
    before that commit, but gets its `edits` and `settle` after it, when all its tokens are known.
    """

    def __init__(self, pool: PagePool, slots: int, vocab_size: int) -> None:
        self._pool, self._slots, self._vocab_size = pool, slots, vocab_size
        self._page_size, self._budget = pool.paging.page_size, pool.paging.budget
        self._free_slots = list(range(slots - 1, -1, -1))
        self._requests: dict[int, Request] = {}
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first; only the newest can be within its prompt
        self._outputs: list[Output] = []
        self._totals: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._outputs)

    def stats(self) -> Stats:
        waiting, pool = len(self._waiting), self._pool
        return Stats(
            len(self._requests) - waiting, waiting, pool.total - pool.free, pool.total, **self._totals
        )

    def add(self, request: Request) -> None:
        if request.id in self._requests:
            raise ValueError(f"request id {request.id} is in use")
        self._requests[request.id] = self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)
        if self._outputs:
            self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def reset(self, error: str) -> None:
        """End every request with an error and forget the cache, whatever state they were left in."""
        self._outputs += [Output(request_id, [], "error", error=error) for request_id in self._requests]
        self._requests, self._waiting, self._running = {}, OrderedDict(), {}
        self._free_slots = list(range(self._slots - 1, -1, -1))
        self._pool.clear()

    def plan(self) -> Plan | None:
        """Give each running request the tokens that it lacks, then admit waiting ones with the rest."""
        plan, running = Plan(), list(self._running.values())
        step, size = plan.step, self._page_size
        for request in running:
            if request.slot < 0 or not request.decoding:
                break
            if request.computed == request.lease.end * size and not self._grow(step, request, 1):
                break
            request.computed += 1
            plan.requests.append(request)
        step.sampled = len(plan.requests)
        step.slots = [request.slot for request in plan.requests]
        step.lengths = [request.computed for request in plan.requests]
        step.counts = [1] * step.sampled

        used = step.sampled
        if used < len(self._running):
            used += self._add_chunk(plan, running[-1], used)
        if len(self._running) == len(running):  # a step that preempts admits nothing
            while used < self._budget and (admitted := self._admit(step)):
                used += self._add_chunk(plan, admitted, used)
        return plan if used else None

    def edits(self, plan: Plan) -> Edits | None:
        """The sampled rows' penalties, masks and wishes for logprobs, or None if there are none."""
        requests = plan.requests[: plan.step.sampled]
        special = [(row, request) for row, request in enumerate(requests) if not request.plain]
        if not special:
            return None
        rows, tokens, divisors, offsets = array("i"), array("i"), array("f"), array("f")
        mask_rows, logprob_rows, top = array("i"), array("i"), 0
        constrained = sum(request.constraint is not None for _, request in special)
        masks = np.zeros((constrained, -(-self._vocab_size // 32)), np.int32)
        for row, request in special:
            if request.done:
                continue
            if penalties := request.penalties:
                rows += array("i", [row]) * len(penalties.tokens)
                tokens += penalties.tokens
                divisors += penalties.divisors
                offsets += penalties.offsets
            if request.params.logprobs is not None:
                logprob_rows.append(row)
                top = max(top, request.params.logprobs)
            if request.constraint is not None:
                try:
                    if request.constraint.fill_mask(masks[len(mask_rows)]):
                        mask_rows.append(row)
                except Exception as error:
                    self._fail(request, error)
        entries = np.asarray(rows), np.asarray(tokens), np.asarray(divisors), np.asarray(offsets)
        return Edits(*entries, np.asarray(mask_rows), masks[: len(mask_rows)], np.asarray(logprob_rows), top)

    def settle(self, plan: Plan) -> None:
        """Publish and free pages as if the enqueued step had run: any later step runs after it."""
        size = self._page_size
        for request, count in zip(plan.requests, plan.step.counts, strict=True):
            if request.slot < 0:
                continue
            if count > 1 or request.computed % size == 0:
                self._pool.advance(request.lease, request.tokens, request.computed)
            if request.computed == request.last_computed:
                self._release(request)

    def commit(self, plan: Plan, result: Result) -> None:
        """Record a step's tokens. A request that was preempted meanwhile keeps its token."""
        for request, entries in zip(plan.scored, result.scores, strict=True):
            if request.prompt_logprobs is not None:
                request.prompt_logprobs += entries
        outputs, generated = self._outputs, 0
        for row, token in enumerate(result.tokens):
            request = plan.requests[row]
            if request.done:
                continue
            if request.max_length == request.prompt_length:
                outputs.append(
                    Output(request.id, [], "length", None, request.prompt_logprobs, request.cached)
                )
                self._finish(request)
                continue
            request.tokens.append(token)
            generated += 1
            reason: FinishReason | None = None
            if token in request.stop_ids:
                reason = "stop"
            elif len(request.tokens) == request.max_length:
                reason = "length"
            logprobs = None
            if not request.plain:
                logprobs = _own_logprobs(request, result.logprobs.get(row))
                if reason != "stop" and self._observe(request, token):
                    reason = "stop"
                if request.done:
                    continue
            outputs.append(
                Output(request.id, [token], reason, logprobs, request.prompt_logprobs, request.cached)
            )
            request.prompt_logprobs = None
            if reason:
                self._finish(request)
        self._totals["generated_tokens"] += generated

    def _admit(self, step: Step) -> Request | None:
        if not (self._waiting and self._free_slots):
            return None
        request = next(iter(self._waiting.values()))
        lease, p = request.lease, request.params
        # A spare page for each running request keeps the newcomer from being preempted at once.
        if not self._pool.open(lease, request.tokens, request.reusable, spare=len(self._running)):
            return None
        self._running[request.id] = self._waiting.pop(request.id)
        request.slot, request.computed = self._free_slots.pop(), lease.end * self._page_size
        if request.cached < 0:
            request.cached = request.computed
            self._totals["prompt_tokens"] += request.prompt_length
            self._totals["cached_tokens"] += request.cached
        top_k, top_p = min(p.top_k, self._vocab_size), max(p.top_p, 1e-30)  # within 32-bit ranges
        step.admissions.append(Admission(request.slot, p.temperature, top_k, top_p, p.min_p, request.seed))
        self._announce(step, request, lease.end)
        return request

    def _add_chunk(self, plan: Plan, request: Request, used: int) -> int:
        """Add a row with as many of the request's known tokens as the budget allows, and count them."""
        step, start = plan.step, request.computed
        end = min(len(request.tokens), start + self._budget - used)
        if not self._grow(step, request, -(-end // self._page_size) - request.lease.end):
            return 0
        request.computed, request.decoding = end, end == len(request.tokens)
        plan.requests.append(request)
        step.slots.append(request.slot)
        step.counts.append(end - start)
        step.lengths.append(end)
        step.tokens += request.tokens[start:end]
        step.sampled += request.decoding
        if request.scored < (scored := min(end, request.prompt_length - 1)):
            targets = request.tokens[request.scored + 1 : scored + 1].tolist()
            step.scores.append(
                Score(used + request.scored - start, targets, request.params.prompt_logprobs or 0)
            )
            plan.scored.append(request)
            request.scored = scored
        return end - start

    def _grow(self, step: Step, request: Request, count: int) -> bool:
        """Add pages, preempting the newest requests as needed. False if that reached this one."""
        while not self._pool.grow(request.lease, count):
            newest = next(reversed(self._running.values()))
            self._release(newest)
            self._waiting[newest.id] = newest
            self._waiting.move_to_end(newest.id, last=False)
            self._totals["preemptions"] += 1
            if newest is request:
                return False
        self._announce(step, request, count)
        return True

    def _announce(self, step: Step, request: Request, count: int) -> None:
        """Put up to `count` of the request's last pages in each table into the page table."""
        for table, pages in enumerate(request.lease.pages):
            if new := min(count, len(pages)):
                step.page_runs.append((table, request.slot, request.lease.end - new, new))
                step.pages += pages[-new:]

    def _observe(self, request: Request, token: int) -> bool:
        """Tell the request's penalties and constraint of a token. True if that completes the answer."""
        if request.penalties:
            request.penalties.add(token)
        if request.constraint is not None:
            try:
                request.constraint.advance(token)
                return request.constraint.finished
            except Exception as error:
                self._fail(request, error)
        return False

    def _fail(self, request: Request, error: Exception) -> None:
        message = f"the output constraint failed: {error}"
        self._outputs.append(Output(request.id, [], "error", num_cached_tokens=request.cached, error=message))
        self._finish(request)

    def _finish(self, request: Request) -> None:
        request.done = True
        del self._requests[request.id]
        self._waiting.pop(request.id, None)
        self._release(request)

    def _release(self, request: Request) -> None:
        """Take back a request's slot and pages, if it has any."""
        if request.slot >= 0:
            self._pool.close(request.lease)
            self._free_slots.append(request.slot)
            del self._running[request.id]
            request.slot, request.decoding = -1, False


def _own_logprobs(request: Request, entry: TokenLogprobs | None) -> list[TokenLogprobs] | None:
    """Cut a row's alternatives, which were computed for the most demanding row, to its own count."""
    if entry is None:
        return None
    top = request.params.logprobs
    return [entry._replace(top_ids=entry.top_ids[:top], top_logprobs=entry.top_logprobs[:top])]
