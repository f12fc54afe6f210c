import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.server.scripted import BODIES, QUESTION, TOOLS, WEATHER, events, open_request, wait_for
from tests.text.reply_families import FAMILIES, VOCAB_SIZE, write_tokenizer

PATH = "/v1/chat/completions"
OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
THOUGHT = "<|channel|>analysis<|message|>Hm. STOP<|end|><|start|>assistant"
ANSWERS = {
    "harmony": f"{THOUGHT}<|channel|>final<|message|>Hello STOP there",
    "qwen": "<think>\nHm. STOP\n</think>\n\nHello STOP there",
}
CALLS = {
    "harmony": f"<|channel|>analysis to=functions.weather<|message|>{OSLO}<|call|><|start|>assistant"
    f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
    "qwen": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    "granite": f"<tool_call>[{CALL}, {CALL}]",
}


def both_ways(server, **fields):
    """The first choice, whole and as the SDK's stream helper joins it."""
    whole = server.sdk.chat.completions.create(model="model", messages=QUESTION, **fields)
    with server.sdk.chat.completions.stream(model="model", messages=QUESTION, **fields) as stream:
        stream.until_done()
        return whole.choices[0], stream.current_completion_snapshot.choices[0]


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


@pytest.mark.parametrize("family", ANSWERS)
def test_reasoning_comes_apart_and_stop_strings_skip_it(scripted, family):
    server = scripted(family, ANSWERS[family])
    for choice in both_ways(server, stop=" STOP"):
        assert summary(choice) == ("Hm. STOP", "Hello", [], "stop")
        assert (choice.message.role, choice.message.reasoning_content) == ("assistant", "Hm. STOP")
    assert server.post(PATH).json()["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 8


@pytest.mark.parametrize("per_step", [1, 7, 1000])
@pytest.mark.parametrize("family", CALLS)
def test_calls(scripted, family, per_step):
    server = scripted(family, CALLS[family])
    server.engine.tokens_per_step = per_step
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in both_ways(server, tools=TOOLS, extra_body=no_thinking):
        assert summary(choice) == (None, None, [("weather", OSLO)] * 2, "tool_calls")
        assert choice.message.content is None
        ids = {call.id for call in choice.message.tool_calls}
        assert [len(call_id) for call_id in ids] == [len("call_") + 24] * 2
    for choice in both_ways(server, tools=TOOLS, parallel_tool_calls=False):
        assert summary(choice) == (None, None, [("weather", OSLO)], "tool_calls")


def test_tool_choice_none_offers_no_tool(scripted):
    server = scripted("granite", CALLS["granite"])
    message = server.post(PATH, tools=TOOLS, tool_choice="none").json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": CALLS["granite"]}
    assert "weather" not in server.prompt


@pytest.mark.parametrize(
    ("fields", "constrained"),
    [
        ({"tools": TOOLS}, False),
        ({"response_format": {"type": "text"}}, False),
        ({"response_format": {"type": "json_object"}}, True),
        ({"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]}, True),
    ],
)
def test_masks_are_used_only_when_asked_for(scripted, fields, constrained):
    server = scripted("qwen")
    assert server.post(PATH, **fields).is_success
    assert (server.engine.submits[0].grammar is not None) == constrained


@pytest.mark.parametrize("family", CALLS)
def test_an_assistant_turn_with_only_calls_reaches_the_prompt(scripted, family):
    server = scripted(family)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "1", "content": "Snow"})
    assert server.post(PATH, messages=QUESTION + turns).is_success
    assert CALL in server.prompt and "Snow" in server.prompt


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_sent_back_reaches_the_prompt(scripted, key):
    server = scripted("qwen")
    server.post(PATH, messages=[*QUESTION, {"role": "assistant", "content": "Yes", key: "Hm."}, *QUESTION])
    assert "<think>Hm.</think>Yes" in server.prompt


def test_every_route_gives_the_ids_of_apply_chat_template(scripted, tmp_path):
    turns = [{"role": role, "content": "a\nb"} for role in ("system", "user", "assistant", "user")]
    reference = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path, "plain"))
    expected = reference.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert expected.count(257) == 1  # one BOS
    server = scripted("plain")
    parts = [turn | {"content": [{"type": "text", "text": text} for text in "ab"]} for turn in turns]
    for messages in turns, parts:
        server.post(PATH, messages=messages)
        server.post("/v1/responses", input=messages)
        assert server.post("/tokenize", messages=messages).json()["tokens"] == expected
    assert [submit.prompts for submit in server.engine.submits] == [[expected]] * 4


