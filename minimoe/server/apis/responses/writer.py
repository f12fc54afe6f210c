"""/v1/responses. A whole response is the last state of the stream that would have been sent."""

import time
from itertools import count, groupby
from operator import itemgetter
from typing import Any

import orjson

from minimoe.jobs.choice import Choice
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.logprobs import chat_logprobs
from minimoe.server.apis.openai.translation import chat_job
from minimoe.server.apis.openai.writer import SampledWriter
from minimoe.server.apis.responses.schema import ResponsesRequest
from minimoe.server.apis.responses.translation import (
    chat_messages,
    chat_tools,
    function_tools,
    with_chat_fields,
)
from minimoe.server.apis.schema import Object
from minimoe.server.apis.writer import new_id
from minimoe.server.errors import ApiError

# By the kind of piece that fills an item: the name of its text in events.
_TEXTS = {"reasoning": "reasoning_text", "content": "output_text", "arguments": "function_call_arguments"}


class ResponsesWriter(SampledWriter):
    body: ResponsesRequest

    def __init__(self, model: ServedModel, body: ResponsesRequest) -> None:
        body = with_chat_fields(body)
        super().__init__(model, body, chat_job(model, body, chat_messages(body), chat_tools(body)))
        self._id, self._created = new_id("resp_"), int(time.time())
        self._numbers = count()
        self._output: list[Object] = []  # the finished items
        self._extra_fields: Object = {}
        self._unsent_logprobs: list[Object] = []
        # The open item:
        self._kind: str | None = None
        self._item: Object = {}
        self._place: Object = {}
        self._texts: list[str] = []
        self._logprobs: list[Object] = []

    def whole(self) -> Object:
        self.update(self.job.choices[0])
        return self._finished_response()

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def update(self, choice: Choice) -> bytes:
        if self._has_extras:
            extras = self._extras(choice, first=choice.generated == len(choice.token_ids))
            if "token_ids" in extras:
                self._extra_fields.setdefault("token_ids", []).extend(extras.pop("token_ids"))
            self._extra_fields |= extras
        if choice.logprobs:
            self._unsent_logprobs += chat_logprobs(self.model.tokenizer, choice.logprobs, self._as_ids)
        events: list[bytes] = []
        for kind, run in groupby(choice.pieces, itemgetter(0)):
            text = "".join([text for _, text in run])
            if kind == "call":
                events += self._close_item(), self._open_call(text)
                continue
            if kind != self._kind:
                events += self._close_item(), self._open_text(kind)
            events.append(self._delta(text))
        if choice.finish_reason:
            if not self._kind:
                events.append(self._open_text("content"))
            if self._kind == "content" and self._unsent_logprobs:
                events.append(self._delta(""))
            events.append(self._close_item("incomplete" if choice.finish_reason == "length" else "completed"))
        choice.clear()
        return b"".join(events)

    def closing(self) -> bytes:
        # Also for an incomplete response, since the SDK's stream helper waits for this very event.
        return self._event("completed", response=self._finished_response())

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed", error={"code": code, "message": error.message})
        return self._event("failed", response=failed, **error.body())

    def _open_call(self, name: str) -> bytes:
        fields = {"type": "function_call", "call_id": new_id("call_"), "name": name, "arguments": ""}
        return self._open_item("arguments", {"id": new_id("fc_"), **fields})

    def _open_text(self, kind: str) -> bytes:
        if kind == "reasoning":
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        added = self._open_item(kind, item)
        self._place["content_index"] = 0
        return added + self._event("content_part.added", **self._place, part=self._part(""))

    def _open_item(self, kind: str, item: Object) -> bytes:
        self._kind, self._item, self._texts, self._logprobs = kind, item | {"status": "in_progress"}, [], []
        self._place = {"item_id": item["id"], "output_index": len(self._output)}
        return self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _delta(self, text: str) -> bytes:
        self._texts.append(text)
        if self._kind != "content":
            return self._event(f"{_TEXTS[str(self._kind)]}.delta", **self._place, delta=text)
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._logprobs += logprobs
        return self._event("output_text.delta", **self._place, delta=text, logprobs=logprobs)

    def _close_item(self, status: str = "completed") -> bytes:
        if self._kind is None:
            return b""
        text, done = "".join(self._texts), f"{_TEXTS[self._kind]}.done"
        item = self._item | {"status": status}
        if self._kind == "arguments":
            item["arguments"] = text
            events = self._event(done, **self._place, name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(text)]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = self._event(done, **self._place, **fields)
            events += self._event("content_part.done", **self._place, part=part)
        self._kind = None
        self._output.append(item)
        return events + self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part(self, text: str) -> Object:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _event(self, event: str, /, **fields: Any) -> bytes:
        if not self.body.stream:
            return b""
        name = f"response.{event}"
        data = orjson.dumps({"type": name, "sequence_number": next(self._numbers), **fields})
        return b"event: %b\ndata: %b\n\n" % (name.encode(), data)

    def _finished_response(self) -> Object:
        prompt, cached, generated, reasoning = self._token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        }
        if self.job.choices[0].finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Object:
        body, params = self.body, self.job.params
        echoed = {"instructions", "metadata", "parallel_tool_calls", "tool_choice", "top_logprobs", "text"}
        return {
            **{"id": self._id, "object": "response", "created_at": self._created, "model": self.model.name},
            **{"status": status, "output": self._output, "store": False, "truncation": "disabled"},
            **dict.fromkeys(("error", "incomplete_details", "usage", "instructions", "previous_response_id")),
            **body.model_dump(include=echoed, exclude_none=True, by_alias=True),
            "tools": function_tools(body),
            "reasoning": {"effort": body.reasoning_effort, "summary": None},
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self._extra_fields,
            **fields,
        }
