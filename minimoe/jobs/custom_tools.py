"""Custom tools, whose input is free text. The model sees each as a function of one string."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from minimoe.jobs.chat import Chat
from minimoe.text.replies import Parser, Piece, ReplyReader, Stops

_OPENING = re.compile(r'\s*\{\s*"\w+"\s*:\s*"')
_LONGEST_OPENING = 64  # characters
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]'  # a pair first
)
_STRING_PART = re.compile(rf'(?P<escape>{_ESCAPE})|[^"\\]+|.')
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def as_functions(chat: Chat) -> Chat:
    """The chat with its custom tools, and earlier calls of them, restated as functions."""
    if not isinstance(chat.tools, list | tuple) or not isinstance(chat.messages, list | tuple):
        return chat  # the template's checks name the fault
    tools = [_function(custom) if (custom := _custom(tool)) else tool for tool in chat.tools]
    names = frozenset(custom["name"] for custom in map(_custom, chat.tools) if custom)
    return replace(chat, tools=tools, custom_tools=names, messages=list(map(_message, chat.messages)))


def _custom(entry: object) -> Mapping[str, Any] | None:
    if not isinstance(entry, Mapping) or entry.get("type") != "custom":
        return None
    custom = entry.get("custom")
    if not isinstance(custom, Mapping) or not isinstance(custom.get("name"), str):
        raise ValueError('a custom tool or call needs "custom", an object with its name')
    return custom


def _function(custom: Mapping[str, Any]) -> dict[str, Any]:
    meaning = "The tool's whole input, as plain text."
    form = custom.get("format")
    grammar = form.get("grammar", form) if isinstance(form, Mapping) else None
    if isinstance(grammar, Mapping) and grammar.get("definition"):
        meaning += f" It must match this {grammar.get('syntax')} grammar:\n{grammar['definition']}"
    properties = {"input": {"type": "string", "description": meaning}}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["input"],
        "additionalProperties": False,
    }
    function = {"name": custom["name"], "description": custom.get("description"), "parameters": parameters}
    return {"type": "function", "function": function}


def _message(message: Any) -> Any:
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    return {**message, "tool_calls": list(map(_call, calls))} if isinstance(calls, list | tuple) else message


def _call(call: Any) -> Any:
    if not (custom := _custom(call)):
        return call
    function = {"name": custom["name"], "arguments": {"input": custom.get("input") or ""}}
    return {"id": call.get("id"), "type": "function", "function": function}


class CustomReader(ReplyReader):
    """Gives a custom tool's input, as it comes, in place of the JSON arguments around it."""

    def __init__(self, parser: Parser, stops: Stops, names: Collection[str]) -> None:
        super().__init__(parser, stops)
        self._names = names
        self._input: _Input | None = None  # of the open call, if that is a custom one

    def feed(self, token: int) -> list[Piece]:
        return self._unwrap(super().feed(token))

    def flush(self) -> list[Piece]:
        pieces = self._unwrap(super().flush()) + self._close()
        self._names = ()  # `feed` flushes at a stop token, and must not unwrap these again
        return pieces

    def _unwrap(self, pieces: list[Piece]) -> list[Piece]:
        kept: list[Piece] = []
        for kind, text in pieces:
            if kind != "arguments":
                kept += self._close()
                self._input = _Input() if kind == "call" and text in self._names else None
            elif self._input:
                text = self._input.push(text)
            if text:
                kept.append((kind, text))
        return kept

    def _close(self) -> list[Piece]:
        rest = self._input.push("", last=True) if self._input else ""
        self._input = None
        return [("arguments", rest)] if rest else []


class _Input:
    """The first string in a JSON object. What is no such object is the input as it stands."""

    def __init__(self) -> None:
        self._state = "opening"
        self._held = ""

    def push(self, text: str, last: bool = False) -> str:
        text = self._held + text
        self._held = ""
        if self._state == "opening":
            if opening := _OPENING.match(text, endpos=_LONGEST_OPENING):
                self._state = "string"
                text = text[opening.end() :]
            elif last or len(text) >= _LONGEST_OPENING:
                self._state = "raw"
            else:
                self._held = text
        if self._state == "string":
            return self._unescape(text, last)
        return text if self._state == "raw" else ""

    def _unescape(self, text: str, last: bool) -> str:
        parts = []
        for part in _STRING_PART.finditer(text):
            if part[0] == '"':
                self._state = "ended"
                break
            if part[0][0] == "\\" and not last and len(text) - part.start() < _LONGEST_ESCAPE:
                self._held = text[part.start() :]  # it may be the start of a longer escape
                break
            parts.append(json.loads(f'"{part[0]}"') if part["escape"] else part[0])
        return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
