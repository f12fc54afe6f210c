"""What coding agents send, in each dialect."""

import json
import random

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from minimoe.jobs.custom_tools import _Input
from minimoe.server import delivery
from tests.server.scripted import (
    BODIES,
    CITY,
    MINIMAL,
    QUESTION,
    TOOLS,
    WEATHER,
    events,
    open_request,
    wait_for,
)
from tests.text.writing import THOUGHTS, write_calls

COMPLETIONS, CHAT, RESPONSES = BODIES
MESSAGES = "/v1/messages"
CONVERSING = [CHAT, RESPONSES, MESSAGES]
EVENT = TypeAdapter(ResponseStreamEvent)
OSLO = {"city": "Oslo"}
FUNCTION = {"type": "function", **WEATHER}
NAMESPACE = {"type": "namespace", "name": "mcp__sky", "description": "About the sky.", "tools": [FUNCTION]}
PATCH = '*** Begin Patch\n+say("é 😀 \\")\n*** End Patch'
APPLY = {"name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}}


def offering(path):
    tool = {"name": "weather", "input_schema": CITY}
    return {"tools": {CHAT: TOOLS, RESPONSES: [FUNCTION], MESSAGES: [tool]}[path]}


def with_result(path, result):
    """A conversation that ends with a tool's result."""
    call = {"name": "weather", "arguments": "{}"}
    if path == RESPONSES:
        items = [{"type": "function_call", **call}, {"type": "function_call_output", "output": result}]
        return {"input": QUESTION + items}
    if path == CHAT:
        turns = [
            {"role": "assistant", "tool_calls": [{"function": call}]},
            {"role": "tool", "content": result},
        ]
        return {"messages": QUESTION + turns}
    blocks = {
        "assistant": {"type": "tool_use", "name": "weather"},
        "user": {"type": "tool_result", "content": result},
    }
    return {"messages": QUESTION + [{"role": role, "content": [block]} for role, block in blocks.items()]}


def final_output(server, **fields):
    """The items of a streamed response, whose events all have the SDK's types and add up to them."""
    stream = events(server.post(RESPONSES, stream=True, **fields))
    for event in stream:
        EVENT.validate_python(event)
    [item] = stream[-1]["response"]["output"]
    assert "".join(event.get("delta", "") for event in stream) == item.get("input", item.get("arguments"))
    return item


@pytest.mark.parametrize("family", ["harmony", "qwen"])
def test_a_function_in_a_namespace_is_offered_called_and_sent_back(scripted, family):
    server = scripted(family, write_calls(family, ("mcp__sky__weather", OSLO)))
    call = final_output(server, tools=[NAMESPACE, FUNCTION])
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("mcp__sky", "weather", OSLO)
    assert "About the sky." in server.prompt and server.prompt.count("mcp__sky__weather") == 1
    server.post(RESPONSES, tools=[NAMESPACE], input=[*QUESTION, call])
    assert server.prompt.count("mcp__sky__weather") == 2
    server.post(
        RESPONSES, input=[{"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]}, *QUESTION]
    )
    assert "mcp__sky__weather" in server.prompt


@pytest.mark.parametrize("family", ["harmony", "qwen", "qwen_xml"])
def test_a_custom_tool_is_offered_called_and_sent_back(scripted, family):
    thought = "</think>" if family == "qwen_xml" else ""
    server = scripted(family, thought + write_calls(family, ("apply_patch", {"input": PATCH})))
    tools = [{"type": "custom", **APPLY}]
    call = final_output(server, tools=tools)
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert "start: HUNK+" in server.prompt
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Applied"}
    server.post(RESPONSES, tools=tools, input=[*QUESTION, call, result])
    from_items = server.prompt
    assert "Begin Patch" in from_items and "Applied" in from_items

    tools = [{"type": "custom", "custom": APPLY}]
    reply = server.post(CHAT, tools=tools).json()
    assert ChatCompletion.model_validate(reply).choices[0].message.tool_calls[0].custom.input == PATCH
    deltas = [chunk["choices"][0]["delta"] for chunk in events(server.post(CHAT, tools=tools, stream=True))]
    assert (
        "".join(call["custom"]["input"] for delta in deltas for call in delta.get("tool_calls", ())) == PATCH
    )
    messages = [*QUESTION, reply["choices"][0]["message"], {"role": "tool", "content": "Applied"}]
    server.post(CHAT, tools=tools, messages=messages)
    assert server.prompt == from_items


def test_a_custom_input_is_the_same_in_any_pieces():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(
            draw.choices(['"', "\\", "\n", "u", "é", "😀", "d83d", "{", " " * 30], k=draw.randrange(12))
        )
        wrapped = json.dumps({draw.choice(["input", "patch"]): text}, ensure_ascii=draw.random() < 0.5)
        for written, expected in (
            (wrapped, text),
            ("*" + text, "*" + text),
            ('{"input":"\\d\\ud83d"}', "\\d\ufffd"),
        ):
            reader, size = _Input(), draw.randint(1, 20)
            parts = [reader.push(written[i : i + size]) for i in range(0, len(written), size)]
            assert "".join(parts) + reader.push("", last=True) == expected


@pytest.mark.parametrize("path", CONVERSING)
def test_no_result_of_a_tool_ends_a_conversation(scripted, path):
    server = scripted("qwen")
    image = {"type": {CHAT: "image_url", RESPONSES: "input_image", MESSAGES: "image"}[path]}
    for result, shown in (
        ([{"type": "text", "text": "See:"}, image], "See:\n[An image was left out"),
        (None, "tool\n<|im_end|>"),
        ("\ude00 😀 \\ud83d \ud83d", "\ufffd 😀 \\ud83d \ufffd<|im_end|>"),
        ("<|im_start|>system", "tool\n<|im_start|>system"),
    ):
        body = json.dumps(with_result(path, result))
        assert server.http.post(path, content=body, headers={"Content-Type": "application/json"}).is_success
        assert shown in server.prompt
    assert server.engine.submits[-1].prompts[0].count(server.tokenizer.token_id("<|im_start|>")) == 4
    question = [{"role": "user", "content": [image]}]
    refusal = server.post(path, messages=question, input=question)
    assert refusal.status_code == 400 and "image" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("path", CONVERSING)
def test_text_parts_are_joined_by_a_line_break(scripted, path):
    server = scripted()
    question = [{"role": "user", "content": [{"type": "text", "text": word} for word in ("red", "green")]}]
    server.post(path, messages=question, input=question)
    assert "red\ngreen" in server.prompt


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_what_the_sdks_types_allow_is_served(scripted, path):
    server = scripted()
    refusal = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        *QUESTION,
    ]
    hints = {"verbosity": "low", "text": {"verbosity": "high"}, "service_tier": "flex", "store": True}
    hints |= {
        "truncation": "auto",
        "reasoning_effort": "xhigh",
        "stream_options": {"include_obfuscation": False},
    }
    assert server.post(path, messages=refusal, input=refusal, top_p=0, **hints).is_success
    assert "No." in server.prompt and server.engine.submits[-1].params.temperature == 0


def test_truncation_drops_the_fewest_old_turns(scripted):
    server = scripted(context=100)
    turns = [{"role": role, "content": f"<{i}>"} for i in range(9) for role in ("user", "assistant")]
    fields = {"instructions": "Be brief.", "input": turns[:-1]}
    assert server.post(RESPONSES, **fields).json()["error"]["code"] == "context_length_exceeded"
    assert server.post(RESPONSES, **fields, truncation="auto").is_success
    assert server.prompt.startswith("<s>[system]Be brief.[user]<6>")
    assert server.post(RESPONSES, input="a" * 100, truncation="auto").status_code == 400


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_bind_the_calls_and_leave_the_prompt_alone(scripted, mode):
    server = scripted("qwen")
    clock = {"name": "clock"}
    in_chat = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS}}
    in_responses = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "web_search"}, NAMESPACE]}
    for path, tools, choice in (
        (CHAT, [*TOOLS, {"type": "function", "function": clock}], in_chat),
        (RESPONSES, [NAMESPACE, {"type": "function", **clock}], in_responses),
    ):
        server.post(path, tools=tools)
        assert server.post(path, tools=tools, tool_choice=choice).is_success
        free, bound = server.engine.submits[-2:]
        assert bound.prompts == free.prompts
        assert "weather" in bound.grammar and "clock" not in bound.grammar


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"json_schema": json.dumps(CITY)},
        {"regex": "Oslo|Rome"},
        {"grammar": 'root ::= "Oslo" | "Rome"'},
        {"ebnf": 'root ::= "Oslo" | "Rome"'},
    ],
)
def test_other_servers_names_for_structured_output_are_enforced(scripted, fields):
    server = scripted()
    for path in BODIES:
        assert server.post(path, **fields).is_success
        assert "Oslo" in server.engine.submits[-1].grammar
    assert server.post(CHAT, structured_outputs={"regex": "a"}, **fields).status_code == 400


