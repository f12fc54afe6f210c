"""A request to /v1/messages, restated as a chat. What a turn becomes depends on no later turn."""

import base64
import json
import re
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import orjson

from minimoe.engine.limits import ContextLengthError
from minimoe.engine.params import StructuredOutputsParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.messages.schema import Block, CountRequest, MessagesRequest, Source, Tool
from minimoe.server.apis.model import ServedModel, check_tool_name
from minimoe.server.apis.schema import Object

SIGNATURE = "minimoe:"  # followed by the thought in base64, if the block itself leaves it out
# Claude Code opens its system prompt with this line, which can differ in each request and defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_OTHER_SERVERS_BLOCKS = ("redacted_thinking", "_tool_use", "_tool_result")  # how their types end
_MODES: Object = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_BUDGETS = {"low": 4096, "medium": 16384}  # a thinking budget below which that effort is meant


def message_job(model: ServedModel, body: MessagesRequest) -> Job:
    fields = {name: getattr(body, name) for name in ("temperature", "top_k", "top_p", "cache_salt")}
    fields |= {"stop": body.stop_sequences, "structured_outputs": _answer_form(body)}
    try:
        job = model.from_chat(_chat(model, body), model.params(fields))
    except ContextLengthError as error:  # agents compact the conversation when they read these words
        raise ContextLengthError(f"prompt is too long: {error}") from None
    if body.max_tokens is not None:  # agents always ask for tens of thousands, whatever room is left
        job.params.max_tokens = min(body.max_tokens, model.limits.max_model_len - len(job.prompts[0].ids))
    return job


def count_tokens(model: ServedModel, body: CountRequest) -> bytes:
    ids = model.counted(partial(model.render, _chat(model, body), _answer_form(body)))
    return orjson.dumps({"input_tokens": len(ids)})


def _answer_form(body: CountRequest) -> StructuredOutputsParams | None:
    form = body.output_config.format or body.output_format
    return StructuredOutputsParams(json=form.definition) if form else None


def _chat(model: ServedModel, body: CountRequest) -> Chat:
    if not (body.model or "").startswith("claude-"):  # agents fall back on such names for small tasks
        model.check_name(body.model)
    reader = _Reader(body.tools)
    system = [_BILLING_LINE.sub("", part) for part in reader.parts(body.system, "system")]
    messages = [{"role": "system", "content": list(filter(None, system))}] if any(system) else []
    for role, turns in groupby(enumerate(body.messages), lambda entry: entry[1].role):
        located = [(f"messages[{i}]", block) for i, turn in turns for block in _blocks(turn.content)]
        messages += reader.assistant(located) if role == "assistant" else reader.others(role, located)
    variables = dict(body.chat_template_kwargs)
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        variables["continue_final_message"] = True
    choice = body.tool_choice
    return Chat(
        messages,
        list(reader.functions.values()),
        variables,
        _effort(body),
        tool_choice=_MODES[choice.type],
        allowed_tools=[str(choice.name)] if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        unlisted_tools=reader.deferred,
    )


def _effort(body: CountRequest) -> str:
    thinking = body.thinking
    if thinking is None:
        return body.output_config.effort or "none"
    if thinking.type == "disabled":
        return "none"
    budget = _BUDGETS["low"] if thinking.budget_tokens is None else thinking.budget_tokens
    return body.output_config.effort or next((name for name in _BUDGETS if budget < _BUDGETS[name]), "high")


def _blocks(content: str | list[Block] | Block) -> list[Block]:
    if isinstance(content, str):
        return [Block(type="text", text=content)] if content else []
    return content if isinstance(content, list) else [content]


class _Reader:
    """Turns blocks into messages. A deferred tool is described where a block first offers it, not on top."""

    def __init__(self, tools: list[Tool]) -> None:
        self.functions: dict[str, Object] = {}
        self.deferred: set[str] = set()
        self._described: set[str] = set()
        nobody_searches = any(tool.type.startswith("tool_search") for tool in tools)  # that tool is hosted
        for i, tool in enumerate(tools):
            self._add(tool, f"tools[{i}]", deferred=tool.defer_loading and not nobody_searches)

    def _add(self, tool: Tool, where: str, deferred: bool) -> None:
        if tool.type.startswith(_HOSTED_TOOLS):
            return
        if tool.type != "custom":
            raise ValueError(f"{where} has the type {tool.type!r}: give it an input_schema instead")
        name = check_tool_name(tool.name, where)
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()]
        description = "\n".join([tool.description or "", *examples])
        function = {"name": name, "description": description, "parameters": tool.input_schema}
        self.functions[name] = {"type": "function", "function": function | {"strict": tool.strict}}
        if len(self.functions) > bounds.TOOLS:
            raise ValueError(f"with those in messages, the tools are over the limit of {bounds.TOOLS}")
        if deferred:
            self.deferred.add(name)

    def assistant(self, blocks: list[tuple[str, Block]]) -> list[Object]:
        message: Object = {}
        for where, block in blocks:
            if block.type == "thinking":
                message.setdefault("reasoning", []).append(block.thinking or _thought(block.signature))
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                message.setdefault("tool_calls", []).append({"id": block.id, "function": function})
            elif not block.type.endswith(_OTHER_SERVERS_BLOCKS):
                message.setdefault("content", []).extend(self.parts([block], where))
        return [{"role": "assistant", **message}] if message else []

    def others(self, role: str, blocks: list[tuple[str, Block]]) -> list[Object]:
        messages: list[Object] = []
        for where, block in blocks:
            if block.type == "tool_result":
                parts = ["[The call failed.]"] * block.is_error + self.parts(block.content, where, True)
                messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
                continue
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += self.parts([block], where)
        return messages

    def parts(self, content: str | list[Block] | Block, where: str, in_result: bool = False) -> list[Any]:
        """Each is text, or in a result the type of something that the model will be told was left out."""
        parts: list[Any] = []
        for block in _blocks(content):
            source = block.source
            if block.type == "text":
                parts.append(block.text)
            elif block.type == "search_result":
                parts += [block.title, str(source), *self.parts(block.content, where, in_result)]
            elif isinstance(source, Source) and source.type in ("text", "content"):  # a document
                parts += filter(None, (block.title, block.context, source.data))
                parts += self.parts(source.content, where, in_result)
            elif block.type in ("tool_reference", "tool_addition"):
                parts.append(self._offer(block, where))
            elif block.type == "tool_removal":
                parts.append(f"The function {block.tool.name} can no longer be called.")
            elif in_result:
                parts.append({"type": block.type})
            else:
                raise ValueError(f"{where} has a block of type {block.type!r}: only text works")
        return parts

    def _offer(self, block: Block, where: str) -> str:
        name = block.tool_name or block.tool.name
        if definition := block.tool.definition:
            name = definition.name
            self._add(definition, where, deferred=name in self.deferred or name not in self.functions)
        if name not in self.deferred or name in self._described:  # or a short body could make a huge prompt
            return f"The function {name} can be called."
        self._described.add(name)
        function = {key: value for key, value in self.functions[name]["function"].items() if value}
        return f"This function can now be called too: {json.dumps(function, ensure_ascii=False)}"


def _thought(signature: str) -> str:
    with suppress(ValueError):
        if signature.startswith(SIGNATURE):
            return base64.b64decode(signature.removeprefix(SIGNATURE)).decode()
    return ""
