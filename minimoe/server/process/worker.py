"""The engine's process: token ids in, and one message of token ids out for each step that has any.

It is told the model and its options, and answers with the engine's limits or the reason for
having none. It is then told the vocabulary, and starts stepping. If it must stop, it says why.
"""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from minimoe.checkpoint.files import resolve
from minimoe.engine.head_start import head_start
from minimoe.engine.outputs import Output
from minimoe.jobs.job import Submit
from minimoe.server.process.memory import keep_releasing_memory
from minimoe.server.process.wire import Abort, Frames, frame
from minimoe.text.grammar import GrammarConstraint, Vocabulary

if TYPE_CHECKING:
    from minimoe.engine.engine import Engine

HEARTBEAT_SECONDS = 0.25


class Worker:
    """Its inbox brings commands, and each request's constraint once that is compiled."""

    def __init__(self, engine: "Engine", inbox: SimpleQueue[Any], vocabulary: Vocabulary) -> None:
        self._engine = engine
        self._inbox = inbox
        self._vocabulary = vocabulary
        self._compilers = ThreadPoolExecutor(4)
        self._compiling: dict[int, tuple[Submit, Future[list[GrammarConstraint]]]] = {}  # by request id
        self._outputs: list[Output] = []

    def run(self, link: socket.socket) -> None:
        heartbeat_due = 0.0
        while True:
            with suppress(Empty):
                self._obey(self._inbox.get(not self._engine.busy, HEARTBEAT_SECONDS))
                for _ in range(self._inbox.qsize()):
                    self._obey(self._inbox.get())
            if self._engine.busy:
                self._outputs += self._engine.step()
            if self._outputs or not self._engine.busy or time.monotonic() > heartbeat_due:
                # Plain tuples pickle several times faster than named ones.
                link.sendall(frame((list(map(tuple, self._outputs)), tuple(self._engine.stats()))))
                self._outputs = []
                heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS

    def _obey(self, command: Submit | Abort | range) -> None:
        if isinstance(command, range):  # these requests' grammar is compiled
            for request_id in command:
                if waiting := self._compiling.pop(request_id, None):
                    self._add(request_id, *waiting)
        elif isinstance(command, Abort):
            for request_id in command.request_ids:
                if waiting := self._compiling.pop(request_id, None):
                    waiting[1].cancel()  # none has begun, so all of its choices are aborted together
                self._engine.abort(request_id)
        elif command.grammar is None:
            for request_id in command.request_ids:
                self._add(request_id, command)
        else:
            ids = command.request_ids
            compiled = self._compilers.submit(self._compile, command.grammar, len(ids))
            self._compiling |= dict.fromkeys(ids, (command, compiled))
            compiled.add_done_callback(lambda _: self._inbox.put(ids))

    def _compile(self, grammar: str, count: int) -> list[GrammarConstraint]:
        first = self._vocabulary.compile(grammar)
        return [first, *(first.copy() for _ in range(count - 1))]

    def _add(self, request_id: int, submit: Submit, compiled: Future[Any] | None = None) -> None:
        if not (error := compiled and compiled.exception()):
            try:
                return submit.add_to(self._engine, request_id, compiled.result().pop() if compiled else None)
            except ValueError as refusal:
                error = refusal
        self._outputs.append(Output(request_id, [], "error", error=str(error)))


def _listen(link: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """On a thread, so that the process ends with the server, also during a step or while the model loads."""
    try:
        for message in Frames().read(link):
            inbox.put(message)
    finally:
        os._exit(0)


def main(link: socket.socket) -> int:
    # A service manager signals every process, but the parent still needs this one to finish requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(link, inbox), daemon=True).start()
    model, options, log_level = inbox.get()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("minimoe").setLevel(log_level)

    try:
        with head_start(resolve(model, weights=False), options) as imported:
            from minimoe.engine.engine import Engine  # takes seconds, in which the parent may go

            imported()
            engine = Engine(model, options)
    except (ValueError, OSError) as error:
        link.sendall(frame(str(error)))
        return 1
    link.sendall(frame((engine.limits, engine.device.type)))
    tokenizer_json, size = inbox.get()
    worker = Worker(engine, inbox, Vocabulary(tokenizer_json, size, engine.limits))
    keep_releasing_memory()
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step
    try:
        worker.run(link)
    except ChildProcessError as error:  # another rank of a split model has failed
        link.sendall(frame(str(error)))
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
    except ConnectionError:
        os._exit(0)
