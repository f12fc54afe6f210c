"""What the HTTP process and the engine's process say to each other, over a private socket.

Commands and outputs cross it as plain tuples, which pickle several times faster than classes.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from minimoe.engine.outputs import Output, Stats
from minimoe.engine.params import SamplingParams


class Submit(NamedTuple):
    """Choice `j` of prompt `i` has the request id `first_id + i * params.n + j`."""

    first_id: int
    prompts: list[list[int]]
    params: SamplingParams
    grammar: str | None


class Abort(NamedTuple):
    request_ids: list[int]


class EngineLink(Protocol):
    """An engine as the app sees it. Every call, either way, is made on the event loop."""

    async def connect(
        self, on_step: Callable[[Sequence[Output], Stats], None], on_failure: Callable[[str], None]
    ) -> None: ...

    def send(self, command: Submit | Abort) -> None: ...


def pack(command: Submit | Abort) -> tuple[Any, ...]:
    if isinstance(command, Abort):
        return tuple(command)
    return command.first_id, command.prompts, vars(command.params), command.grammar


def unpack(message: tuple[Any, ...]) -> Submit | Abort:
    if len(message) == len(Abort._fields):
        return Abort(*message)
    first_id, prompts, fields, grammar = message
    params = object.__new__(SamplingParams)  # the sender has checked them
    vars(params).update(fields)
    return Submit(first_id, prompts, params, grammar)


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(8) + data


class Frames:
    """Cuts a byte stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
            messages.append(pickle.loads(buffer[8:end]))
            del buffer[:end]
        return messages
