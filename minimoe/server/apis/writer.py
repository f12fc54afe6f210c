"""What every dialect's writer does."""

import random
from abc import ABC, abstractmethod

from minimoe.jobs.choice import Choice
from minimoe.jobs.job import Job
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.schema import Object
from minimoe.server.errors import ApiError

_ids = random.Random()  # an id must be unique but opens nothing, so it is not worth a system call


class Writer(ABC):
    """Gives a reply `whole`, or as a stream: `opening`, any `update`s, then `closing` or `failure`."""

    def __init__(self, model: ServedModel, job: Job, streams: bool) -> None:
        self.model = model
        self.job = job
        self.streams = streams

    @abstractmethod
    def whole(self) -> Object: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def update(self, choice: Choice) -> bytes:
        """The events for what `choice` has gathered, which is then cleared."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    def _token_counts(self) -> tuple[int, int, int, int]:
        """Prompt, cached, generated and reasoning tokens. A prompt counts once, whatever `n` is."""
        return (
            sum(len(prompt.ids) for prompt in self.job.prompts),
            sum(prompt.cached_tokens for prompt in self.job.prompts),
            sum(choice.generated for choice in self.job.choices),
            sum(choice.reasoning_tokens for choice in self.job.choices),
        )


def new_id(prefix: str) -> str:
    return prefix + _ids.randbytes(12).hex()
