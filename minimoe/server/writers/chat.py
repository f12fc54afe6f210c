"""/v1/chat/completions."""

from minimoe.server.choice import Choice
from minimoe.server.jobs import ServedModel
from minimoe.server.schemas import ChatRequest, Object
from minimoe.server.writers.logprobs import chat_logprobs
from minimoe.server.writers.writer import ChoicesWriter, new_id


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body, model.chat_job(body, body.messages, body.tools))

    def whole(self) -> Object:
        reply = super().whole()
        for entry in reply["choices"]:  # chat has one prompt
            reply |= {
                name: entry.pop(name) for name in ("prompt_token_ids", "prompt_logprobs") if name in entry
            }
        return reply

    def _whole_entry(self, choice: Choice) -> Object:
        message: Object = {"role": "assistant", "content": None if choice.calls else ""} | _delta(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._entry(choice, "message", message)

    def update(self, choice: Choice) -> bytes:
        data = b""
        if first := choice not in self._begun:  # not sooner: clients time it as the first token
            self._begun.add(choice)
            role = {"role": "assistant", "content": None if self.job.tools else ""}
            data = self._chunk(
                {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None}
            )
        if choice.pieces or choice.logprobs or choice.finish_reason or self._has_extras:
            entry = self._entry(choice, "delta", _delta(choice))
            data += self._chunk(entry | self._extras(choice, first) if self._has_extras else entry)
        choice.clear()
        return data

    def _entry(self, choice: Choice, key: str, message: Object) -> Object:
        logprobs = self.body.logprobs and {"content": chat_logprobs(self.model.tokenizer, choice.logprobs)}
        return {
            "index": choice.index,
            key: message,
            "logprobs": logprobs or None,
            "finish_reason": choice.finish_reason,
        }


def _delta(choice: Choice) -> Object:
    """The choice's gathered pieces, as the fields of a message."""
    pieces = choice.pieces
    if len(pieces) == 1 and pieces[0][0] == "content":  # nearly every chunk
        return {"content": pieces[0][1]}
    texts: dict[str, list[str]] = {}
    calls: list[tuple[str | None, list[str]]] = []  # with no name, the rest of a call already begun
    for kind, text in pieces:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls = calls or [(None, [])]
            calls[-1][1].append(text)
        else:
            texts.setdefault(kind, []).append(text)
    delta: Object = {kind: "".join(parts) for kind, parts in texts.items()}
    if "reasoning" in delta:
        delta["reasoning_content"] = delta["reasoning"]
    if calls:
        numbered = enumerate(calls, choice.calls - len(calls))
        delta["tool_calls"] = [_call(index, name, "".join(parts)) for index, (name, parts) in numbered]
    return delta


def _call(index: int, name: str | None, arguments: str) -> Object:
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": new_id("call_"), "type": "function", "function": function}
