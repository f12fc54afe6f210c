"""The reply of /v1/messages."""

import base64

import orjson

from minimoe.jobs.choice import Choice
from minimoe.server.apis.messages.schema import MessagesRequest
from minimoe.server.apis.messages.translation import SIGNATURE, message_job
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.schema import Object
from minimoe.server.apis.sections import SectionWriter
from minimoe.server.apis.writer import new_id
from minimoe.server.errors import ApiError

# By the kind of piece that fills a block: the empty block, the type of its deltas, and their field.
_BLOCKS: Object = {
    "reasoning": ({"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking"),
    "content": ({"type": "text", "text": ""}, "text_delta", "text"),
    "arguments": ({"type": "tool_use", "input": {}}, "input_json_delta", "partial_json"),
}


class MessageWriter(SectionWriter):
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

    def _events(self, choice: Choice) -> bytes:
        # Not sooner: only the first token tells what the cache held.
        start = b"" if self._begun else self._event("message_start", message=self._message([]))
        self._begun = True
        if not self._thinks:
            choice.pieces = [piece for piece in choice.pieces if piece[0] != "reasoning"]
        return start + super()._events(choice)

    def closing(self) -> bytes:
        delta = self._event("message_delta", delta=self._ending(), usage=self._usage())
        return delta + self._event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return self._event("error", error=error.anthropic_body()["error"])

    def _open(self, name: str) -> bytes:
        naming = {"id": new_id("toolu_"), "name": name} if name else {}
        self._blocks.append(_BLOCKS[str(self._kind)][0] | naming)
        return self._block_event("start", content_block=self._blocks[-1])

    def _delta(self, text: str) -> bytes:
        if self._kind == "reasoning" and self._omits_thought:
            return b""
        _, name, field = _BLOCKS[str(self._kind)]
        return self._block_event("delta", delta={"type": name, field: text})

    def _close(self, text: str, last: bool) -> bytes:
        block = self._blocks[-1]
        events = b""
        if self._kind == "content":
            block["text"] = text
        elif self._kind == "arguments":
            block["input"] = {} if self.streams else _input(text)
        else:  # an omitted thought comes back in the signature, for the next prompt
            hidden = text if self._omits_thought else ""
            block["thinking"] = text.removeprefix(hidden)
            block["signature"] = signature = SIGNATURE + base64.b64encode(hidden.encode()).decode()
            events = self._block_event("delta", delta={"type": "signature_delta", "signature": signature})
        return events + self._block_event("stop")

    def _finished(self) -> Object:
        return self._message(self._blocks) | self._ending()

    def _block_event(self, stage: str, **fields: object) -> bytes:
        return self._event(f"content_block_{stage}", index=len(self._blocks) - 1, **fields)

    def _message(self, content: list[Object]) -> Object:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model.name}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Object:
        [choice] = self.job.choices
        if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        cut_by = "max_tokens" if choice.generated == self._max_tokens else "model_context_window_exceeded"
        reason = {"tool_calls": "tool_use", "length": cut_by}.get(str(choice.finish_reason), "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Object:
        prompt, cached, generated, reasoning = self.job.token_counts()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }


def _input(arguments: str) -> object:
    """Arguments that are cut off or malformed become none, so that the client reports them missing."""
    try:
        is_object = isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return {}
    return orjson.Fragment(arguments) if is_object else {}