def test_reasoning_effort(scripted):
    server = scripted("harmony")
    server.post(PATH, reasoning_effort="high")
    assert "Reasoning: high" in server.prompt
    assert server.post(PATH, reasoning_effort="utmost").status_code == 400
    server = scripted("qwen")
    server.post(PATH, reasoning_effort="none")
    assert server.prompt.endswith("</think>\n\n")


def test_gpt_oss_stops_at_a_call_unless_ends_are_ignored(scripted):
    server = scripted("harmony")
    server.post(PATH)
    server.post(PATH, ignore_eos=True)
    stopping, ignoring = (submit.params.stop_token_ids for submit in server.engine.submits)
    assert server.tokenizer.token_id("<|call|>") in stopping and not ignoring


def test_each_choice_gets_one_role_and_one_finish_reason_then_usage_comes_alone(scripted):
    response = scripted().post(PATH, n=3, stream=True, stream_options={"include_usage": True})
    *chunks, last = events(response)
    entries = [chunk["choices"][0] for chunk in chunks]
    assert sorted(entry["index"] for entry in entries if "role" in entry["delta"]) == [0, 1, 2]
    assert sorted(entry["index"] for entry in entries if entry["finish_reason"]) == [0, 1, 2]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 18)
    assert response.text.endswith("data: [DONE]\n\n")


def test_no_chunk_precedes_the_first_token(scripted):
    server = scripted()
    server.engine.paused = True
    with open_request(server.url, PATH, BODIES[PATH] | {"stream": True}) as client:
        wait_for(lambda: server.engine.live)
        server.http.get("/health")  # by now, anything sent early has arrived
        assert b"data:" not in client.recv(4096)


def test_an_engine_error_fails_its_request_alone(scripted):
    server = scripted()
    server.engine.error = "it broke"
    assert server.post(PATH).status_code == 500
    assert events(server.post(PATH, stream=True))[-1]["error"]["message"] == "it broke"
    assert events(server.post("/v1/responses", stream=True))[-1]["type"] == "response.failed"
    assert server.post(PATH, response_format={"type": "json_object"}).status_code == 500
    server.engine.error = "the schema or pattern cannot be enforced: it is too complex"
    assert server.post(PATH, response_format={"type": "json_object"}).status_code == 400
    server.engine.error = None
    assert server.post(PATH).is_success


FRAGMENTS = [
    *(token for _, special, added in FAMILIES.values() for token in special[1:] + added),
    *("analysis", "final", " to=functions.weather", CALL, "[", "]", "\n", "a", "b", "🙂"),
]


@pytest.mark.parametrize("family", CALLS)
@settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=40
)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=12),
    per_step=st.integers(2, 40),
)
def test_any_tokens_in_any_pieces_give_one_reply(scripted, family, fragments, per_step):
    server = scripted(family)
    encode = server.tokenizer.encode
    server.engine.script = [i for f in fragments for i in (encode(f, False) if isinstance(f, str) else [f])]
    server.engine.tokens_per_step = per_step
    whole, streamed = both_ways(server, tools=TOOLS, stop="ab")
    assert summary(whole) == summary(streamed)
    fields = {"tools": [{"type": "function", **WEATHER}], "stop": "ab"}
    outputs = [
        server.post("/v1/responses", **fields).json()["output"],
        events(server.post("/v1/responses", **fields, stream=True))[-1]["response"]["output"],
    ]
    without_ids = [json.dumps([item | {"id": 0, "call_id": 0} for item in items]) for items in outputs]
    assert without_ids[0] == without_ids[1]
