"""The replies of /v1/chat/completions and /v1/completions."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import orjson

from minimoe.engine.outputs import TokenLogprobs
from minimoe.jobs.choice import Choice, join_pieces
from minimoe.jobs.job import Job
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.logprobs import chat_logprobs, finite, prompt_logprobs, token_name, top
from minimoe.server.apis.openai.schema import ChatRequest, CompletionRequest, Sampled
from minimoe.server.apis.openai.translation import chat_job, completion_job
from minimoe.server.apis.schema import Object
from minimoe.server.apis.writer import Writer, new_id
from minimoe.server.errors import ApiError
from minimoe.text.detokenizer import Detokenizer

_DONE = b"data: [DONE]\n\n"


class SampledWriter(Writer):
    def __init__(self, model: ServedModel, body: Sampled, job: Job) -> None:
        super().__init__(model, job, body.stream)
        self.body = body
        self._as_ids = body.return_tokens_as_token_ids
        self._has_extras = body.return_token_ids or not body.detokenize or body.prompt_logprobs is not None

    def _extras(self, choice: Choice, first: bool) -> Object:
        """The fields that vLLM adds to OpenAI's."""
        fields: Object = {}
        if self.body.return_token_ids or not self.body.detokenize:
            fields["token_ids"] = choice.token_ids
            if first:
                fields["prompt_token_ids"] = choice.prompt.ids
        if self.body.prompt_logprobs is not None and first and choice.prompt.logprobs:
            fields["prompt_logprobs"] = prompt_logprobs(
                self.model.tokenizer, choice.prompt.logprobs, self._as_ids
            )
        return fields


class ChoicesWriter(SampledWriter):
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
        entries = [self._whole_entry(each) | self._extras(each, first=True) for each in self.job.choices]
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


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body, chat_job(model, body, body.messages, body.tools))

    def whole(self) -> Object:
        reply = super().whole()
        for entry in reply["choices"]:  # chat has one prompt
            reply |= {name: entry.pop(name) for name in list(entry) if name.startswith("prompt_")}
        return reply

    def _whole_entry(self, choice: Choice) -> Object:
        message: Object = {"role": "assistant", "content": None if choice.calls else ""} | _delta(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._scored_entry(choice, "message", message)

    def update(self, choice: Choice) -> bytes:
        data = b""
        if first := choice not in self._begun:  # not sooner: clients time it as the first token
            self._begun.add(choice)
            role = {"role": "assistant", "content": None if self.job.finds_calls else ""}
            data = self._chunk(
                {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None}
            )
        if choice.pieces or choice.logprobs or choice.finish_reason or self._has_extras:
            entry = self._scored_entry(choice, "delta", _delta(choice))
            data += self._chunk(entry | self._extras(choice, first) if self._has_extras else entry)
        choice.clear()
        return data

    def _scored_entry(self, choice: Choice, key: str, message: Object) -> Object:
        scores = self.body.logprobs and {
            "content": chat_logprobs(self.model.tokenizer, choice.logprobs, self._as_ids)
        }
        return _entry(choice, key, message, scores or None)


def _entry(choice: Choice, key: str, value: object, logprobs: Object | None) -> Object:
    entry = {"index": choice.index, key: value, "logprobs": logprobs, "finish_reason": choice.finish_reason}
    return entry | {"stop_reason": choice.stop_reason} if choice.finish_reason else entry


def _delta(choice: Choice) -> Object:
    """The choice's gathered pieces, as the fields of a message."""
    pieces = choice.pieces
    if len(pieces) == 1 and pieces[0][0] == "content":  # nearly every chunk
        return {"content": pieces[0][1]}
    reasoning, content, calls = join_pieces(pieces)
    delta: Object = {"content": content} if content else {}
    if reasoning:
        delta["reasoning"] = delta["reasoning_content"] = reasoning
    if calls:
        delta["tool_calls"] = [_call(i, *call) for i, call in enumerate(calls, choice.calls - len(calls))]
    return delta


def _call(index: int, name: str | None, arguments: str) -> Object:
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": new_id("call_"), "type": "function", "function": function}


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionRequest

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        super().__init__(model, body, completion_job(model, body))
        self._echoes = [
            prompt.text or model.tokenizer.decode(prompt.ids, body.skip_special_tokens)
            for prompt in (self.job.prompts if body.echo else ())
        ]
        self._offsets: dict[Choice, _Offsets] = defaultdict(
            lambda: _Offsets(Detokenizer(model.tokenizer, body.skip_special_tokens))
        )

    def update(self, choice: Choice) -> bytes:
        first = choice not in self._begun
        if not (first or choice.pieces or choice.logprobs or choice.finish_reason or self._has_extras):
            choice.clear()
            return b""
        self._begun.add(choice)
        entry = self._whole_entry(choice, first)
        if self._has_extras:
            entry |= self._extras(choice, first)
        choice.clear()
        return self._chunk(entry)

    def _whole_entry(self, choice: Choice, first: bool = True) -> Object:
        text = "".join([text for _, text in choice.pieces])
        echoes = first and self.body.echo
        if echoes:
            text = self._echoes[choice.index // self.body.n] + text
        logprobs = None if self.body.logprobs is None else self._logprobs(choice, echoes)
        return _entry(choice, "text", text, logprobs)

    def _logprobs(self, choice: Choice, echoes: bool) -> Object:
        offsets = self._offsets[choice]
        tokens = choice.token_ids
        starts = []
        if echoes:
            starts = offsets.advance(choice.prompt.ids)
            offsets.position = len(self._echoes[choice.index // self.body.n])
            tokens = choice.prompt.ids + tokens
        scored = [*(choice.prompt.logprobs or () if echoes else ()), *choice.logprobs]
        return {
            "tokens": [token_name(self.model.tokenizer, token, self._as_ids) for token in tokens],
            "token_logprobs": [finite(entry.logprob) if entry else None for entry in scored],
            "top_logprobs": [self._top(entry) if entry else None for entry in scored],
            "text_offset": starts + offsets.advance(choice.token_ids),
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """Of tokens that share a name, the chosen one counts, and else the likeliest."""
        named: dict[str, float] = {}
        for token, logprob in top(entry):
            named.setdefault(token_name(self.model.tokenizer, token, self._as_ids), logprob)
        return named | {token_name(self.model.tokenizer, entry.token_id, self._as_ids): finite(entry.logprob)}


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self.position = 0

    def advance(self, tokens: Iterable[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self.position)
            self.position += len(self._detokenizer.push((token,)))
        return starts
