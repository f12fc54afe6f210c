"""Runs a job and sends its reply, whole or as server-sent events, for as long as the client stays."""

import asyncio

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minimoe.server.dispatch import Dispatcher, Generation
from minimoe.server.errors import ApiError
from minimoe.server.writers.writer import Writer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class Delivery(Response):
    def __init__(self, dispatcher: Dispatcher, writer: Writer, grammar: str | None, arrived: float) -> None:
        super().__init__()
        self._dispatcher, self._writer, self._grammar, self._arrived = dispatcher, writer, grammar, arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._writer
        generation = self._dispatcher.start(writer.job, self._grammar, writer.body.stream, self._arrived)
        writer.choices = generation.choices
        watcher = asyncio.create_task(self._end_on_disconnect(generation, receive))
        try:
            if generation.streams:
                await self._stream(generation, send)
            else:
                await generation.news()
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.end(generation)

    async def _end_on_disconnect(self, generation: Generation, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.end(generation, ApiError(499, "the client has left"))

    async def _whole(self) -> bytes:
        params = self._writer.job.params
        if params.logprobs is None and params.prompt_logprobs is None:
            return orjson.dumps(self._writer.whole())
        return orjson.dumps(await asyncio.to_thread(self._writer.whole))  # may take seconds

    async def _stream(self, generation: Generation, send: Send) -> None:
        writer = self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data = writer.opening()
        try:
            while generation.unfinished or generation.changed:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                data = b"".join(map(writer.update, await generation.news()))
            data += writer.closing()
        except ApiError as error:
            data = writer.failure(error)
        await send({"type": "http.response.body", "body": data})
