"""The engine's process: token ids in, and one message of token ids out for each step that has any.

It is told the model and its options, and answers with the engine's limits or the reason for
having none. It is then told the vocabulary, and starts stepping. If it must stop, it says why.
"""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from minimoe.engine.outputs import Output
from minimoe.jobs.job import Submit
from minimoe.server.process.memory import keep_releasing_memory
from minimoe.server.process.wire import Abort, Frames, frame
from minimoe.text.grammar import GrammarConstraint, Vocabulary

if TYPE_CHECKING:
    from minimoe.engine.engine import Engine

HEARTBEAT_SECONDS = 0.25
_COMPILE_POLL_SECONDS = 0.001


class Worker:
    def __init__(self, link: socket.socket, engine: "Engine", vocabulary: Vocabulary) -> None:
        self._link = link
        self._engine = engine
        self._vocabulary = vocabulary
        self._frames = Frames()
        self._compilers = ThreadPoolExecutor(4)
        self._compiling: dict[int, tuple[Submit, Future[list[GrammarConstraint]]]] = {}  # by request id
        self._refused: list[Output] = []

    def run(self) -> None:
        heartbeat_due = 0.0
        while True:
            if self._wait_for_commands():
                for command in self._frames.feed(_read(self._link)):
                    self._obey(command)
            if self._compiling:
                self._add_compiled()
            outputs, self._refused = self._refused, []
            if self._engine.busy:
                outputs += self._engine.step()
            if outputs or not self._engine.busy or time.monotonic() > heartbeat_due:
                # Plain tuples pickle several times faster than named ones.
                self._link.sendall(frame((list(map(tuple, outputs)), tuple(self._engine.stats()))))
                heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS

    def _wait_for_commands(self) -> bool:
        """Whether any has come, within a heartbeat at most."""
        wait = 0 if self._engine.busy else _COMPILE_POLL_SECONDS if self._compiling else HEARTBEAT_SECONDS
        return bool(select.select([self._link], [], [], wait)[0])

    def _obey(self, command: Submit | Abort) -> None:
        if isinstance(command, Abort):
            for request_id in command.request_ids:
                if waiting := self._compiling.pop(request_id, None):
                    waiting[1].cancel()  # none has begun, so all of its choices are aborted together
                self._engine.abort(request_id)
        elif command.grammar is None:
            for request_id in command.request_ids:
                self._add(command, request_id, None)
        else:
            compiled = self._compilers.submit(self._compile, command.grammar, len(command.request_ids))
            self._compiling |= dict.fromkeys(command.request_ids, (command, compiled))

    def _compile(self, grammar: str, count: int) -> list[GrammarConstraint]:
        first = self._vocabulary.compile(grammar)
        return [first, *(first.copy() for _ in range(count - 1))]

    def _add_compiled(self) -> None:
        for request_id, (submit, compiled) in list(self._compiling.items()):
            if compiled.done():
                del self._compiling[request_id]
                if error := compiled.exception():
                    self._refused.append(Output(request_id, [], "error", error=str(error)))
                else:
                    self._add(submit, request_id, compiled.result().pop())

    def _add(self, submit: Submit, request_id: int, constraint: GrammarConstraint | None) -> None:
        try:
            submit.add_to(self._engine, request_id, constraint)
        except ValueError as error:
            self._refused.append(Output(request_id, [], "error", error=str(error)))


def _read(link: socket.socket) -> bytes:
    if data := link.recv(1 << 18):
        return data
    raise ConnectionError("the server has gone")


def _messages(link: socket.socket) -> Iterator[Any]:
    frames = Frames()
    while True:
        yield from frames.feed(_read(link))


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing is written to this pipe, so it returns when the parent's end closes
    os._exit(0)


def main(link: socket.socket) -> int:
    # A service manager signals every process, but the parent still needs this one to finish requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    messages = _messages(link)
    model, options, log_level = next(messages)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("minimoe").setLevel(log_level)

    from minimoe.engine.engine import Engine  # takes seconds, in which the parent may go

    try:
        engine = Engine(model, options)
    except (ValueError, OSError) as error:
        link.sendall(frame(str(error)))
        return 1
    link.sendall(frame((engine.limits, engine.device.type)))
    tokenizer_json, size = next(messages)
    worker = Worker(link, engine, Vocabulary(tokenizer_json, size, engine.limits))
    keep_releasing_memory()
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step
    try:
        worker.run()
    except ChildProcessError as error:  # another rank of a split model has failed
        link.sendall(frame(str(error)))
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
    except ConnectionError:
        os._exit(0)
