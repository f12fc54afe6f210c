"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from minimoe.server import bounds
from minimoe.server.errors import ApiError


class Connection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _in_head = True
    _room = 0  # how many more bytes may come before a head ends or a body goes on

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._room = bounds.HEAD_BYTES
        self._set_timer()
        if len(self.connections) > bounds.CONNECTIONS:
            self._refuse(429, f"the server is at its limit of {bounds.CONNECTIONS} connections")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            part = data[: self._room]
            data = data[len(part) :]
            self._room -= len(part)
            super().data_received(part)
            if self._room == 0:
                self._refuse(431, f"the headers are over the limit of {bounds.HEAD_BYTES} bytes")
            elif len(self.pipeline) > bounds.PIPELINED:
                self.transport.abort()  # no refusal can be sent ahead of the earlier requests' replies

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._in_head:
            self._in_head = True
            self._set_timer()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_head = False
        self._room = bounds.HEAD_BYTES
        self._set_timer()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._room = bounds.HEAD_BYTES

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._set_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_timer()

    def _set_timer(self) -> None:
        """Give the client a deadline, if the next move is its own. uvicorn's is put off by any byte."""
        if self._timer:
            self._timer.cancel()
        if self.flow.write_paused:
            self._timer = self.loop.call_later(bounds.UNREAD_SECONDS, self.transport.abort)
        elif self.cycle and not self.cycle.response_complete:
            self._timer = None
        elif self._in_head:
            self._timer = self.loop.call_later(bounds.HEAD_SECONDS, self._head_is_late)
        else:
            self._timer = self.loop.call_later(bounds.IDLE_SECONDS, self.transport.abort)

    def _head_is_late(self) -> None:
        if self.scope:  # else nothing has come, and a client may yet take a refusal for its answer
            self._refuse(408, f"the headers took over {bounds.HEAD_SECONDS} seconds to arrive")
        self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        body = ApiError(status, message).response("").body
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        self.transport.write(
            f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body
        )
        self.transport.close()
