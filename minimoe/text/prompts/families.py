"""What each family's template needs done to a conversation, for the model to see all of it."""

import json
from collections import defaultdict, deque
from typing import Any

from minimoe.text.messages import REASONING_KEYS, Turn
from minimoe.text.prompts.parameters import inline_parameters, typescript
from minimoe.text.schemas import field
from minimoe.text.syntaxes import DEEPSEEK, GEMMA, CallSyntax

_DEVELOPER = "<|start|>developer<|message|>"
_LATE = "\udc01"  # marks a user's turn that stands for a developer's; it is in no valid text
# The wording that DeepSeek-V3.1 was trained on, as its model card specifies it.
_DEEPSEEK_TOOLS = """## Tools
You have access to the following tools:

{tools}IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>\
{{additional_tool_calls}}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""


class Family:
    """Most templates. The turns and tools are copies, which may be edited."""

    edits: tuple[tuple[str, str], ...] = ()  # to the template's source, where it has these words

    def __init__(self, source: str, syntax: CallSyntax | None) -> None:
        for old, new in self.edits:
            source = source.replace(old, new)
        self.source = source
        self._syntax = syntax

    def fit(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        if tools and "tools" not in self.source:
            raise ValueError("this model's chat template has no place for tools")
        walks_arguments = self._syntax and (self._syntax.entry or self._syntax is GEMMA)
        for turn in turns:
            functions = [call["function"] for call in turn.get("tool_calls", ())]
            for function in functions:
                if walks_arguments and not isinstance(function["arguments"], dict):  # a call that was broken
                    function["arguments"] = {"arguments": function["arguments"]}
            if functions and "tool_calls" not in self.source:  # Granite reads them from the content
                del turn["tool_calls"]
                turn["content"] += (self._syntax.opening if self._syntax else "<tool_call>") + _json(
                    functions
                )
        return turns

    def late_instruction(self, text: str) -> Turn:
        """The turn for a system message that is not the first, where the template has none."""
        return {"role": "user", "content": text}

    def finish(self, prompt: str, answer_schema: Any) -> str:
        return prompt


class _DeepSeek(Family):
    """Its template prints no tools: they go after the system prompt."""

    def fit(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        if not tools:
            return turns
        listed = "".join(
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
            f"Parameters: {_json(function.get('parameters', {}))}\n\n"
            for function in (tool["function"] for tool in tools)
        )
        system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
        return [{"role": "system", "content": f"{system}\n\n{_DEEPSEEK_TOOLS.format(tools=listed)}"}, *turns]


class _Gemma(Family):
    """Its template prints a turn's text after the results of its calls, and then ends the turn too soon."""

    edits = (  # these loops go on past what they seek, which takes time in the square of the turns
        ("if ns_tool_scan.stopped -%}", "if ns_tool_scan.stopped -%}{%- break -%}"),
        ("{%- if not next_nt.found -%}", "{%- if next_nt.found -%}{%- break -%}{%- else -%}"),
    )

    def fit(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        for tool in tools:
            for parameter in inline_parameters(tool["function"]):
                if "anyOf" in parameter:  # it has no way to print a union
                    parameter["description"] = (
                        f"{parameter.get('description', '')} {typescript(parameter)}".strip()
                    )
        fitted = []
        for turn in super().fit(turns, tools):
            if turn["content"] and "tool_calls" in turn:
                fitted += [turn, {"role": "assistant", "content": "", "tool_calls": turn.pop("tool_calls")}]
            else:
                fitted.append(turn)
        return fitted


class _Harmony(Family):
    """gpt-oss. Where its template parts from Harmony's format document, the document wins."""

    edits = (
        ("message.content|tojson", "message.content"),  # a tool's result is text already
        # For each call it reads all later turns, in search of an answer.
        ("for future_message in loop_messages[loop.index:]", "for future_message in message.later_answers"),
    )

    def fit(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        for function in (tool["function"] for tool in tools):
            function.setdefault("description", "")
            for parameter in inline_parameters(function):
                parameter["type"] = [typescript(parameter)]  # it prints a list of types as they stand
            for parameter in field(field(function, "parameters", dict), "properties", dict).values():
                lists_values = isinstance(parameter, dict) and parameter.get("enum")
                if lists_values and not isinstance(parameter.get("default", ""), str):
                    parameter["default"] = _json(parameter["default"])  # it joins this to a string
        turns = _one_call_a_turn(turns)
        answers: list[Turn] = []
        for turn in reversed(turns):
            if "tool_calls" in turn:
                turn["later_answers"] = answers
            elif turn["role"] == "assistant":
                answers = [{"role": "assistant"}]
        return turns

    def late_instruction(self, text: str) -> Turn:
        return {"role": "user", "content": _LATE + text}

    def finish(self, prompt: str, answer_schema: Any) -> str:
        if answer_schema is not None:  # it ends the first developer message, which follows the system's
            section = f"# Response Formats\n\n## response\n\n{_json(answer_schema, separators=(',', ':'))}"
            system, end, rest = prompt.partition("<|end|>")
            developer = _DEVELOPER
            if rest.startswith(_DEVELOPER):
                developer, _, rest = rest.partition(end)
                developer = developer.rstrip("\n") + "\n\n"
            prompt = system + end + developer + section + end + rest
        return prompt.replace(f"<|start|>user<|message|>{_LATE}", _DEVELOPER).replace(_LATE, "")


def family_of(source: str, syntax: CallSyntax | None) -> Family:
    if "<|channel|>" in source:
        return _Harmony(source, None)
    if syntax is DEEPSEEK and "tools" not in source:
        return _DeepSeek(source, syntax)
    return _Gemma(source, syntax) if syntax is GEMMA else Family(source, syntax)


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """gpt-oss's template reads a turn's first call alone, and names a result after the call before it."""
    groups: list[tuple[Turn, list[Turn]]] = []  # each turn, and the results that follow it
    for turn in turns:
        if turn["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    fitted = []
    for turn, results in groups:
        if "tool_calls" not in turn:
            fitted.append(turn)
            continue
        by_id: dict[str, deque[Turn]] = defaultdict(deque)
        ids = {str(call.get("id")) for call in turn["tool_calls"]}
        for result in results:
            call_id = str(result.get("tool_call_id"))
            by_id[call_id if call_id in ids else ""].append(result)
        said = "\n\n".join(filter(None, (turn.get(REASONING_KEYS[0]), turn["content"])))
        for call in turn["tool_calls"]:
            fitted.append({"role": "assistant", "content": said, "tool_calls": [call]})
            said = ""
            if own := by_id[str(call.get("id"))] or by_id[""]:
                fitted.append(own.popleft())
        fitted += [result for rest in by_id.values() for result in rest]
    return fitted


def _json(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, **options)
