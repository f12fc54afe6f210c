"""The order in which prompts are computed: fair queueing between clients, and arrival within each.

A clock counts the prompt tokens that each client would have had if all shared every step equally. A prompt
is due when it would then be done, and the earliest goes first. So a short one passes a long one, and the
rest of a long list. Whatever passes moves the clock on, so nothing starves.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from minimoe.engine.scheduling.request import Request


@dataclass(slots=True)
class _Line:
    start: float  # when the client's earlier prompts are done
    due: float  # when its first one here is expected to be
    requests: OrderedDict[int, Request] = field(default_factory=OrderedDict)


class Waiting:
    def __init__(self) -> None:
        self.lines: dict[Hashable, _Line] = {}  # by client; none is empty
        self._clock = 0.0

    def __len__(self) -> int:
        return sum(len(line.requests) for line in self.lines.values())

    def add(self, request: Request, tokens: int) -> None:
        """Put a request last in its client's line. If it opens the line, it has `tokens` to compute."""
        if request.client not in self.lines:
            self.lines[request.client] = _Line(self._clock, self._clock + tokens)
        self.lines[request.client].requests[request.id] = request

    def put_back(self, request: Request) -> None:
        """Put a request that has had its turn first in its client's line."""
        self.add(request, 0)
        line = self.lines[request.client]
        line.requests.move_to_end(request.id, last=False)
        line.due = line.start

    def let_pass(self, client: Hashable, other: Hashable) -> None:
        self.lines[client].due = max(self.lines[client].due, self.lines[other].due + 1)

    def first(self) -> Request:
        line = min(self.lines.values(), key=attrgetter("due"))
        request = next(iter(line.requests.values()))
        request.due = line.due
        return request

    def take(self, request: Request, tokens: int) -> None:
        """Remove a request that has `tokens` to compute. The next in its line is guessed to have as many."""
        line = self.lines[request.client]
        request.due = line.start = line.start + tokens
        line.due = line.start + tokens
        self.discard(request)

    def discard(self, request: Request) -> None:
        if line := self.lines.get(request.client):
            line.requests.pop(request.id, None)
            if not line.requests:
                del self.lines[request.client]

    def tick(self, tokens: int, served: Collection[Hashable]) -> None:
        """Count a step's prompt tokens, which went to the `served` clients."""
        self._clock += tokens / (len(self.lines) + sum(client not in self.lines for client in served))
