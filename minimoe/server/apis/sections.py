"""A reply as a list of sections, each a thought, a text or a call: the form of Responses and of Messages."""

from abc import abstractmethod
from itertools import groupby
from operator import itemgetter

from minimoe.jobs.choice import Choice
from minimoe.server.apis.schema import Object
from minimoe.server.apis.writer import Writer
from minimoe.text.replies import Kind


class SectionWriter(Writer):
    """A whole reply is the last state of the stream that would have been sent."""

    _kind: Kind | None = None  # of the open section's pieces
    _texts: list[str]  # that it has so far

    def reply(self) -> Object:
        self._events(self.job.choices[0])
        return self._finished()

    def _events(self, choice: Choice) -> bytes:
        events = []
        for kind, run in groupby(choice.pieces, itemgetter(0)):
            texts = [text for _, text in run]
            if kind == "call":
                events += [self._next_section("arguments", name) for name in texts]
                continue
            if kind != self._kind:
                events.append(self._next_section(kind))
            self._texts += texts
            events.append(self._delta("".join(texts)))
        if choice.finish_reason:
            if self._kind is None:
                events.append(self._next_section("content"))
            events.append(self._close("".join(self._texts), last=True))
        return b"".join(events)

    def _next_section(self, kind: Kind, name: str = "") -> bytes:
        closed = self._close("".join(self._texts), last=False) if self._kind else b""
        self._kind = kind
        self._texts = []
        return closed + self._open(name)

    def _event(self, name: str, /, **fields: object) -> bytes:
        """A named event, if this is a stream."""
        if not self.streams:
            return b""
        return b"event: %b\ndata: %b\n\n" % (name.encode(), self.dumps({"type": name, **fields}))

    @abstractmethod
    def _open(self, name: str) -> bytes:
        """The events that open a section of `_kind`. A call's has the `name` of its tool."""

    @abstractmethod
    def _delta(self, text: str) -> bytes: ...

    @abstractmethod
    def _close(self, text: str, last: bool) -> bytes: ...

    @abstractmethod
    def _finished(self) -> Object: ...
