"""The reply of /v1/messages. A whole message is the last state of the stream that would have been sent."""

import base64

import orjson

from minimoe.jobs.choice import Choice, runs
from minimoe.server.apis.messages.schema import MessagesRequest
from minimoe.server.apis.messages.translation import SIGNATURE, message_job
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.schema import Object
from minimoe.server.apis.writer import Writer, new_id
from minimoe.server.errors import ApiError

# By the kind of piece that fills a block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: ServedModel, body: MessagesRequest) -> None:
        super().__init__(model, message_job(model, body), body.stream)
        self._id = new_id("msg_")
        self._max_tokens = body.max_tokens
        # A client that did not ask for thinking takes the first block for the answer.
        self._thinks = body.thinking is not None and body.thinking.type != "disabled"
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._begun = False
        self._blocks: list[Object] = []
        self._kind: str | None = None  # of the last block, while it is open
        self._texts: list[str] = []  # of that block

    def reply(self) -> Object:
        self.update(self.job.choices[0])
        return self._message(self._blocks) | self._ending()

    def update(self, choice: Choice) -> bytes:
        events = []
        if not self._begun:  # not sooner: only the first token tells what the cache held
            self._begun = True
            events.append(self._event("message_start", message=self._message([])))
        for kind, text in runs(choice.pieces):
            if kind == "call":
                call = {"type": "tool_use", "id": new_id("toolu_"), "name": text, "input": {}}
                events.append(self._open("arguments", call))
            elif kind != "reasoning" or self._thinks:
                if kind != self._kind:
                    events.append(self._open(kind, _empty_block(kind)))
                events.append(self._delta(kind, text))
        if choice.finish_reason:
            if not self._blocks:
                events.append(self._open("content", _empty_block("content")))
            events.append(self._close())
        choice.clear()
        return b"".join(events)

    def closing(self) -> bytes:
        return self._event("message_delta", delta=self._ending(), usage=self._usage()) + self._event(
            "message_stop"
        )

    def failure(self, error: ApiError) -> bytes:
        return self._event("error", error=error.anthropic_body()["error"])

    def _open(self, kind: str, block: Object) -> bytes:
        closed = self._close()
        self._kind = kind
        self._texts = []
        self._blocks.append(block)
        return closed + self._block_event("start", content_block=block)

    def _delta(self, kind: str, text: str) -> bytes:
        self._texts.append(text)
        if kind == "reasoning" and self._omits_thought:
            return b""
        name, field = _DELTAS[kind]
        return self._block_event("delta", delta={"type": name, field: text})

    def _close(self) -> bytes:
        if self._kind is None:
            return b""
        block = self._blocks[-1]
        text = "".join(self._texts)
        events = b""
        if self._kind == "content":
            block["text"] = text
        elif self._kind == "arguments":
            block["input"] = {} if self.streams else _input(text)
        else:
            hidden = (
                text if self._omits_thought else ""
            )  # it comes back in the signature, for the next prompt
            block["thinking"] = text.removeprefix(hidden)
            block["signature"] = SIGNATURE + base64.b64encode(hidden.encode()).decode()
            events = self._block_event(
                "delta", delta={"type": "signature_delta", "signature": block["signature"]}
            )
        self._kind = None
        return events + self._block_event("stop")

    def _block_event(self, stage: str, **fields: object) -> bytes:
        return self._event(f"content_block_{stage}", index=len(self._blocks) - 1, **fields)

    def _message(self, content: list[Object]) -> Object:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model.name}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Object:
        [choice] = self.job.choices
        if choice.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        cut_by = "max_tokens" if choice.generated == self._max_tokens else "model_context_window_exceeded"
        return {
            "stop_reason": cut_by if choice.finish_reason == "length" else "end_turn",
            "stop_sequence": None,
        }

    def _usage(self) -> Object:
        prompt, cached, generated, reasoning = self._token_counts()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }


def _empty_block(kind: str) -> Object:
    return (
        {"type": "text", "text": ""}
        if kind == "content"
        else {"type": "thinking", "thinking": "", "signature": ""}
    )


def _input(arguments: str) -> object:
    """Arguments that are cut off or malformed become none, so that the client reports them missing."""
    try:
        is_object = isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return {}
    return orjson.Fragment(arguments) if is_object else {}
