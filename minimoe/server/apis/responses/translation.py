"""A request to /v1/responses, restated as a chat request."""

from bisect import bisect_left
from collections.abc import Iterator

from minimoe.engine.limits import ContextLengthError
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel, check_tool_name
from minimoe.server.apis.openai.translation import chat_job, flat_name
from minimoe.server.apis.responses.schema import InputItem, ResponsesRequest
from minimoe.server.apis.schema import Object

_RUN_BY_CLIENTS = ("function", "custom", "namespace", None)


def with_chat_fields(body: ResponsesRequest) -> ResponsesRequest:
    """A copy in which each option that chat names differently has chat's name too, and with no hosted tools.

    Clients list those, such as web search, beside their own. Nobody here runs them.
    """
    items = [] if isinstance(body.input, str) else body.input
    tools = body.tools + [tool for item in items for tool in item.tools]
    wants_logprobs = body.top_logprobs > 0 or "message.output_text.logprobs" in body.include
    renamed = {
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": body.text.format,
        "logprobs": body.logprobs or wants_logprobs,
        "tools": [tool for tool in tools if tool.get("type") in _RUN_BY_CLIENTS],
    }
    return body.model_copy(update={name: value for name, value in renamed.items() if value is not None})


def response_job(model: ServedModel, body: ResponsesRequest) -> tuple[Job, dict[str, Object]]:
    """The job, and for each tool in a namespace, the fields that name it in a call."""
    tools, namespaced = _chat_tools(body)
    messages = _chat_messages(body)
    try:
        return chat_job(model, body, messages, tools), namespaced
    except ContextLengthError:
        questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if body.truncation == "disabled" or not questions:
            raise

    def job_from(start: int) -> Job:
        return chat_job(model, body, messages[: questions[0]] + messages[start:], tools)

    def fits(start: int) -> bool:
        try:
            return bool(job_from(start))
        except ContextLengthError:
            return False

    return job_from(questions[bisect_left(questions, True, hi=len(questions) - 1, key=fits)]), namespaced


def _chat_tools(body: ResponsesRequest) -> tuple[list[Object], dict[str, Object]]:
    tools: list[Object] = []
    namespaced: dict[str, Object] = {}
    for tool in body.tools:
        for namespace, member in _members(tool):
            if len(tools) == bounds.TOOLS:
                raise ValueError(f"with those in namespaces, the tools are over the limit of {bounds.TOOLS}")
            fields = {key: value for key, value in member.items() if key != "type"}
            if namespace:
                fields["name"] = flat_name(namespace, check_tool_name(member.get("name"), "each tool"))
                namespaced[fields["name"]] = {"namespace": namespace, "name": member.get("name")}
            kind = "custom" if member.get("type") == "custom" else "function"
            tools.append({"type": kind, kind: fields})
    return tools, namespaced


def _members(tool: Object) -> Iterator[tuple[str | None, Object]]:
    """A namespace's tools, the first of which also carries its description. Any other tool is its own."""
    if tool.get("type") != "namespace":
        yield None, tool
        return
    name = check_tool_name(tool.get("name"), "a namespace")
    members = tool.get("tools")
    if not isinstance(members, list) or not all(isinstance(member, dict) for member in members):
        raise ValueError(f"the namespace {name} needs a list of tools")
    for i, member in enumerate(members):
        descriptions = [tool.get("description") if i == 0 else None, member.get("description")]
        yield name, member | {"description": "\n".join(str(text) for text in descriptions if text)}


def _chat_messages(body: ResponsesRequest) -> list[Object]:
    if not body.input:
        raise ValueError("the input is empty")
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages: list[Object] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for i, item in enumerate(items):
        if item.type.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type.endswith("_call"):
            _assistant_turn(messages).setdefault("tool_calls", []).append(_call(item, f"input[{i}]"))
        elif item.type == "reasoning":
            if thought := item.content or item.summary:
                _assistant_turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = thought
        elif item.type == "additional_tools":
            continue
        elif item.role == "assistant":
            _assistant_turn(messages, "content")["content"] = item.content
        elif item.role:
            messages.append({"role": item.role, "content": item.content})
        else:
            raise ValueError(f"input[{i}] is a message with no role")
    return messages


def _call(item: InputItem, where: str) -> Object:
    if not item.name:
        raise ValueError(f"{where} is a call with no name")
    name = flat_name(item.namespace, item.name)
    if item.type == "custom_tool_call":
        return {"id": item.call_id, "type": "custom", "custom": {"name": name, "input": item.input}}
    return {"id": item.call_id, "type": "function", "function": {"name": name, "arguments": item.arguments}}


def _assistant_turn(messages: list[Object], *lacking: str) -> Object:
    """One turn comes as several items: the last turn if it still lacks these fields, else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & lacking:
        messages.append({"role": "assistant"})
    return messages[-1]
