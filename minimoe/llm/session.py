"""An engine in the caller's process, stepped by whoever is waiting for tokens."""

import gc
import logging
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minimoe.checkpoint.files import resolve
from minimoe.engine.options import EngineOptions
from minimoe.llm.choice import Choice
from minimoe.llm.jobs import Job, JobFactory
from minimoe.llm.results import CompletionOutput, RequestOutput
from minimoe.text.defaults import sampling_defaults
from minimoe.text.tokenizer import Tokenizer

_log = logging.getLogger("minimoe")


def show_notes() -> None:
    """Let start-up notes reach stderr, unless the program has its own plans for them."""
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())


class Session:
    """Any number of calls, streams and threads share the engine, and their requests are batched."""

    def __init__(self, model: str, options: EngineOptions, with_tokenizer: bool = True) -> None:
        show_notes()
        folder = resolve(model, weights=False)  # what is quick to fail comes before the weights
        self.defaults = sampling_defaults(folder)
        from minimoe.engine.engine import Engine  # imports torch
        from minimoe.models.loader import check_config

        check_config(folder)  # or transformers would trip over it, and blame the tokenizer
        tokenizer = Tokenizer(folder) if with_tokenizer else None
        self._engine = Engine(model, options)
        self.jobs = JobFactory(tokenizer, self._engine.limits)
        self._running: dict[int, Choice] = {}
        self._abandoned: list[int] = []
        self._lock, self._turnstile = threading.Lock(), threading.RLock()
        self._closed = False

    def run(self, jobs: Sequence[Job], progress: bool) -> Generator[RequestOutput, None, None]:
        """Each job's result, in order, as soon as it is complete."""
        with _progress_bar(jobs if progress else ()), self._started(jobs):
            for job in jobs:
                for choice in job.choices:
                    while choice.finish_reason is None:
                        self._step()
                yield job.result()

    def stream(self, job: Job) -> Generator[CompletionOutput, None, None]:
        """What each step adds to the job's choices."""
        with self._started([job]):
            choices = job.choices
            while choices:
                if not any(choice.token_ids or choice.finish_reason for choice in choices):
                    self._step()
                with self._exclusive():
                    pieces = [choice.take() for choice in choices if choice.token_ids or choice.finish_reason]
                    choices = [choice for choice in choices if choice.finish_reason is None]
                yield from pieces

    def close(self) -> None:
        with self._exclusive():
            if not self._closed:
                self._closed = True
                self._running.clear()
                self._engine.close()

    @contextmanager
    def _started(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Queue the jobs. However the caller leaves, abort what is unfinished."""
        try:
            with self._exclusive():
                self._check_open()
                for job in jobs:
                    for choice in job.choices:
                        self._running[choice.request_id] = choice
                        self._engine.add(
                            choice.request_id,
                            job.prompt_ids,
                            choice.params,
                            choice=choice.index,
                            constraint=choice.constraint,
                        )
            yield
        finally:
            # The garbage collector may close a stream in the middle of a step, so this cannot wait for
            # the lock. Its holder does the aborts.
            self._abandoned += [c.request_id for job in jobs for c in job.choices if not c.finish_reason]
            if self._abandoned and not self._lock.locked():
                with self._exclusive():
                    pass

    def _step(self) -> None:
        with self._exclusive():
            self._check_open()
            running = self._running
            for output in self._engine.step() if running else ():
                choice = running[output.request_id]
                if choice.ids_only and output.finish_reason is None:
                    choice.token_ids += output.token_ids
                    continue
                choice.add(output)
                if choice.finish_reason:
                    del running[output.request_id]
                    if output.finish_reason is None:  # a stop string
                        self._engine.abort(output.request_id)
                    if output.error:
                        _log.warning("A request failed: %s", output.error)
                    if choice.on_finish:
                        choice.on_finish()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """The engine, for this thread alone and undisturbed."""
        with _undisturbed():
            with self._turnstile:  # or a thread that steps in a loop would starve the others
                self._lock.acquire()
            try:
                yield
                while self._abandoned:
                    if self._running.pop(request_id := self._abandoned.pop(), None):
                        self._engine.abort(request_id)
            finally:
                self._lock.release()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this LLM is closed")


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off Ctrl-C, which would leave a step half done, and the garbage collector.

    A second Ctrl-C gets through at once. A step's outputs are gone by its end, but there are enough of
    them to set off collections of the whole heap.
    """
    interrupts: list[Any] = []
    handler = (
        signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )

    def put_off(*interrupt: Any) -> None:
        if interrupts and callable(handler):
            handler(*interrupts.pop())
        else:
            interrupts.append(interrupt)

    if callable(handler):
        signal.signal(signal.SIGINT, put_off)
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if interrupts:
                handler(*interrupts.pop())


@contextmanager
def _progress_bar(jobs: Sequence[Job]) -> Iterator[None]:
    if not jobs:
        yield
        return
    from tqdm import tqdm

    choices = [choice for job in jobs for choice in job.choices]
    with tqdm(total=len(choices), desc="Generating", unit="answer", dynamic_ncols=True) as bar:
        for choice in choices:
            choice.on_finish = bar.update
        yield
