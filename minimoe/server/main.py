"""Starts and stops the server."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from minimoe import __version__
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import check_integer, check_number
from minimoe.jobs.source import ModelSource
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel
from minimoe.server.app import create_app
from minimoe.server.connection import Connection
from minimoe.server.dispatch import Dispatcher
from minimoe.server.process.link import EngineProcess
from minimoe.server.process.memory import keep_releasing_memory

log = logging.getLogger("minimoe")

_FAREWELL_SECONDS = 1  # for failed requests' last words to be sent
_THROUGHPUT_TICKS = 100  # of uvicorn's, which are a tenth of a second each


def serve(
    source: ModelSource,
    options: EngineOptions,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: Sequence[str] | None = None,
    api_key: str | Sequence[str] | None = None,
    public_metrics: bool = False,
    allowed_origins: Sequence[str] = (),
    shutdown_timeout: float = 30.0,
    engine_timeout: float | None = None,
    disable_log_requests: bool = False,
    disable_log_stats: bool = False,
) -> int:
    """Serve until a signal or the engine's failure, and return the exit status.

    A failure to start raises `ValueError` or `OSError`.
    """
    check_integer("the port", port, 0, 65535)
    check_number("the shutdown timeout", shutdown_timeout, 0)
    if engine_timeout is not None:
        check_number("the engine timeout", engine_timeout, 0, above=True)
    keys = [api_key] if isinstance(api_key, str) else api_key or ()
    if any(not key or key != key.strip() for key in keys):
        raise ValueError("the API key is empty, or has white space around it")
    names = served_model_name or [source.model]
    log.info("minimoe %s", __version__)
    with _bind(host, port) as listener:  # first, so that a taken port costs no wait for the model
        address, port = listener.getsockname()[:2]
        if not keys and not ipaddress.ip_address(address).is_loopback:
            log.warning("Warning: with no API key, anyone who can reach %s can use this server", address)
        # Prompts are tokenised one at a time, which a hop to the library's own threads only delays.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        defaults = source.sampling_defaults()
        with closing(EngineProcess(source.for_engine(options), options, engine_timeout)) as engine:
            source.check(options)  # imports torch, while the engine starts
            tokenizer = source.load_tokenizer()
            limits = engine.wait_until_ready(tokenizer)
            served = ServedModel(names, tokenizer, limits, defaults, source.default_chat_template_kwargs)
            dispatcher = Dispatcher(engine, served.name)
            app = create_app(
                served, dispatcher, keys, allowed_origins, public_metrics, not disable_log_requests
            )
            server = Server(app, dispatcher, shutdown_timeout, not disable_log_stats)
            _raise_file_limit()
            keep_releasing_memory()
            gc.freeze()  # or a full collection would pause every stream to walk the libraries
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            server.greeting = f"Serving {served.name} at {url}"
            server.run([listener])
    if engine.failure:
        log.error("Error: %s", engine.failure)
    return 1 if engine.failure else 0


class Server(uvicorn.Server):
    """Gives open requests until a deadline when it is told to stop, and stops when the engine fails."""

    def __init__(
        self, app: ASGIApp, dispatcher: Dispatcher, shutdown_timeout: float, logs_stats: bool
    ) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",  # uvloop accepts one connection a turn, and under load a turn is a whole step
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=bounds.IDLE_SECONDS,
        )
        super().__init__(config)
        self._dispatcher = dispatcher
        self._shutdown_timeout = shutdown_timeout
        self._logs_stats = logs_stats
        self.greeting: str | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._dispatcher.connect()
        await super().startup(sockets)
        if self.greeting:
            log.info("%s", self.greeting)

    async def on_tick(self, counter: int) -> bool:
        if self._dispatcher.failure:
            self._shutdown_timeout = 0
            await asyncio.sleep(_FAREWELL_SECONDS)  # /health names the cause meanwhile
            return True
        due = self._logs_stats and counter % _THROUGHPUT_TICKS == 0
        if due and (line := self._dispatcher.metrics.throughput()):
            log.info("%s", line)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, does not raise the signal again afterwards. A second Ctrl-C ends the wait."""
        if self.should_exit and sig == signal.SIGINT:
            self._shutdown_timeout = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests(self) -> None:
        """At the deadline, fail what is open. Then drop the clients that do not read even that."""
        start = time.monotonic()
        while time.monotonic() - start < self._shutdown_timeout:
            await asyncio.sleep(0.05)
        self._dispatcher.fail_all(self._dispatcher.failure or "the server is shutting down")
        await asyncio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)  # IPv4, if the name has both kinds of address
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def _raise_file_limit() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
