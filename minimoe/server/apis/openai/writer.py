"""The replies of /v1/chat/completions and /v1/completions."""

import base64
import io
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from minimoe.jobs.choice import Choice, join_pieces
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.logprobs import Speller, finite
from minimoe.server.apis.openai.schema import ChatRequest, CompletionRequest, Sampled
from minimoe.server.apis.openai.translation import chat_job, completion_job
from minimoe.server.apis.schema import Object
from minimoe.server.apis.writer import Writer, new_id, token_entries, too_many_entries
from minimoe.server.errors import ApiError
from minimoe.text.detokenizer import Detokenizer

_DONE = b"data: [DONE]\n\n"


class SampledWriter(Writer):
    def __init__(self, model: ServedModel, body: Sampled, job: Job) -> None:
        super().__init__(model, job, body.stream)
        self.body = body
        self._speller = Speller(model.tokenizer, body.return_tokens_as_token_ids)
        self._gives_ids = body.return_token_ids or not body.detokenize
        self._has_extras = self._gives_ids or body.prompt_logprobs is not None
        self._check_size()

    def _check_size(self) -> None:
        """Refuse now what would be refused after the work. Tokens with logprobs count up to `max_tokens`."""
        params = self.job.params
        repeats = params.n if self.streams or isinstance(self.body, CompletionRequest) else 1  # of a prompt
        each = int(self._gives_ids or getattr(self.body, "echo", False))
        each = each if params.prompt_logprobs is None else 1 + params.prompt_logprobs
        entries = repeats * each * sum(len(prompt.ids) for prompt in self.job.prompts)
        if entries > bounds.REPLY_ENTRIES:
            raise too_many_entries("split the request")
        counts_all = params.ignore_eos or params.logprobs is not None
        tokens = params.max_tokens if counts_all and params.max_tokens else params.min_tokens
        entries += len(self.job.choices) * tokens * token_entries(params)
        if entries > bounds.REPLY_ENTRIES and not self.streams:
            raise too_many_entries("stream it, or lower max_tokens")

    def _prompt_extras(self, choice: Choice) -> Object:
        """These and `_extras` are the fields that vLLM adds to OpenAI's."""
        fields: Object = {"prompt_token_ids": np.asarray(choice.prompt.ids)} if self._gives_ids else {}
        if self.body.prompt_logprobs is not None and choice.prompt.logprobs:
            fields["prompt_logprobs"] = partial(self._speller.by_id, choice.prompt.logprobs)
        return fields

    def _extras(self, choice: Choice, with_prompt: bool) -> Object:
        fields = {"token_ids": choice.token_ids} if self._gives_ids else {}
        return fields | self._prompt_extras(choice) if with_prompt else fields


