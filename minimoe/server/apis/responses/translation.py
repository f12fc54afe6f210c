"""A request to /v1/responses, restated as a chat request."""

from minimoe.server.apis.responses.schema import InputItem, ResponsesRequest, TextPart
from minimoe.server.apis.schema import Object


def with_chat_fields(body: ResponsesRequest) -> ResponsesRequest:
    """A copy in which each option that chat names differently has chat's name too."""
    wants_logprobs = body.top_logprobs > 0 or "message.output_text.logprobs" in body.include
    renamed = {
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": body.text.format,
        "logprobs": body.logprobs or wants_logprobs,
    }
    return body.model_copy(update={name: value for name, value in renamed.items() if value is not None})


def function_tools(body: ResponsesRequest) -> list[Object]:
    """Clients list hosted tools, such as web search, beside their functions. Nobody here runs those."""
    return [tool for tool in body.tools if tool.get("type") in ("function", None)]


def chat_tools(body: ResponsesRequest) -> list[Object]:
    functions = ({key: tool[key] for key in tool if key != "type"} for tool in function_tools(body))
    return [{"type": "function", "function": function} for function in functions]


def chat_messages(body: ResponsesRequest) -> list[Object]:
    if not body.input:
        raise ValueError("the input is empty")
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages: list[Object] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for i, item in enumerate(items):
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif item.type == "function_call":
            if not item.name:
                raise ValueError(f"input[{i}] is a function call with no name")
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            if text := _text(item.content or item.summary):
                _assistant_turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = text
        elif item.role == "assistant":
            _assistant_turn(messages, "content")["content"] = _text(item.content)
        elif item.role:
            messages.append({"role": item.role, "content": _text(item.content)})
        else:
            raise ValueError(f"input[{i}] is a message with no role")
    return messages


def _assistant_turn(messages: list[Object], *lacking: str) -> Object:
    """One turn comes as several items: the last turn if it still lacks these fields, else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & lacking:
        messages.append({"role": "assistant"})
    return messages[-1]


def _text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
