"""The bodies of requests. Ranges that the Python API shares are checked there, by `SamplingParams`."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from minimoe.server import bounds
from minimoe.server.apis.schema import (
    Addressed,
    List,
    Map,
    Object,
    Schema,
    StopStrings,
    Text,
    Tokens,
    TokenSet,
)


def _shape(*required: str, **properties: Any) -> Object:
    return {"type": "object", "required": list(required), "properties": properties}


# Messages and tools stay as they came, because templates print them key by key. These only document them.
_STRING = {"type": "string"}
_PART = _shape("type", "text", type={"const": "text"}, text=_STRING)
_CALL = _shape(id=_STRING, function=_shape("name", name=_STRING, arguments=_STRING), custom=_shape("name"))
_FUNCTION = {"name": _STRING, "description": _STRING, "parameters": _shape(), "strict": {"type": "boolean"}}
_MESSAGE = _shape(
    "role",
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content={"anyOf": [_STRING, {"type": "array", "items": _PART}, {"type": "null"}]},
    reasoning=_STRING,
    tool_calls={"type": "array", "items": _CALL},
    tool_call_id=_STRING,
)
_KINDS = {
    "function": _shape("name", **_FUNCTION),
    "custom": _shape("name", name=_STRING, description=_STRING),
}
Message = Annotated[Map, WithJsonSchema(_MESSAGE)]
ChatTool = Annotated[Map, WithJsonSchema(_shape("type", type={"enum": list(_KINDS)}, **_KINDS))]
ResponsesTool = Annotated[Map, WithJsonSchema(_shape("type", type=_STRING, **_FUNCTION))]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Schema):
    unsupported = {"structural_tag": None, "whitespace_pattern": None, "disable_any_whitespace": False}

    json_schema: Text | Map | None = Field(None, alias="json")
    regex: Text | None = None
    choice: List[Text] | None = Field(None, max_length=bounds.CONTAINERS)
    json_object: bool | None = None
    grammar: Text | None = None


class JsonSchema(Schema):
    name: str | None = None
    strict: bool | None = Field(None, description="A schema is enforced either way.")
    definition: Map | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """Chat puts the schema under `json_schema`, and Responses beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampled(Addressed):
    """What all three generating routes take."""

    unsupported = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
        **dict.fromkeys(("logits_processors", "structural_tag")),
        **dict.fromkeys(("use_beam_search", "grammar_lazy"), False),
        **dict.fromkeys(("best_of", "length_penalty"), 1),
        "truncation_side": "left",
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=bounds.CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: str | StopStrings | None = None
    stop_token_ids: TokenSet | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: Object | None = Field(
        None,
        max_length=bounds.TOKEN_IDS,
        description="From token ids, as strings, to numbers from -100 to 100.",
    )
    allowed_token_ids: TokenSet | None = None
    bad_words: List[Annotated[str, Field(max_length=bounds.BAD_WORD_LENGTH)]] | None = Field(
        None, max_length=bounds.BAD_WORDS
    )
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: str | None = None
    routed_experts_prompt_start: int = Field(0, ge=0)
    prompt_logprobs: int | None = Field(None, ge=0)
    detokenize: bool = True
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat | None = None
    # SGLang's and llama.cpp's names for structured outputs
    json_schema: Text | Map | None = None
    regex: Text | None = None
    grammar: Text | None = None
    ebnf: Text | None = None


class CompletionRequest(Sampled):
    unsupported = Sampled.unsupported | {"suffix": "", "prompt_embeds": None}

    prompt: Text | Tokens | List[Text] | List[Tokens] = Field(union_mode="left_to_right")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True


class Templated(Schema):
    """What shapes a chat prompt, besides its messages and tools."""

    reasoning_effort: str | None = None
    chat_template_kwargs: Map = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: List[Map] | None = None


class ToolName(Schema):
    name: str


class NamedTool(Schema):
    """Chat puts the name under `function` or `custom`, and Responses beside `type`."""

    type: str
    function: ToolName | None = None
    custom: ToolName | None = None
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedTool] = Field(default_factory=list, max_length=bounds.TOOLS)


class ToolChoice(NamedTool, AllowedTools):
    """Chat puts the list under `allowed_tools`, and Responses beside `type`."""

    type: Literal["function", "custom", "allowed_tools"]
    allowed_tools: AllowedTools | None = None


class Conversational(Sampled, Templated):
    unsupported = Sampled.unsupported | {"chat_template": None, "add_special_tokens": False, "echo": False}

    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)


class ChatRequest(Conversational):
    unsupported = Conversational.unsupported | {
        **dict.fromkeys(("audio", "function_call", "web_search_options", "moderation")),
        **{"functions": [], "modalities": ["text"]},
    }

    messages: List[Message] = Field(min_length=1)
    tools: List[ChatTool] = Field(default_factory=list, max_length=bounds.TOOLS)
