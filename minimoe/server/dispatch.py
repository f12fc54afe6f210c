"""Hands each step's outputs to the requests that wait for them.

Text is made here, as the outputs arrive. So a stop string ends its sequence at once however slowly
the client reads, and a request that does not stream is woken only when it is complete.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

from minimoe.engine.outputs import Output, Stats
from minimoe.jobs.choice import Choice
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.errors import ApiError
from minimoe.server.metrics import Metrics, Timing
from minimoe.server.process.link import EngineProcess
from minimoe.server.process.wire import Abort

log = logging.getLogger("minimoe")


class Generation:
    """One HTTP request in the engine."""

    def __init__(self, job: Job, request_ids: range, streams: bool, arrived: float) -> None:
        self.job = job
        self.request_ids = request_ids
        self.streams = streams
        self.shares_scores = job.shares_scores
        self.timing = Timing(arrived, len(request_ids))
        self.unfinished = len(request_ids)
        self.changed: dict[Choice, None] = {}  # in the order of their news
        self.entries = 0  # tokens and logprobs gathered, if it does not stream
        self.error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def news(self) -> dict[Choice, None]:
        """The choices that have changed: when streaming, as soon as any has; else once all have ended."""
        if self.unfinished and not self.error and not (self.streams and self.changed):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error:
            raise self.error
        changed, self.changed = self.changed, {}
        return changed

    def mark_if_scored(self, choice: Choice, output: Output) -> None:
        """A choice's first chunk has the prompt's scores, so it waits for the choice that computes them."""
        if output.prompt_logprobs is not None:
            siblings = self.job.choices[choice.index : choice.index + self.job.params.n]
            self.changed.update((sibling, None) for sibling in siblings if sibling.started)
        elif choice.prompt.logprobs is not None:
            self.changed[choice] = None

    def count_entries(self, output: Output) -> None:
        self.entries += len(output.token_ids)
        for scored, repeats in (output.logprobs, 1), (output.prompt_logprobs, self.job.params.n):
            if scored and (last := scored[-1]):
                self.entries += repeats * len(scored) * (1 + len(last.top_ids))
        if self.entries > bounds.REPLY_ENTRIES:
            message = f"the reply is over the limit of {bounds.REPLY_ENTRIES} tokens and logprobs: stream it"
            raise ApiError(400, message)

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Dispatcher:
    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._next_id = 0
        self.metrics = Metrics()
        self.failure: str | None = None  # why no more requests are taken

    async def connect(self) -> None:
        await self._engine.connect(self._on_step, self.fail_all)

    def check_room(self, sequences: int = 1) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        if len(self._open) + sequences > bounds.OPEN_SEQUENCES:
            message = f"the queue is at its limit of {bounds.OPEN_SEQUENCES} sequences: try again later"
            raise ApiError(429, message, "rate_limit_exceeded")

    def start(self, job: Job, grammar: str | None, streams: bool, arrived: float) -> Generation:
        """The caller must `end` what it starts."""
        self.check_room(len(job.choices))
        submit = job.submit(self._next_id, client=self._next_id, grammar=grammar)
        self._next_id += len(job.choices)
        self._engine.send(submit)
        generation = Generation(job, submit.request_ids, streams, arrived)
        self._open.update((submit.first_id + choice.index, (generation, choice)) for choice in job.choices)
        return generation

    def end(self, generation: Generation, error: ApiError | None = None) -> None:
        """Abort what is left of it, and raise `error` in whoever waits for it."""
        if left := [i for i in generation.request_ids if self._open.pop(i, None)]:
            self._engine.send(Abort(left))
            self.metrics.finished["error" if error and error.status >= 500 else "abort"] += len(left)
        if error and not generation.error:
            generation.error = error
            for choice in generation.job.choices:
                choice.clear()
            generation.wake()

    def fail_all(self, reason: str) -> None:
        self.failure = reason
        for generation in {generation for generation, _ in self._open.values()}:
            self.end(generation, ApiError(503, reason))

    def _on_step(self, outputs: Sequence[Output], stats: Stats) -> None:
        self.metrics.stats = stats
        now = time.monotonic()
        for output in outputs:
            if entry := self._open.get(output.request_id):  # else it crossed with its abort
                generation, choice = entry
                try:
                    self._deliver(generation, choice, output, now)
                except ApiError as error:
                    self.end(generation, error)
                except Exception:
                    log.exception("A reply could not be read")
                    self.end(generation, ApiError(500, "the server failed to read the model's reply"))

    def _deliver(self, generation: Generation, choice: Choice, output: Output, now: float) -> None:
        if output.finish_reason == "error":  # a grammar may prove too complex only as it is used
            raise ApiError(400 if generation.job.build_grammar else 500, output.error or "the engine failed")
        self.metrics.token(generation.timing, choice, output, now)
        choice.add(output)
        if not generation.streams:
            generation.count_entries(output)
        if generation.shares_scores:
            generation.mark_if_scored(choice, output)
        else:
            generation.changed[choice] = None
        if choice.finish_reason:
            del self._open[output.request_id]
            generation.unfinished -= 1
            self.metrics.finish(generation.timing, choice, now)
            if not output.finish_reason:
                self._engine.send(Abort([output.request_id]))
        elif generation.streams and len(choice.token_ids) > bounds.UNREAD_TOKENS:
            raise ApiError(408, f"the client fell more than {bounds.UNREAD_TOKENS} tokens behind the stream")
        if generation.changed if generation.streams else not generation.unfinished:
            generation.wake()
