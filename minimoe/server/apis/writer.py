"""What every dialect's writer does."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable

import orjson

from minimoe.engine.params import SamplingParams
from minimoe.jobs.choice import Choice
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.encoder import Encoder
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.schema import Object
from minimoe.server.errors import ApiError

_ids = random.Random()  # an id must be unique but opens nothing, so it is not worth a system call


class Writer(Encoder, ABC):
    """Gives a `reply` at once, or as a stream: `opening`, any `updates`, then `closing` or `failure`.

    Whatever they give may have holes to `expand`.
    """

    keep_alive = b": keep-alive\n\n"

    def __init__(self, model: ServedModel, job: Job, streams: bool) -> None:
        super().__init__()
        self.model = model
        self.job = job
        self.streams = streams

    @abstractmethod
    def reply(self) -> Object: ...

    def whole(self) -> Object:
        """The reply with its long lists filled in."""
        return orjson.loads(b"".join(self.expand(self.dumps(self.reply()))))

    def opening(self) -> bytes:
        return b""

    def updates(self, choices: Iterable[Choice]) -> bytes:
        events = []
        for choice in choices:
            events.append(self._events(choice))
            choice.clear()
        return b"".join(events)

    @abstractmethod
    def _events(self, choice: Choice) -> bytes:
        """For what `choice` has gathered since it was last cleared."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


def token_entries(params: SamplingParams) -> int:
    """What one generated token counts towards `bounds.REPLY_ENTRIES`: itself, its logprob and the others."""
    return 1 if params.logprobs is None else 2 + params.logprobs


def too_many_entries(hint: str) -> ApiError:
    return ApiError(400, f"the reply is over the limit of {bounds.REPLY_ENTRIES} tokens and logprobs: {hint}")


def new_id(prefix: str) -> str:
    return prefix + _ids.randbytes(12).hex()
