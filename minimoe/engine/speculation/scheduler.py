"""Adds drafts to the plain scheduler's steps, and takes the accepted ones as tokens.

A request's `computed` counts only what is certain, so pages are published and freed as ever. While a step is
in flight, the request may be longer by that step's drafts: pages are reserved for that, and the device knows.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from minimoe.engine.outputs import Output
from minimoe.engine.scheduling.cache.states import States
from minimoe.engine.scheduling.edits import gather_edits
from minimoe.engine.scheduling.planner import Plan
from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.scheduling.step import Drafting, Edits, Result
from minimoe.engine.speculation.drafters import Drafter, Guess
from minimoe.engine.speculation.payoff import Costs


@dataclass(slots=True)
class Round(Plan):
    verified: dict[Request, Guess] = field(default_factory=dict)  # the drafts in its rows
    made: dict[Request, Guess] = field(default_factory=dict)  # those that the device makes at its end


class DraftScheduler(Scheduler):
    """Only steps without prompts verify drafts, and no request is preempted to make room for one."""

    def __init__(
        self, drafter: Callable[[], Drafter], costs: Costs, most: int, limit: int, *plain: Any
    ) -> None:
        super().__init__(*plain)
        self.drafter = drafter
        self.costs = costs
        self.most = most  # drafts in a row
        self._limit = limit  # of a request's length
        self._on_device = drafter().on_device
        self._drafters: dict[Request, Drafter] = {}
        self._last = Round()  # the last that was planned; its `verified` is emptied when it is committed
        if self.cache.states:
            self.cache.states.saves_answers = False

    def reset(self, error: str) -> None:
        super().reset(error)
        self._drafters = {}
        self._last = Round()

    def plan(self) -> Plan | None:
        if not (plain := super().plan()):
            return None
        plan = Round(plain.step, plain.requests, plain.scored, plain.decoding, plain.tokens)
        step = plan.step
        few = 0 < 2 * step.sampled < len(self.costs.steps)
        if few and not step.tokens:
            self._add_drafts(plan)
        depth = self._order_drafts(plan) if few and self._on_device else 0
        if self.cache.states and self.cache.prefix_caching:
            self._add_snapshots(plan, self.cache.states)
        sent = [] if self._on_device else [t for guess in plan.verified.values() for t in guess.tokens]
        last = plan.requests[-1]
        following = last.tokens[last.computed] if step.sampled < len(plan.requests) else -1
        step.drafting = Drafting(sent, depth, following)
        self._last = plan
        return plan

    def edits(self, plan: Plan) -> Edits | None:
        """Each draft has a row of logits, whose penalties count the drafts up to it."""
        assert isinstance(plan, Round)
        if not plan.verified:
            return super().edits(plan)
        rows = []
        for request in plan.requests:
            rows.append(request)
            for token in _drafts(plan, request):
                if request.penalties:
                    request = copy(request)
                    request.penalties = request.penalties and request.penalties.branch(token)
                rows.append(request)
        return gather_edits(rows, self._vocab_size, self._fail_constraint, self.empty_masks)

    def commit(self, plan: Plan, result: Result) -> None:
        assert isinstance(plan, Round)
        for request, drafts in zip(plan.requests, result.drafts, strict=False):
            if guess := plan.made.get(request):
                guess.tokens[:] = drafts[: len(guess.tokens)]
        if not plan.verified:
            return super().commit(plan, result)
        earlier = self.take_outputs()
        last_logprobs = {}
        first = 0  # the row's first row of logits
        for row, (request, accepted) in enumerate(zip(plan.requests, result.accepted, strict=True)):
            if request in plan.verified and not request.done:
                self._accept(request, plan.verified[request], accepted, result, first)
            if entry := result.logprobs.get(first + accepted):
                last_logprobs[row] = entry
            first += plan.step.counts[row]
        plan.verified = {}
        super().commit(plan, result._replace(logprobs=last_logprobs))
        self._outputs = earlier + _joined(self._outputs)

    def _add_drafts(self, plan: Round) -> None:
        """Lengthen the rows whose drafts are likely to pay."""
        step = plan.step
        offers = []
        guesses = []
        for request in plan.requests:
            pending = _drafts(self._last, request)
            most = self._room(request, request.computed + len(pending))
            guess = self._last.made.get(request) if self._on_device else self._guess(request, pending, most)
            guesses.append(guess)
            offers.append(_offer(request, guess, most))
        for row, (guess, count) in enumerate(zip(guesses, self.costs.counts(offers), strict=True)):
            request = plan.requests[row]
            # One more token's page, since the next step is planned without knowing where this one ends.
            if guess and count and self._reserve(plan, row, count + 1):
                del guess.tokens[count:]
                plan.verified[request] = guess
                step.counts[row] += count
                step.lengths[row] += count

    def _order_drafts(self, plan: Round) -> int:
        """Decide how many drafts the device makes for the next step. All but the first need room to cache."""
        requests = plan.requests[: plan.step.sampled]
        guesses = [
            self._guess(request, [], self._room(request, request.computed + 1)) for request in requests
        ]
        depth = self.costs.depth(
            [_offer(r, guess, self.most) for r, guess in zip(requests, guesses, strict=True)]
        )
        if depth > 1 and not all(self._reserve(plan, row, depth - 1) for row in range(len(requests))):
            depth = 1
        for request, guess in zip(requests, guesses, strict=True):
            if guess and depth:
                del guess.tokens[depth:]
                plan.made[request] = guess
        return depth

    def _guess(self, request: Request, pending: list[int], most: int) -> Guess | None:
        if most <= 0:
            return None
        if request not in self._drafters:
            self._drafters[request] = self.drafter()
        return self._drafters[request].guess(request, pending, most)

    def _room(self, request: Request, length: int) -> int:
        """How many drafts may follow `length` tokens. None with a constraint, which cannot be undone."""
        return min(self.most, request.last_computed - length) if request.constraint is None else 0

    def _longest(self, plan: Round, row: int) -> int:
        """The most tokens that a row can have in the cache after the step."""
        return plan.step.lengths[row] + len(_drafts(self._last, plan.requests[row]))

    def _reserve(self, plan: Round, row: int, more: int) -> bool:
        request = plan.requests[row]
        length = min(self._longest(plan, row) + more, self._limit)
        return self.cache.grow(request.lease, length, plan.step, request.slot)

    def _add_snapshots(self, plan: Round, states: States) -> None:
        """An answer's snapshot goes with each step that may reach it. The last to write it is right."""
        step = plan.step
        has_room = states.pool.free > plan.decoding
        token = 0
        for row, request in enumerate(plan.requests[: plan.decoding]):
            longest = self._longest(plan, row)
            length = self.cache.paging.align(longest)
            if request.lease.saving:
                step.snapshots.append((token, request.lease.saving[0][1]))
            elif has_room and length > longest - step.counts[row]:
                states.save(step, token, request.lease, length)
            token += step.counts[row]

    def _accept(self, request: Request, guess: Guess, accepted: int, result: Result, first: int) -> None:
        """Take a row's accepted drafts as its tokens, up to the end of its answer."""
        guess.acceptance.note(len(request.tokens), len(guess.tokens), accepted)
        outputs: list[Output] = []
        while len(outputs) < accepted and not (outputs and outputs[-1].finish_reason):
            outputs.append(
                request.answer(guess.tokens[len(outputs)], result.logprobs.get(first + len(outputs)))
            )
        self._outputs += outputs
        ended = bool(outputs and outputs[-1].finish_reason)
        totals = self._planner.totals
        totals["draft_tokens"] += len(guess.tokens)
        totals["accepted_tokens"] += len(outputs) - ended  # the last token is the step's own
        totals["generated_tokens"] += len(outputs)
        if outputs and request.slot >= 0:
            request.computed += accepted
            self.cache.advance(request.lease, len(request.tokens) - ended)
        if ended:
            self._finish(request)

    def _finish(self, request: Request) -> None:
        self._drafters.pop(request, None)
        super()._finish(request)


def _drafts(plan: Round, request: Request) -> list[int]:
    return plan.verified[request].tokens if request in plan.verified else []


def _offer(request: Request, guess: Guess | None, most: int) -> tuple[float, int]:
    return (guess.acceptance.chance(len(request.tokens)), min(len(guess.tokens), most)) if guess else (0.0, 0)


def _joined(outputs: list[Output]) -> list[Output]:
    """One output for each request."""
    joined: dict[int, Output] = {}
    for output in outputs:
        if before := joined.get(output.request_id):
            logprobs = before.logprobs and before.logprobs + (output.logprobs or [])
            output = output._replace(token_ids=before.token_ids + output.token_ids, logprobs=logprobs)
        joined[output.request_id] = output
    return list(joined.values())
