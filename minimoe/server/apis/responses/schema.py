"""The body of a request."""

from typing import Literal

from pydantic import Field

from minimoe.server import bounds
from minimoe.server.apis.openai.schema import Conversational, ResponseFormat, ResponsesTool
from minimoe.server.apis.schema import List, Object, Schema


class TextPart(Schema):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"] = "text"
    text: str


class InputItem(Schema):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | List[TextPart] = ""
    summary: List[TextPart] = Field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | List[TextPart] = ""


class Reasoning(Schema):
    effort: str | None = None


class TextOptions(Schema):
    unsupported = {"verbosity": "medium"}

    format: ResponseFormat | None = None


class ResponsesRequest(Conversational):
    unsupported = Conversational.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation")),
        **{"background": False, "truncation": "disabled", "context_management": []},
    }

    input: str | List[InputItem]
    instructions: str | None = None
    tools: List[ResponsesTool] = Field(default_factory=list, max_length=bounds.TOOLS)
    max_output_tokens: int | None = Field(None, ge=0)
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: List[str] = Field(default_factory=list)
    metadata: Object = Field(default_factory=dict)
    n: int = Field(1, ge=1, le=1, description="A response has no choices.")
