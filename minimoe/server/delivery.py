"""Sends a job's reply, whole or as server-sent events, for as long as the client stays."""

import asyncio

from starlette.types import Send

from minimoe.server.apis.writer import Writer
from minimoe.server.dispatch import Dispatcher, Generation
from minimoe.server.errors import ApiError
from minimoe.server.intake import Client

KEEP_ALIVE_SECONDS = 5  # a stream is never silent for twice as long
_PIECE_BYTES = 64 << 10  # of a long reply, between two turns of the event loop
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


async def deliver(
    dispatcher: Dispatcher, generation: Generation, writer: Writer, client: Client, send: Send
) -> None:
    reply = _Reply(generation, writer, send)
    # In a task of its own, each token resumes one frame, not those of all the middleware.
    writing = asyncio.create_task(reply.stream() if writer.streams else reply.whole())
    try:
        while not writing.done() and not client.left.done():
            tasks = [writing, client.left]
            await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            reply.break_silence()
        if writing.done() and (error := writing.result()):
            raise error.fresh()
    finally:
        writing.cancel()
        dispatcher.end(generation)


class _Reply:
    def __init__(self, generation: Generation, writer: Writer, send: Send) -> None:
        self._generation = generation
        self._writer = writer
        self._send = send
        self._silences = 0  # calls of `break_silence` since anything was sent

    def break_silence(self) -> None:
        self._silences += 1
        if self._silences > 1 and self._writer.streams:
            self._generation.wake()

    async def whole(self) -> ApiError | None:
        """Returns the error that is to be sent instead, if any."""
        await self._generation.news()
        if self._generation.error:
            return self._generation.error
        data = self._writer.dumps(self._writer.reply())
        length = [] if self._writer.holes else [(b"content-length", b"%d" % len(data))]
        await self._send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS + length})
        await self._send({"type": "http.response.body", "body": await self._fill_holes(data)})
        return None

    async def stream(self) -> None:
        generation = self._generation
        writer = self._writer
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data = writer.opening()
        while not generation.error and (generation.unfinished or generation.changed):
            if writer.holes:
                data = await self._fill_holes(data)
            if data or self._silences > 1:
                self._silences = 0
                await self._send(
                    {"type": "http.response.body", "body": data or writer.keep_alive, "more_body": True}
                )
            data = writer.updates(await generation.news())
        data += writer.failure(generation.error) if generation.error else writer.closing()
        await self._send({"type": "http.response.body", "body": await self._fill_holes(data)})

    async def _fill_holes(self, data: bytes) -> bytes:
        """Send the data with its long lists, a piece at a time, and return the last piece unsent."""
        piece = bytearray()
        for part in self._writer.expand(data):
            piece += part
            if len(piece) > _PIECE_BYTES:
                await self._send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
                await asyncio.sleep(0)
                piece.clear()
        return bytes(piece)
