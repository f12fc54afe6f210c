"""What the HTTP process and the engine's process say to each other, over a private socket.

Each message is a pickle after its length. `multiprocessing.connection` frames them so too, but its
calls block: the event loop would wait for a step to end whenever the socket is full.
"""

import pickle
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class Abort(NamedTuple):
    request_ids: list[int]


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(8) + data


class Frames:
    """Cuts a byte stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        messages = []
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
            messages.append(pickle.loads(buffer[8:end]))
            del buffer[:end]
        return messages

    def read(self, link: socket.socket) -> Iterator[Any]:
        """Wait for each message, until the other side has gone."""
        with suppress(ConnectionError):
            while data := link.recv(1 << 18):
                yield from self.feed(data)
