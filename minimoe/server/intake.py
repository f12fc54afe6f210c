"""Reads request bodies within their bounds, and keeps slow work on them off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from typing import Any, TypeVar

from starlette.types import Receive, Scope

from minimoe.server import bounds, json_body
from minimoe.server.apis.model import CLIENT_HAS_LEFT
from minimoe.server.apis.schema import Object
from minimoe.server.errors import ApiError, bad_request

T = TypeVar("T")

_SMALL_BYTES = 2 << 10  # handled in less time than a hop to a thread and back takes under load
_HUGE_WEIGHT = 1 << 20  # from here on, preparing a request may take seconds and a hundred times its size


class Client:
    """The sender of one request."""

    def __init__(self, receive: Receive) -> None:
        self.receive = receive
        self.weight = 0  # of its body

    @cached_property
    def left(self) -> "asyncio.Task[None]":
        """Done once it has gone, or the reply is complete. Ask only after the body is read."""
        return asyncio.create_task(self._wait())

    async def _wait(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass


class Intake:
    """Each kind of slow work has its own threads, so that it holds up no other kind."""

    def __init__(self) -> None:
        self._prompts = ThreadPoolExecutor(4, "prompts")
        self._huge_prompts = ThreadPoolExecutor(2, "huge-prompts")
        self._grammars = ThreadPoolExecutor(4, "grammars")
        self._arriving_bytes = 0

    async def read(self, scope: Scope, client: Client, prepare: Callable[[Object], T]) -> T:
        """`prepare` of the request's body. Its `ValueError` is a 400."""
        _check_headers(dict(scope["headers"]))
        data = bytearray()
        try:
            await self._receive(client.receive, data)
            client.weight = json_body.weight(data)
            if len(data) <= _SMALL_BYTES:
                return _result(_attempt(lambda: prepare(json_body.parse(data))))
            pool = self._prompts if client.weight < _HUGE_WEIGHT else self._huge_prompts
            return await _run(pool, client, lambda: prepare(json_body.parse(data)))
        finally:
            self._arriving_bytes -= len(data)

    async def build_grammar(self, client: Client, build: Callable[[], str]) -> str:
        self._arriving_bytes += client.weight
        try:
            return await _run(self._grammars, client, build)
        finally:
            self._arriving_bytes -= client.weight

    async def _receive(self, receive: Receive, data: bytearray) -> None:
        try:
            async with asyncio.timeout(bounds.BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    data += (chunk := message.get("body", b""))
                    self._arriving_bytes += len(chunk)
                    _check_size(len(data))
                    if self._arriving_bytes > bounds.ARRIVING_BYTES:
                        limit = f"the limit of {bounds.ARRIVING_BYTES} bytes"
                        raise ApiError(429, f"the bodies that are waiting are at {limit}: try again later")
                    if not message.get("more_body"):
                        return
        except TimeoutError:
            raise ApiError(408, f"the body took over {bounds.BODY_SECONDS} seconds to arrive") from None
        raise ApiError(400, "the body was cut short")


async def _run(pool: ThreadPoolExecutor, client: Client, work: Callable[[], T]) -> T:
    """Work that has not begun when its client leaves is dropped."""
    context = copy_context()
    context.run(CLIENT_HAS_LEFT.set, client.left.done)
    outcome = asyncio.wrap_future(pool.submit(context.run, _attempt, work))
    awaited: list[asyncio.Future[Any]] = [outcome, client.left]
    await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    if client.left.done():
        outcome.cancel()
        raise ApiError(499, "the client has left")
    return _result(outcome.result())


def _attempt(work: Callable[[], T]) -> T | ApiError:
    """A refusal is returned: raised through a future, it would keep all that `work` built in a cycle."""
    try:
        return work()
    except ValueError as error:
        return bad_request(error)
    except ApiError as error:
        return error.fresh()


def _result(outcome: T | ApiError) -> T:
    if isinstance(outcome, ApiError):
        raise outcome.fresh()
    return outcome


def _check_headers(headers: dict[bytes, bytes]) -> None:
    # Any web page can post the other types to a local server without asking.
    if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
        raise ApiError(415, "send the body with the header Content-Type: application/json")
    if headers.get(b"content-encoding", b"identity") != b"identity":
        raise ApiError(415, "compressed bodies are not supported")
    _check_size(int(headers.get(b"content-length", 0)))


def _check_size(size: int) -> None:
    if size > bounds.BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {bounds.BODY_BYTES} bytes")
