"""The bodies of requests to Anthropic's Messages API."""

from typing import Literal

from pydantic import Field

from minimoe.server import bounds
from minimoe.server.apis.schema import Addressed, List, Map, Schema, StopStrings, Text


class Tool(Schema):
    type: str = "custom"  # here that means a function
    name: str | None = None
    description: Text | None = None
    input_schema: Map | None = None
    input_examples: List[Map] | None = None
    strict: bool | None = None
    defer_loading: bool = False


class ToolChange(Schema):
    name: str | None = None
    definition: Tool | None = None


class Source(Schema):
    type: str
    data: Text = ""
    content: "Text | List[Block]" = ""


class Block(Schema):
    """Any kind of content. Its `type` says which fields it has."""

    type: str
    text: Text = ""
    thinking: Text = ""
    signature: Text = ""
    id: str | None = None  # of a call
    name: str | None = None
    input: Map = Field(default_factory=dict)
    tool_use_id: str | None = None  # of a result
    content: "Text | List[Block] | Block" = ""
    is_error: bool = False
    title: Text = ""  # of a document
    context: Text = ""
    source: Text | Source = ""
    tool_name: str | None = None  # of a deferred tool that is now offered
    tool: ToolChange = ToolChange()


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: Text | List[Block] = ""


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputFormat(Schema):
    type: Literal["json_schema"]
    definition: Map = Field(alias="schema")


class OutputConfig(Schema):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Addressed):
    unsupported = {"mcp_servers": []}

    messages: List[Turn] = Field(min_length=1)
    system: Text | List[Block] = ""
    tools: List[Tool] = Field(default_factory=list, max_length=bounds.TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Map = Field(default_factory=dict)


class MessagesRequest(CountRequest):
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stop_sequences: StopStrings | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    cache_salt: str | None = None
