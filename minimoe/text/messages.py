"""Messages and tools as clients send them, checked and put in one form."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

Message = Mapping[str, Any]
Turn = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each is some template's name for it


def read_messages(messages: Any, roles: Collection[str]) -> list[Turn]:
    """Copies whose content is a string and whose calls have parsed arguments. Bad ones raise `ValueError`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a non-empty list")
    return [_turn(message, f"messages[{i}]", roles) for i, message in enumerate(messages)]


def read_tools(tools: Any) -> list[Turn]:
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list")
    return [_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools or ())]


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A deep copy in which every string is changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, list | tuple) else value


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: it holds {text[error.start]!r}") from None
    return text


def _mend_unicode(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _turn(message: Message, where: str, roles: Collection[str]) -> Turn:
    turn = _fields(message, where)
    role = turn.get("role")
    if not isinstance(role, str) or role not in roles:
        raise ValueError(f"{where} has the role {role!r}; the roles are {', '.join(ROLES)}")
    if "content" not in turn and role not in ("assistant", "tool"):
        raise ValueError(f"{where} has no content")
    turn["content"] = _text(turn.get("content", ""), f"{where}.content", is_result=role == "tool")
    reasonings = [_text(turn.pop(key), f"{where}.{key}") for key in REASONING_KEYS if key in turn]
    if reasoning := next(filter(None, reasonings), None):
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{where}.tool_calls must be a list")
        turn["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    # What a tool or the model wrote comes back on every later turn, so half an emoji must not be an error.
    return map_text(turn, _mend_unicode) if role in ("assistant", "tool") else turn


def _fields(value: Any, where: str) -> Turn:
    """A copy without the nulls, which mean absent."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must be an object, not {type(value).__name__}")
    return {key: field for key, field in value.items() if field is not None}


def _text(content: Any, where: str, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f"{where} must be a string or a list of text parts")
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else _fields(part, f"a part of {where}")
        kind = fields.get("type")
        if isinstance(text := fields.get("text", fields.get("refusal")), str):
            texts.append(text)
        elif not is_result:
            raise ValueError(f"{where} has a part of type {kind!r} with no text: only text works")
        elif "text" not in str(kind):
            what = "An image" if "image" in str(kind) else "A file"
            texts.append(f"[{what} was left out here: you can only read text.]")
    return "\n".join(texts)


def _tool(tool: Any, where: str) -> Turn:
    """A tool or a call as `{"type": "function", "function": {"name": ...}}`."""
    fields = _fields(tool, where)
    if "function" not in fields:
        fields = {"type": fields.pop("type", "function"), "function": fields}
    fields["function"] = _fields(fields["function"], f"{where}.function")
    fields.setdefault("type", "function")
    if fields["type"] != "function" or not isinstance(fields["function"].get("name"), str):
        raise ValueError(f"{where} must be a function with a name")
    return fields


def _call(call: Any, where: str) -> Turn:
    fields = _tool(call, f"a call in {where}")
    arguments = fields["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's broken JSON goes back as it came
            arguments = json.loads(arguments)
    return fields | {"function": {"name": fields["function"]["name"], "arguments": arguments}}
