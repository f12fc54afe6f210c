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
from minimoe.server.apis.writer import token_entries, too_many_entries
from minimoe.server.errors import ApiError
from minimoe.server.metrics import Metrics, Timing
from minimoe.server.process.link import EngineProcess
from minimoe.server.process.wire import Abort

log = logging.getLogger("minimoe")

_TOKEN_BYTES = 160  # about what a token's id and its piece of text take, as Python's objects
_PROMPT_TOKEN_BYTES = 16  # its id, here and in the engine, and its text
_AUDIT_SECONDS = 1
# A grammar may prove too complex, or a mask leave no token, only as it is used.
_CLIENTS_FAULTS = ("the output constraint failed", "the schema or pattern cannot be enforced")


class Generation:
    """One HTTP request in the engine."""

    def __init__(self, job: Job, request_ids: range, streams: bool, arrived: float, body_bytes: int) -> None:
        self.job = job
        self.request_ids = request_ids
        self.streams = streams
        self.shares_scores = job.shares_scores
        self.timing = Timing(arrived, len(request_ids))
        self.unfinished = len(request_ids)
        self.changed: dict[Choice, None] = {}  # in the order of their news
        self.error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        params = job.params
        prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
        self._fixed_bytes = body_bytes + prompt_tokens * (
            _PROMPT_TOKEN_BYTES + _score_bytes(params.prompt_logprobs)
        )
        self._token_bytes = _TOKEN_BYTES + _score_bytes(params.logprobs)
        self.unsent_tokens = 0
        if streams:
            self.most_unsent = bounds.UNREAD_BYTES // self._token_bytes
        else:
            self.most_unsent = bounds.REPLY_ENTRIES // token_entries(params)

    @property
    def held_bytes(self) -> int:
        return self._fixed_bytes + self.unsent_tokens * self._token_bytes

    async def news(self) -> dict[Choice, None]:
        """The choices that have changed: when streaming, as soon as any has; else once all have ended."""
        if self.unfinished and not self.error and not (self.streams and self.changed):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        changed, self.changed = self.changed, {}
        if self.streams and changed:
            self.unsent_tokens = 0
        return changed

    def mark_if_scored(self, choice: Choice, output: Output) -> None:
        """A choice's first chunk has the prompt's scores, so it waits for the choice that computes them."""
        if output.prompt_logprobs is not None:
            siblings = self.job.choices[choice.index : choice.index + self.job.params.n]
            self.changed.update((sibling, None) for sibling in siblings if sibling.started)
        elif choice.prompt.logprobs is not None:
            self.changed[choice] = None

    def overflow(self) -> ApiError:
        if self.streams:
            return ApiError(
                408, f"the client fell behind the stream by the limit of {bounds.UNREAD_BYTES} bytes"
            )
        return too_many_entries("stream it")

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _score_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else 24 + 8 * alternatives  # as `Scores` holds them


class Dispatcher:
    def __init__(self, engine: EngineProcess, model_name: str) -> None:
        self._engine = engine
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._generations: set[Generation] = set()  # also those that are finished, but not yet sent
        self._held_bytes = 0  # as of the last audit, with what has started since
        self._next_id = 0
        self.metrics = Metrics(model_name)
        self.failure: str | None = None  # why no more requests are taken

    async def connect(self) -> None:
        await self._engine.connect(self._on_step, self.fail_all)
        self._audit()

    def _audit(self) -> None:
        """If all requests together hold too much memory, end the one that holds most."""
        self._held_bytes = sum(generation.held_bytes for generation in self._generations)
        if self._held_bytes > bounds.HELD_BYTES:
            self.end(max(self._generations, key=lambda generation: generation.held_bytes), _memory_is_full())
        asyncio.get_running_loop().call_later(_AUDIT_SECONDS, self._audit)

    def check_room(self, sequences: int = 1) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        if len(self._open) + sequences > bounds.OPEN_SEQUENCES:
            message = f"the queue is at its limit of {bounds.OPEN_SEQUENCES} sequences: try again later"
            raise ApiError(429, message, "rate_limit_exceeded")
        if self._held_bytes > bounds.HELD_BYTES:
            raise _memory_is_full()

    def start(
        self, job: Job, grammar: str | None, streams: bool, arrived: float, body_bytes: int
    ) -> Generation:
        """The caller must `end` what it starts."""
        self.check_room(len(job.choices))
        submit = job.submit(self._next_id, client=self._next_id, grammar=grammar)
        self._next_id += len(job.choices)
        self._engine.send(submit)
        generation = Generation(job, submit.request_ids, streams, arrived, body_bytes)
        self._generations.add(generation)
        self._held_bytes += generation.held_bytes
        self._open.update((submit.first_id + choice.index, (generation, choice)) for choice in job.choices)
        return generation

    def end(self, generation: Generation, error: ApiError | None = None) -> None:
        """Abort what is left of it, and pass `error` to whoever waits for it."""
        self._generations.discard(generation)
        if left := [i for i in generation.request_ids if self._open.pop(i, None)]:
            self._engine.send(Abort(left))
            self.metrics.finished["error" if error and error.status >= 500 else "abort"] += len(left)
        if error and not generation.error:
            generation.error = error.fresh()
            generation.changed = {}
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
        if output.finish_reason == "error":
            error = output.error or "the engine failed"
            raise ApiError(400 if error.startswith(_CLIENTS_FAULTS) else 500, error)
        self.metrics.token(generation.timing, choice, output, now)
        choice.add(output)
        generation.unsent_tokens += len(output.token_ids)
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
        if generation.unsent_tokens > generation.most_unsent:
            raise generation.overflow()
        if generation.changed if generation.streams else not generation.unfinished:
            generation.wake()


def _memory_is_full() -> ApiError:
    message = f"open requests hold their limit of {bounds.HELD_BYTES} bytes of memory: try again later"
    return ApiError(429, message, "rate_limit_exceeded")
