"""Reads request bodies within their bounds, and keeps slow work on them off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel
from starlette.types import Receive, Scope

from minimoe.server import bounds
from minimoe.server.errors import ApiError, bad_request

Body = TypeVar("Body", bound=BaseModel)
T = TypeVar("T")

_SMALL_BYTES = 2 << 10  # handled in less time than a hop to a thread and back takes under load
_HUGE_BYTES = 1 << 20  # tokenised one at a time: each takes a hundred times its size in memory


class Intake:
    """Each kind of slow work has its own threads, so that it holds up no other kind."""

    def __init__(self) -> None:
        self._prompts = ThreadPoolExecutor(4, "prompts")
        self._huge_prompts = ThreadPoolExecutor(1, "huge-prompts")
        self._grammars = ThreadPoolExecutor(4, "grammars")
        self._held_bytes = 0

    async def read(
        self, scope: Scope, receive: Receive, schema: type[Body], prepare: Callable[[Body], T]
    ) -> T:
        """`prepare` of the request's body. Its `ValueError` is a 400."""
        _check_headers(dict(scope["headers"]))
        data = bytearray()
        try:
            await self._receive(receive, data)
            threads = self._prompts if len(data) < _HUGE_BYTES else self._huge_prompts
            pool = threads if len(data) > _SMALL_BYTES else None
            return await _run(pool, lambda: prepare(schema.model_validate(_parse(data))))
        finally:
            self._held_bytes -= len(data)

    async def build_grammar(self, build: Callable[[], str]) -> str:
        return await _run(self._grammars, build)

    async def _receive(self, receive: Receive, data: bytearray) -> None:
        try:
            async with asyncio.timeout(bounds.BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    data += (chunk := message.get("body", b""))
                    self._held_bytes += len(chunk)
                    _check_size(len(data))
                    if self._held_bytes > bounds.HELD_BYTES:
                        raise ApiError(429, "too many large requests are waiting: try again later")
                    if not message.get("more_body"):
                        return
        except TimeoutError:
            raise ApiError(408, f"the body took over {bounds.BODY_SECONDS} seconds to arrive") from None
        raise ApiError(400, "the body was cut short")


async def _run(pool: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, work) if pool else work()
    except ValueError as error:
        raise bad_request(error) from None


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


def _parse(data: bytearray) -> dict[str, Any]:
    try:
        body = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if data.count(b"{") + data.count(b"[") <= bounds.NESTING:  # too few to be worth the walk
        return body
    level: list[Any] = [body]
    for _ in range(bounds.NESTING):
        values = (value for node in level for value in (node.values() if type(node) is dict else node))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return body
    raise ValueError(f"the body is nested deeper than the limit of {bounds.NESTING} levels")
