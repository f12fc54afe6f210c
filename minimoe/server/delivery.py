"""Runs a job and sends its reply, whole or as server-sent events, for as long as the client stays."""

import asyncio

import orjson
from starlette.responses import Response
from starlette.types import Receive, Send

from minimoe.server.apis.writer import Writer
from minimoe.server.dispatch import Dispatcher, Generation
from minimoe.server.errors import ApiError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


async def deliver(
    dispatcher: Dispatcher, generation: Generation, writer: Writer, receive: Receive, send: Send
) -> None:
    watcher = asyncio.create_task(_end_on_disconnect(dispatcher, generation, receive))
    try:
        if generation.streams:
            # In a task of its own, each token resumes one frame, not those of all the middleware.
            await asyncio.create_task(_stream(writer, generation, send))
        else:
            await generation.news()
            await Response(await _whole(writer), media_type="application/json")(
                {"type": "http"}, receive, send
            )
    finally:
        watcher.cancel()
        dispatcher.end(generation)


async def _end_on_disconnect(dispatcher: Dispatcher, generation: Generation, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    dispatcher.end(generation, ApiError(499, "the client has left"))


async def _whole(writer: Writer) -> bytes:
    params = writer.job.params
    if params.logprobs is None and params.prompt_logprobs is None:
        return orjson.dumps(writer.whole())
    return orjson.dumps(await asyncio.to_thread(writer.whole))  # may take seconds


async def _stream(writer: Writer, generation: Generation, send: Send) -> None:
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
