"""The body of a request."""

from typing import Literal

from pydantic import Field

from minimoe.server import bounds
from minimoe.server.apis.openai.schema import Conversational, ResponseFormat, ResponsesTool
from minimoe.server.apis.schema import List, Map, Schema, Text


class InputItem(Schema):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text | List[Map] = ""
    summary: List[Map] = Field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Text = "{}"
    input: Text = ""
    output: Text | List[Map] = ""
    tools: List[ResponsesTool] = Field(default_factory=list, max_length=bounds.TOOLS)


class Reasoning(Schema):
    effort: str | None = None


class TextOptions(Schema):
    format: ResponseFormat | None = None


class ResponsesRequest(Conversational):
    unsupported = Conversational.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation")),
        **{"background": False, "context_management": []},
    }

    input: Text | List[InputItem]
    instructions: Text | None = None
    tools: List[ResponsesTool] = Field(default_factory=list, max_length=bounds.TOOLS)
    max_output_tokens: int | None = Field(None, ge=0)
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: List[str] = Field(default_factory=list)
    metadata: Map = Field(default_factory=dict)
    n: int = Field(1, ge=1, le=1, description="A response has no choices.")