class ChoicesWriter(SampledWriter):
    """Completions and chat: a list of choices, streamed as chunks of the same shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, body: Sampled, job: Job) -> None:
        super().__init__(model, body, job)
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model.name}
        self._chunk_head = b"data: " + self.dumps(self._head | {"object": self.chunk_object})[:-1]
        self._chunk_tail = b',"usage":null' if body.stream_options.include_usage else b""
        self._begun: set[Choice] = set()
        if each := model.limits.routed_experts:  # they are held until a choice ends, also in a stream
            new = model.limits.max_model_len if job.params.max_tokens is None else job.params.max_tokens
            tokens = sum(min(len(c.prompt.ids) + new, model.limits.max_model_len) for c in job.choices)
            if tokens * each > bounds.ROUTED_EXPERTS:
                limit = f"the limit of {bounds.ROUTED_EXPERTS} routed experts"
                raise ValueError(f"the reply could be over {limit}: split the request, or lower max_tokens")

    @abstractmethod
    def _whole_entry(self, choice: Choice) -> Object: ...

    def reply(self) -> Object:
        entries = partial(map, self._whole_entry, self.job.choices)
        choices = entries if len(self.job.choices) > 1 else list(entries())
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def updates(self, choices: Iterable[Choice]) -> bytes:
        if self.body.stream_options.continuous_usage_stats:  # once for all, since it sums over all choices
            self._chunk_tail = b',"usage":' + self.dumps(self._usage())
        return super().updates(choices)

    def _chunk(self, entry: Object) -> bytes:
        return b'%b,"choices":[%b]%b}\n\n' % (self._chunk_head, self.dumps(entry), self._chunk_tail)

    def closing(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return _DONE
        return b'%b,"choices":[],"usage":%b}\n\n%b' % (self._chunk_head, self.dumps(self._usage()), _DONE)

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (self.dumps(error.body()), _DONE)

    def _usage(self) -> Object:
        prompt, cached, generated, reasoning = self.job.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body, chat_job(model, body, body.messages, body.tools))

    def reply(self) -> Object:
        return super().reply() | self._prompt_extras(self.job.choices[0])  # a chat has one prompt

    def _whole_entry(self, choice: Choice) -> Object:
        message: Object = {"role": "assistant", "content": None if choice.calls else ""} | _delta(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return _entry(choice, "message", message, self._logprobs(choice)) | self._extras(choice, False)

    def _events(self, choice: Choice) -> bytes:
        data = b""
        if first := choice not in self._begun:  # not sooner: clients time it as the first token
            self._begun.add(choice)
            role = {"role": "assistant", "content": None if self.job.finds_calls else ""}
            entry = {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None}
            data = self._chunk(entry)
        if choice.pieces or choice.finish_reason or self._has_extras or choice.logprobs:
            entry = _entry(choice, "delta", _delta(choice), self._logprobs(choice))
            data += self._chunk(entry | self._extras(choice, first) if self._has_extras else entry)
        return data

    def _logprobs(self, choice: Choice) -> Object | None:
        return {"content": partial(self._speller.chat, choice.logprobs)} if self.body.logprobs else None


def _entry(choice: Choice, key: str, value: object, logprobs: Object | None) -> Object:
    entry = {"index": choice.index, key: value, "logprobs": logprobs, "finish_reason": choice.finish_reason}
    if not choice.finish_reason:
        return entry
    if (experts := choice.routed_experts()) is not None:
        np.save(file := io.BytesIO(), experts)
        entry["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
    return entry | {"stop_reason": choice.stop_reason}


def _delta(choice: Choice) -> Object:
    """The choice's gathered pieces, as the fields of a message."""
    pieces = choice.pieces
    if len(pieces) == 1 and pieces[0][0] == "content":  # nearly every chunk
        return {"content": pieces[0][1]}
    reasoning, content, calls = join_pieces(pieces)
    delta: Object = {"content": content} if content else {}
    if reasoning:
        delta["reasoning"] = delta["reasoning_content"] = reasoning
    for index, (name, arguments) in enumerate(calls, len(choice.calls) - len(calls)):
        call = choice.call(choice.calls[index], arguments)
        if name is None:  # the rest of a call that an earlier chunk began
            del call[call.pop("type")]["name"]
        else:
            call["id"] = new_id("call_")
        delta.setdefault("tool_calls", []).append({"index": index, **call})
    return delta


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionRequest

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        super().__init__(model, body, completion_job(model, body))
        echoed = self.job.prompts if body.echo else []
        model.check_spelled([prompt.ids for prompt in echoed], repeats=body.n)
        decode = model.tokenizer.decode
        self._echoes = [each.text or decode(each.ids, body.skip_special_tokens) for each in echoed]
        self._offsets: dict[Choice, _Offsets] = defaultdict(
            lambda: _Offsets(Detokenizer(model.tokenizer, body.skip_special_tokens))
        )

    def _whole_entry(self, choice: Choice) -> Object:
        return self._text_entry(choice, first=True)

    def _events(self, choice: Choice) -> bytes:
        first = choice not in self._begun
        if choice.pieces or first or choice.finish_reason or self._has_extras or choice.logprobs:
            self._begun.add(choice)
            return self._chunk(self._text_entry(choice, first))
        return b""

    def _text_entry(self, choice: Choice, first: bool) -> Object:
        echo = self._echoes[choice.index // self.body.n] if first and self.body.echo else None
        text = (echo or "") + "".join([text for _, text in choice.pieces])
        logprobs = None if self.body.logprobs is None else self._logprobs(choice, echo)
        entry = _entry(choice, "text", text, logprobs)
        return entry | self._extras(choice, first) if self._has_extras else entry

    def _logprobs(self, choice: Choice, echo: str | None) -> Object:
        prompt_ids = [] if echo is None else choice.prompt.ids
        scores = [choice.logprobs] if echo is None else [choice.prompt.logprobs or (), choice.logprobs]
        return {
            "tokens": partial(map, self._speller.name, chain(prompt_ids, choice.token_ids)),
            "token_logprobs": lambda: (finite(entry.logprob) if entry else None for entry in chain(*scores)),
            "top_logprobs": partial(self._speller.by_name, chain(*scores)),
            "text_offset": partial(self._offsets[choice].starts, prompt_ids, echo, choice.token_ids),
        }


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._position = 0

    def starts(self, prompt_ids: Sequence[int], echo: str | None, token_ids: Sequence[int]) -> Iterator[int]:
        if echo is not None:
            yield from self.starts([], None, prompt_ids)
            self._position = len(echo)
        for token in token_ids:
            yield self._position
            self._position += len(self._detokenizer.push(token))
