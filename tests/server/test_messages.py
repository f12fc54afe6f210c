"""Anthropic's Messages API, through its SDK."""

from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.scripted import CITY, QUESTION, TOOLS, events
from tests.text.writing import THOUGHTS, write_calls

PATH = "/v1/messages"
WEATHER = {"name": "weather", "description": "The weather in a city", "input_schema": CITY}
EVENT = TypeAdapter(RawMessageStreamEvent)
OSLO = ("weather", {"city": "Oslo"})
ASK = {"model": "model", "max_tokens": 1000}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def after_a_call(**result):
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", **result}
    return [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def both_ways(server, messages=QUESTION, **fields):
    whole = server.anthropic.messages.create(messages=messages, **ASK | fields)
    with server.anthropic.messages.stream(messages=messages, **ASK | fields) as stream:
        return whole, stream.get_final_message()


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("family", ["harmony", "qwen"])
def test_a_tool_loop_with_the_stream_helper(scripted, family, display):
    server = scripted(family)
    final = "<|channel|>final<|message|>" * (family == "harmony")
    server.say_in_turn(THOUGHTS[family] + write_calls(family, OSLO), f"{final}It snows.")
    fields = ASK | {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    messages = list(QUESTION)
    with server.anthropic.messages.stream(messages=messages, **fields) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (call.name, call.input, first.stop_reason) == (*OSLO, "tool_use")
    assert thought.thinking == ("Hm." if display == "summarized" else "")
    first_prompt = server.prompt
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    with server.anthropic.messages.stream(messages=messages, **fields) as stream:
        assert "".join(stream.text_stream) == "It snows."
        assert stream.get_final_message().stop_reason == "end_turn"
    assert server.prompt.startswith(first_prompt)
    assert all(part in server.prompt.removeprefix(first_prompt) for part in ("Hm.", "Oslo", "Snow"))


@pytest.mark.parametrize("per_step", [1, 1000])
def test_the_events_are_complete_and_have_the_sdks_types(scripted, per_step):
    server = scripted("qwen", f"{THOUGHTS['qwen']}Wait.{write_calls('qwen', OSLO, OSLO)}")
    server.engine.tokens_per_step = per_step
    fields = THINK | {"tools": [WEATHER]}
    response = server.post(PATH, stream=True, **fields)
    stream = [EVENT.validate_python(event) for event in events(response)]
    assert [line[7:] for line in response.text.split("\n") if line[:7] == "event: "] == [
        e.type for e in stream
    ]
    names = [event.delta.type if event.type == "content_block_delta" else event.type for event in stream]
    blocks = [
        ["thinking_delta", "signature_delta"],
        ["text_delta"],
        ["input_json_delta"],
        ["input_json_delta"],
    ]
    inner = [name for deltas in blocks for name in ("content_block_start", *deltas, "content_block_stop")]
    assert [name for name, _ in groupby(names)] == ["message_start", *inner, "message_delta", "message_stop"]
    whole = Message.model_validate(server.post(PATH, **fields).json())
    _, streamed = both_ways(server, **fields)
    for message in whole, streamed:
        thought, answer, *calls = message.content
        assert (thought.thinking, answer.text, [call.input for call in calls]) == (
            "Hm.",
            "Wait.",
            [OSLO[1]] * 2,
        )
        usage = message.usage
        assert (usage.cache_read_input_tokens, usage.output_tokens) == (1, len(server.engine.script))
        assert usage.input_tokens + 1 == len(server.engine.submits[-1].prompts[0])


def test_it_makes_the_prompt_that_chat_makes_and_counts_it(scripted):
    server = scripted("qwen")
    cached = {"cache_control": {"type": "ephemeral"}}
    messages = after_a_call(content=[text("Snow")], **cached)
    messages[-1]["content"].append(text("And now?"))
    messages.append({"role": "system", "content": [text("It is late.")]})
    system = [text("x-anthropic-billing-header: cch=1;"), text("One"), text("Two") | cached]
    fields = {"model": "claude-haiku-4-5", "system": system, "messages": messages}
    fields["tools"] = [WEATHER | cached, {"type": "web_search_20250305", "name": "web_search"}]
    beta = {"betas": ["any"], "context_management": {"edits": []}, "metadata": {"user_id": "1"}}
    server.anthropic.beta.messages.create(max_tokens=5, **fields, **beta)
    [ids] = server.engine.submits[-1].prompts
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == len(ids)
    chat = [
        {"role": "system", "content": "One\nTwo"},
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]},
        {"role": "tool", "content": "Snow"},
        {"role": "user", "content": "And now?"},
        {"role": "system", "content": "It is late."},
    ]
    server.post("/v1/chat/completions", messages=chat, tools=TOOLS, reasoning_effort="none")
    assert server.engine.submits[-1].prompts == [ids]


