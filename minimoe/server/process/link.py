"""The engine's process, as the HTTP process holds it."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from minimoe.engine.limits import Limits
from minimoe.engine.options import EngineOptions
from minimoe.engine.outputs import Output, Stats
from minimoe.jobs.job import Submit
from minimoe.server.process.wire import Abort, Frames, frame
from minimoe.text.tokenizer import Tokenizer

_STEP_TIMEOUTS = {"cuda": 60.0, "cpu": 600.0}  # seconds
_TICK_SECONDS = 0.25


class EngineProcess(asyncio.Protocol):
    """It starts loading at once, and dies with this one. From `connect` on, calls are on the event loop."""

    def __init__(self, model: str, options: EngineOptions, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._frames = Frames()
        self._silence = 0.0
        self._over = False
        self.failure: str | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "minimoe.server.process.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # out of the reach of Ctrl-C
            )
        self._socket.sendall(frame((model, options, logging.getLogger("minimoe").getEffectiveLevel())))

    def wait_until_ready(self, tokenizer: Tokenizer) -> Limits:
        answer = self._next_message()
        if isinstance(answer, str):
            raise ChildProcessError(answer)
        limits, device = answer
        self._timeout = self._timeout or _STEP_TIMEOUTS[device]
        self._socket.sendall(frame((tokenizer.backend.to_str(), tokenizer.backend.get_vocab_size())))
        self._next_message()  # the first heartbeat
        return limits

    def _next_message(self) -> Any:
        for message in self._frames.read(self._socket):
            return message
        raise ChildProcessError(f"the engine ended during start-up, with status {self._child.wait()}")

    async def connect(
        self, on_step: Callable[[Sequence[Output], Stats], None], on_failure: Callable[[str], None]
    ) -> None:
        self._on_step = on_step
        self._on_failure = on_failure
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=self._socket
        )
        self._watch()

    def send(self, command: Submit | Abort) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    def data_received(self, data: bytes) -> None:
        self._silence = 0.0
        for message in self._frames.feed(data):
            if isinstance(message, str):
                return self._fail(message)
            outputs, stats = message
            self._on_step(list(map(Output._make, outputs)), Stats._make(stats))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the engine's process has died")

    def _watch(self) -> None:
        # Counting ticks, not the clock, keeps a pause of this process from looking like the engine's.
        self._silence += _TICK_SECONDS
        if self._timeout and self._silence > self._timeout + _TICK_SECONDS:
            self._fail(f"the engine has not answered for {self._timeout:g} seconds")
        elif not self._over:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._watch)

    def _fail(self, reason: str) -> None:
        if not self._over:
            self._over = True
            self.failure = reason
            self._child.kill()
            self._on_failure(reason)

    def close(self) -> None:
        """End the process, which holds nothing that needs saving."""
        self._over = True
        self._child.kill()
        self._child.wait()
