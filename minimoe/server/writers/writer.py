"""What the three routes' writers share."""

import random
import time
from abc import ABC, abstractmethod

import orjson

from minimoe.server.choice import Choice
from minimoe.server.errors import ApiError
from minimoe.server.jobs import Job, ServedModel
from minimoe.server.schemas import Object, Sampled
from minimoe.server.writers.logprobs import prompt_logprobs

_DONE = b"data: [DONE]\n\n"
_ids = random.Random()  # an id must be unique but opens nothing, so it is not worth a system call


class Writer(ABC):
    """Gives a reply `whole`, or as a stream: `opening`, any `update`s, then `closing` or `failure`."""

    def __init__(self, model: ServedModel, body: Sampled, job: Job) -> None:
        self.model, self.body, self.job = model, body, job
        self.choices: list[Choice] = []
        self._has_extras = body.return_token_ids or not body.detokenize or body.prompt_logprobs is not None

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
        firsts = self.choices[:: self.job.params.n]
        return (
            sum(len(choice.prompt_ids) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.generated for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def _extras(self, choice: Choice, first: bool) -> Object:
        """The fields that vLLM adds to OpenAI's."""
        fields: Object = {}
        if self.body.return_token_ids or not self.body.detokenize:
            fields["token_ids"] = choice.token_ids
            if first:
                fields["prompt_token_ids"] = choice.prompt_ids
        if self.body.prompt_logprobs is not None and choice.prompt_logprobs:
            fields["prompt_logprobs"] = prompt_logprobs(self.model.tokenizer, choice.prompt_logprobs)
        return fields


class ChoicesWriter(Writer):
    """Completions and chat: a list of choices, streamed as chunks of the same shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, body: Sampled, job: Job) -> None:
        super().__init__(model, body, job)
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model.name}
        self._chunk_head = b"data: " + orjson.dumps(self._head | {"object": self.chunk_object})[:-1]
        self._begun: set[Choice] = set()

    @abstractmethod
    def _whole_entry(self, choice: Choice) -> Object: ...

    def whole(self) -> Object:
        entries = [self._whole_entry(choice) | self._extras(choice, first=True) for choice in self.choices]
        return self._head | {"object": self.whole_object, "choices": entries, "usage": self._usage()}

    def _chunk(self, entry: Object) -> bytes:
        options = self.body.stream_options
        usage = orjson.dumps(self._usage()) if options.continuous_usage_stats else b"null"
        tail = b',"usage":' + usage if options.include_usage or options.continuous_usage_stats else b""
        return b'%b,"choices":[%b]%b}\n\n' % (self._chunk_head, orjson.dumps(entry), tail)

    def closing(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return _DONE
        return b'%b,"choices":[],"usage":%b}\n\n%b' % (self._chunk_head, orjson.dumps(self._usage()), _DONE)

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (orjson.dumps(error.body()), _DONE)

    def _usage(self) -> Object:
        prompt, cached, generated, reasoning = self._token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def new_id(prefix: str) -> str:
    return prefix + _ids.randbytes(12).hex()
