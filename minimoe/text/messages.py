"""Messages as clients send them, put in the form that a chat template reads.

Templates skip what they do not expect, without a word. Whatever one would lose is moved to where
it is read, or refused.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Message = Mapping[str, Any]
Turn = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def fit_to_template(
    template: str, messages: Sequence[Message], tools: Sequence[Message] | None, parse_arguments: bool = True
) -> tuple[list[Turn], list[Turn] | None]:
    """Copies of the messages and tools for this template. Bad ones raise `ValueError`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a non-empty list")
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list")
    turns = [
        _turn(message, f"messages[{i}]", template, parse_arguments) for i, message in enumerate(messages)
    ]
    functions = [_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools or ())]
    if functions and "tools" not in template:
        raise ValueError("this model's chat template has no place for tools")
    if "<|channel|>" in template:
        turns = _for_gpt_oss(turns)
        for tool in functions:
            _fit_function_to_gpt_oss(tool["function"])
    elif "tool_calls" not in template:
        marker = "<|tool_call|>" if "<|tool_call|>" in template else "<tool_call>"
        for turn in turns:
            if calls := turn.pop("tool_calls", None):  # Granite reads them from the content
                turn["content"] += marker + json.dumps([c["function"] for c in calls], ensure_ascii=False)
    return turns, functions or None


def _turn(message: Message, where: str, template: str, parse_arguments: bool) -> Turn:
    turn = _fields(message, where)
    role = turn.get("role")
    if role not in _ROLES and not _names_role(template, role):
        raise ValueError(f"{where} has the role {role!r}; the roles are {', '.join(_ROLES)}")
    if role == "developer" and not _names_role(template, role):
        turn["role"] = "system"
    if "content" not in turn and role != "assistant":
        raise ValueError(f"{where} has no content")
    turn["content"] = _text(turn.get("content", ""), f"{where}.content")
    reasonings = [_text(turn.pop(key), f"{where}.{key}") for key in _REASONING_KEYS if key in turn]
    if reasoning := next(filter(None, reasonings), None):
        turn |= dict.fromkeys(_REASONING_KEYS, reasoning)
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{where}.tool_calls must be a list")
        turn["tool_calls"] = [_call(call, f"{where}.tool_calls", parse_arguments) for call in calls]
    return turn


def _names_role(template: str, role: Any) -> bool:
    return f"== '{role}'" in template or f'== "{role}"' in template


def _fields(value: Any, where: str) -> Turn:
    """A copy without the nulls, which mean absent."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must be an object, not {type(value).__name__}")
    return {key: field for key, field in value.items() if field is not None}


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f"{where} must be a string or a list of text parts")
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else _fields(part, f"a part of {where}")
        if not isinstance(text := fields.get("text", fields.get("refusal")), str):
            raise ValueError(
                f"{where} has a part of type {fields.get('type')!r} with no text: only text works"
            )
        texts.append(text)
    return "".join(texts)


def _tool(tool: Any, where: str) -> Turn:
    """A tool or a call as `{"type": "function", "function": {"name": ...}}`."""
    fields = _fields(tool, where)
    if "function" not in fields:
        fields = {"type": fields.pop("type", "function"), "function": fields}
    fields["function"] = _fields(fields["function"], f"{where}.function")
    if fields.setdefault("type", "function") != "function" or not isinstance(
        fields["function"].get("name"), str
    ):
        raise ValueError(f"{where} must be a function with a name")
    return fields


def _call(call: Any, where: str, parse_arguments: bool) -> Turn:
    fields = _tool(call, f"a call in {where}")
    arguments = fields["function"].get("arguments") or {}
    if parse_arguments and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's broken JSON goes back as it came
            arguments = json.loads(arguments)
    elif not parse_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return fields | {"function": {"name": fields["function"]["name"], "arguments": arguments}}


def _fit_function_to_gpt_oss(function: Turn) -> None:
    """Its template joins these to strings: the description, and the default of an `enum` or a `oneOf`."""
    function.setdefault("description", "")
    schema = function.get("parameters")
    if isinstance(schema, Mapping) and isinstance(schema.get("properties"), Mapping):
        properties = dict(schema["properties"])  # a copy: the grammar reads the original
        for name, field in properties.items():
            lists_values = isinstance(field, Mapping) and (field.get("enum") or field.get("oneOf"))
            if lists_values and not isinstance(field.get("default", ""), str):
                properties[name] = {**field, "default": json.dumps(field["default"])}
        function["parameters"] = {**schema, "properties": properties}


def _for_gpt_oss(turns: list[Turn]) -> list[Turn]:
    """Its template reads one system message, and one call a turn with its result straight after."""
    instructions = [turn["content"] for turn in turns if turn["role"] in ("system", "developer")]
    fitted: list[Turn] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    calls: list[Turn] = []  # not yet placed
    lead: Turn = {}  # what the assistant said before them

    def place(index: int) -> None:
        fitted.append({"role": "assistant", "content": "", "tool_calls": [calls.pop(index)], **lead})
        lead.clear()

    for turn in turns:
        if turn["role"] == "tool" and calls:
            place(next((i for i, call in enumerate(calls) if call.get("id") == turn.get("tool_call_id")), 0))
        while calls and turn["role"] != "tool":
            place(0)
        if "tool_calls" in turn:
            calls += turn["tool_calls"]
            lead["content"] = "\n\n".join(filter(None, (turn.get("thinking"), turn["content"])))
        elif turn["role"] not in ("system", "developer"):
            fitted.append(turn)
    while calls:
        place(0)
    return fitted