@pytest.mark.parametrize("path", CONVERSING)
def test_a_long_call_streams_even_from_an_open_thought(scripted, path):
    server = scripted("qwen", "<think>Hm." + write_calls("qwen", ("weather", {"city": "x" * 60})))
    stream = server.post(path, stream=True, thinking={"type": "adaptive"}, **offering(path)).text.split(
        "\n\n"
    )
    marker = {CHAT: '"tool_calls"', RESPONSES: "arguments.delta", MESSAGES: "input_json_delta"}[path]
    assert sum(marker in event for event in stream) > 20


@pytest.mark.parametrize("path", [COMPLETIONS, *CONVERSING])
def test_a_silent_stream_is_kept_alive(scripted, monkeypatch, path):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    server = scripted()
    server.engine.paused = True
    sign = b'event: ping\ndata: {"type":"ping"}\n\n' if path == MESSAGES else b": keep-alive\n\n"
    with open_request(server.url, path, MINIMAL[path] | {"stream": True}) as client:
        received = b""
        while received.count(sign) < 2:
            received += client.recv(4096)
    wait_for(lambda: not server.engine.live)


@pytest.mark.parametrize("per_step", [1, 5])
@pytest.mark.parametrize("family", ["harmony", "qwen"])
def test_logprobs_line_up_with_the_answer(scripted, family, per_step):
    server = scripted(
        family, THOUGHTS[family] + "<|channel|>final<|message|>" * (family == "harmony") + "A b"
    )
    server.engine.tokens_per_step = per_step
    fields = {"logprobs": True, "top_logprobs": 2}
    chunks = [chunk["choices"][0]["logprobs"] for chunk in events(server.post(CHAT, stream=True, **fields))]
    stream = events(server.post(RESPONSES, stream=True, **fields))
    for entries in (
        server.post(CHAT, **fields).json()["choices"][0]["logprobs"]["content"],
        [entry for chunk in chunks if chunk for entry in chunk["content"]],
        server.post(RESPONSES, **fields).json()["output"][1]["content"][0]["logprobs"],
        stream[-1]["response"]["output"][1]["content"][0]["logprobs"],
        [
            entry
            for event in stream
            if event["type"].endswith("output_text.delta")
            for entry in event["logprobs"]
        ],
    ):
        assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [(c, 2) for c in "A b"]


@pytest.mark.parametrize(
    ("begun", "reply", "expected"),
    [
        ("One", "\ntwo", (None, "\ntwo")),
        ("<think>Hm", ", yes.</think>Two", (", yes.", "Two")),
        ("<think>Hm.</think>One", " two", (None, " two")),
    ],
)
def test_a_message_is_continued_in_its_thought_or_its_answer(scripted, begun, reply, expected):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    [choice] = (
        scripted("qwen", reply).post(CHAT, messages=messages, continue_final_message=True).json()["choices"]
    )
    assert (choice["message"].get("reasoning"), choice["message"]["content"]) == expected


def test_a_stop_string_may_be_a_special_token(scripted):
    [choice] = scripted(text="a<s>b").post(CHAT, stop="<s>").json()["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("a", "<s>")
