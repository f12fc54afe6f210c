"""The order of one turn, which keeps the host's work behind the device's."""

from collections.abc import Callable
from typing import Protocol

from minimoe.engine.outputs import Output
from minimoe.engine.scheduling.planner import Plan
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.scheduling.step import Edits, Result, Step


class StepRunner(Protocol):
    def forward(self, step: Step) -> None:
        """Enqueue the step's forward pass."""

    def sample(self, step: Step, edits: Edits | None) -> Callable[[], Result]:
        """Enqueue its sampling, and return a function that waits for the result."""


class Loop:
    """Plan step N, enqueue its forward pass, commit step N-1, enqueue sampling N.

    Without `overlap`, step N is committed in its own turn: right for a runner that has no queue.
    """

    def __init__(self, scheduler: Scheduler, runner: StepRunner, overlap: bool) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.overlap = overlap
        self._in_flight: tuple[Plan, Callable[[], Result]] | None = None

    def turn(self) -> list[Output]:
        try:
            if plan := self.scheduler.plan():
                self.runner.forward(plan.step)
            self._commit()
            if plan:
                self._in_flight = plan, self._sample(plan)
                self.scheduler.settle(plan)
            if not self.overlap:
                self._commit()
        except BaseException as error:  # Ctrl-C too: half a turn leaves pages that were never written
            self._in_flight = None
            self.scheduler.reset(f"a step was cut short by {error!r}")
            raise
        return self.scheduler.take_outputs()

    def _sample(self, plan: Plan) -> Callable[[], Result]:
        return self.runner.sample(plan.step, self.scheduler.edits(plan))

    def _commit(self) -> None:
        if self._in_flight:
            plan, wait = self._in_flight
            self._in_flight = None
            self.scheduler.commit(plan, wait())