@pytest.mark.parametrize(
    ("fields", "effort", "blocks"),
    [
        ({}, "low", ["text"]),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "low", ["text"]),
        (THINK, "low", ["thinking", "text"]),
        ({"thinking": {"type": "enabled", "budget_tokens": 20000}}, "high", ["thinking", "text"]),
        ({"thinking": {"type": "adaptive"}}, "medium", ["thinking", "text"]),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            "high",
            ["thinking", "text"],
        ),
    ],
)
def test_thinking_sets_the_effort_and_shows_only_if_asked_for(scripted, fields, effort, blocks):
    server = scripted("harmony", THOUGHTS["harmony"] + "<|channel|>final<|message|>Hello")
    assert [block["type"] for block in server.post(PATH, **fields).json()["content"]] == blocks
    assert f"Reasoning: {effort}" in server.prompt


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one two", "end_turn", None)),
        ({"stop_sequences": ["x", " t"]}, ("one", "stop_sequence", " t")),
        ({"stop_sequences": ["on"]}, ("", "stop_sequence", "on")),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
    ],
)
def test_why_it_stops(scripted, fields, expected):
    for message in both_ways(scripted("plain", "one two"), **fields):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_max_tokens_gives_way_to_the_context_and_a_long_prompt_is_named_as_agents_expect(scripted):
    server = scripted("plain", "a" * 100, context=40)
    for message in both_ways(server):
        assert message.stop_reason == "model_context_window_exceeded"
        assert message.usage.input_tokens + 1 + message.usage.output_tokens == 40
    long = [{"role": "user", "content": "a" * 100}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        both_ways(server, long)
    assert server.anthropic.messages.count_tokens(model="model", messages=long).input_tokens > 100


def test_a_prefilled_turn_is_continued(scripted):
    server = scripted("qwen", "\n two")
    for message in both_ways(server, [*QUESTION, {"role": "assistant", "content": "one"}]):
        assert server.prompt.endswith("one") and message.content[0].text == "\n two"


def test_sampling_tool_choice_and_output_format(scripted):
    server = scripted("qwen", write_calls("qwen", OSLO, OSLO))
    tools = [WEATHER, {"name": "clock", "input_schema": {"type": "object"}}]

    def calls_and_grammar(**choice):
        content = server.post(PATH, tools=tools, tool_choice=choice).json()["content"]
        return sum(block["type"] == "tool_use" for block in content), server.engine.submits[-1].grammar

    assert calls_and_grammar(type="auto") == (2, None)
    assert calls_and_grammar(type="none") == (0, None)
    assert calls_and_grammar(type="auto", disable_parallel_tool_use=True) == (1, None)
    assert "clock" in calls_and_grammar(type="any")[1]
    calls, grammar = calls_and_grammar(type="tool", name="weather")
    assert calls == 1 and "weather" in grammar and "clock" not in grammar
    form = {"format": {"type": "json_schema", "schema": CITY}}
    server.post(PATH, output_config=form, temperature=0.5, top_k=3, top_p=0.9)
    submit = server.engine.submits[-1]
    assert (submit.params.temperature, submit.params.top_k, submit.params.top_p) == (0.5, 3, 0.9)
    assert "Oslo" in submit.grammar


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": [text("A map"), IMAGE]}, "A map\n[An image was left out"),
        ({"content": None}, "tool\n<|im_end|>"),
        ({"content": "No such city", "is_error": True}, "[The call failed.]\nNo such city"),
        ({"content": [{"type": "document", "source": {"type": "text", "data": "Snow"}}]}, "Snow"),
        (
            {"content": [{"type": "search_result", "source": "a", "title": "b", "content": [text("c")]}]},
            "b\na\nc",
        ),
    ],
)
def test_any_result_of_a_tool_is_shown(scripted, result, shown):
    server = scripted("qwen")
    assert server.post(PATH, messages=after_a_call(**result)).is_success
    assert shown in server.prompt


def test_a_deferred_tool_is_described_where_it_is_found_so_the_top_stays(scripted):
    server = scripted("qwen", write_calls("qwen", ("clock", {})))
    server.post(PATH, tools=[WEATHER], **THINK)
    before = server.prompt
    clock = {"name": "clock", "description": "The time", "input_schema": {}, "defer_loading": True}
    found = after_a_call(content=[{"type": "tool_reference", "tool_name": "clock"}] * 2)
    [call] = server.post(PATH, tools=[clock, WEATHER], messages=found, **THINK).json()["content"]
    assert server.prompt.startswith(before) and server.prompt.count("The time") == 1
    assert call["name"] == "clock"


def test_a_call_that_is_cut_off_has_no_input(scripted):
    server = scripted("qwen", write_calls("qwen", OSLO))
    message = server.post(PATH, tools=[WEATHER], max_tokens=len(server.engine.script) - 7).json()
    assert (message["content"][0]["input"], message["stop_reason"]) == ({}, "max_tokens")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "'image'"),
        ({"messages": []}, 400, "messages"),
        ({"stop_sequences": ["a"] * 257}, 400, "limit of 256"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, 400, "'x'"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
        ({"model": "other"}, 404, "runs 'model'"),
    ],
)
def test_refusals_have_that_apis_shape(scripted, fields, status, cause):
    response = scripted("qwen").post(PATH, **fields)
    assert response.status_code == status
    assert cause in ErrorResponse.model_validate(response.json()).error.message


def test_a_failure_in_a_stream_is_an_error_event(scripted):
    server = scripted()
    server.engine.error = "it broke"
    assert ErrorResponse.model_validate(events(server.post(PATH, stream=True))[-1]).error.type == "api_error"
    with pytest.raises(anthropic.InternalServerError, match="it broke"):
        both_ways(server)


def test_either_header_carries_the_key(scripted):
    server = scripted(api_key="secret")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        both_ways(server)
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    for credential in {"api_key": "secret"}, {"auth_token": "secret"}:
        assert server.anthropic.with_options(**credential).messages.create(messages=QUESTION, **ASK).content
