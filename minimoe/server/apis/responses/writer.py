"""The reply of /v1/responses."""

import time
from itertools import chain, count

from minimoe.engine.outputs import Scores
from minimoe.jobs.choice import Choice
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.writer import SampledWriter
from minimoe.server.apis.responses.schema import ResponsesRequest
from minimoe.server.apis.responses.translation import response_job, with_chat_fields
from minimoe.server.apis.schema import Object
from minimoe.server.apis.sections import SectionWriter
from minimoe.server.apis.writer import new_id
from minimoe.server.errors import ApiError

# By an item's type: the prefix of its id, the name of its text in events, and the field that holds that text.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponsesWriter(SampledWriter, SectionWriter):
    body: ResponsesRequest

    def __init__(self, model: ServedModel, body: ResponsesRequest) -> None:
        body = with_chat_fields(body)
        job, self._namespaced = response_job(model, body)
        super().__init__(model, body, job)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._numbers = count()
        self._output: list[Object] = []  # the finished items
        self._token_ids: list[int] = []
        self._unsent_logprobs: list[Scores] = []
        # The open item:
        self._item: Object = {}
        self._place: Object = {}
        self._logprobs: list[Scores] = []

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _events(self, choice: Choice) -> bytes:
        if self._gives_ids:
            self._token_ids += choice.token_ids
        if self.body.logprobs and choice.logprobs:
            self._unsent_logprobs.append(choice.logprobs)
        return super()._events(choice)

    def closing(self) -> bytes:
        # Also for an incomplete response, since the SDK's stream helper waits for this very event.
        return self._event("completed", response=self._finished())

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed", error={"code": code, "message": error.message})
        return self._event("failed", response=failed, **error.body())

    def _open(self, name: str) -> bytes:
        if name:
            kind = "custom_tool_call" if name in self.job.choices[0].custom_tools else "function_call"
            naming = self._namespaced.get(name) or {"name": name}
            fields: Object = {"call_id": new_id("call_"), **naming, _ITEMS[kind][2]: ""}
        else:
            kind = "reasoning" if self._kind == "reasoning" else "message"
            fields = {"content": [], **({"summary": []} if kind == "reasoning" else {"role": "assistant"})}
        self._item = {"id": new_id(_ITEMS[kind][0]), "type": kind, "status": "in_progress", **fields}
        self._place = {"item_id": self._item["id"], "output_index": len(self._output)}
        self._logprobs = []
        events = self._event("output_item.added", output_index=len(self._output), item=self._item)
        if not name:
            self._place["content_index"] = 0
            events += self._event("content_part.added", **self._place, part=self._part(""))
        return events

    def _delta(self, text: str) -> bytes:
        if self._kind != "content":
            return self._event(f"{_ITEMS[self._item['type']][1]}.delta", **self._place, delta=text)
        unsent = self._unsent_logprobs
        self._unsent_logprobs = []
        self._logprobs += unsent
        return self._event("output_text.delta", **self._place, delta=text, logprobs=self._described(unsent))

    def _close(self, text: str, last: bool) -> bytes:
        events = self._delta("") if last and self._kind == "content" and self._unsent_logprobs else b""
        _, name, field = _ITEMS[self._item["type"]]
        cut_off = last and self.job.choices[0].finish_reason == "length"
        item = self._item | {"status": "incomplete" if cut_off else "completed"}
        if self._kind == "arguments":
            item[field] = text
            events += self._event(f"{name}.done", **self._place, name=item["name"], **{field: text})
        else:
            item["content"] = [part := self._part(text)]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            events += self._event(f"{name}.done", **self._place, **fields)
            events += self._event("content_part.done", **self._place, part=part)
        self._output.append(item)
        return events + self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part(self, text: str) -> Object:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = self._described(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _described(self, parts: list[Scores]) -> object:
        speller = self._speller  # not `self`, which holds the result
        return (lambda: speller.chat(chain.from_iterable(parts))) if parts else []

    def _event(self, name: str, /, **fields: object) -> bytes:
        return super()._event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _finished(self) -> Object:
        prompt, cached, generated, reasoning = self.job.token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        }
        [choice] = self.job.choices
        fields = {"usage": usage, **self._prompt_extras(choice)}
        if self._gives_ids:
            fields["token_ids"] = self._token_ids
        if choice.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", incomplete_details=details, **fields)
        return self._response("completed", **fields)

    def _response(self, status: str, **fields: object) -> Object:
        body = self.body
        choice = body.tool_choice
        params = self.job.params
        echoed = {"instructions", "metadata", "parallel_tool_calls", "top_logprobs", "text"}
        return {
            **self._head,
            **{"model": self.model.name, "status": status, "output": self._output, "store": False},
            **dict.fromkeys(("error", "incomplete_details", "usage", "instructions", "previous_response_id")),
            **body.model_dump(include=echoed, exclude_none=True, by_alias=True),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "tools": body.tools,
            "truncation": body.truncation,
            "reasoning": {"effort": body.reasoning_effort, "summary": None},
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **fields,
        }
