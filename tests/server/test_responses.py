from itertools import groupby

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.scripted import WEATHER, events

PATH = "/v1/responses"
OSLO = '{"city": "Oslo"}'
TOOLS = [{"type": "web_search"}, {"type": "function", **WEATHER, "strict": False}]
REPLY = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    f"<|start|>assistant<|channel|>commentary to=functions.weather<|message|>{OSLO}"
)


def test_the_sdk_gets_items_whole_and_streamed(scripted):
    sdk = scripted("harmony", REPLY).sdk
    with sdk.responses.stream(model="model", input="Hi", tools=TOOLS) as stream:
        streamed = stream.get_final_response()
    for response in streamed, sdk.responses.create(model="model", input="Hi", tools=TOOLS):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert (call.name, call.arguments, response.status) == ("weather", OSLO, "completed")
        assert response.usage.input_tokens_details.cached_tokens == 1
        assert [tool.name for tool in response.tools] == ["weather"]


def test_the_event_stream_is_complete_and_in_order(scripted):
    stream = events(scripted("harmony", REPLY).post(PATH, tools=TOOLS, stream=True))
    adapter = TypeAdapter(ResponseStreamEvent)
    for event in stream:
        adapter.validate_python(event)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))

    def text_item(name):
        inner = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, _ in groupby(event["type"].removeprefix("response.") for event in stream)] == [
        *("created", "in_progress", *text_item("reasoning_text"), *text_item("output_text")),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]


def test_a_cut_response_is_incomplete(scripted):
    server = scripted()
    response = Response.model_validate(server.post(PATH, max_output_tokens=2).json())
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with server.sdk.responses.stream(model="model", input="Hi", max_output_tokens=2) as stream:
        assert stream.get_final_response().output_text == response.output_text == "He"


def test_output_items_sent_back_make_the_same_prompt_as_chat(scripted):
    call = f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}</tool_call>'
    server = scripted("qwen", f"<think>Hm.</think>Wait.{call}{call}")
    output = server.post(PATH, tools=TOOLS).json()["output"]
    results = [
        {"type": "function_call_output", "call_id": c["call_id"], "output": "Snow"} for c in output[2:]
    ]
    question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    server.post(PATH, instructions="Be brief.", input=[question, *output, *results], tools=TOOLS, **codex)
    from_items = server.prompt
    assert server.engine.submits[-1].params.max_tokens is None

    calls = [{"function": {"name": "weather", "arguments": OSLO}}] * 2
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls},
        *[{"role": "tool", "content": "Snow"}] * 2,
    ]
    tools = [{"type": "function", "function": WEATHER | {"strict": False}}]
    assert server.post("/v1/chat/completions", messages=messages, tools=tools).is_success
    assert from_items == server.prompt


def test_its_own_names_for_options(scripted):
    server = scripted("harmony")
    text = {"format": {"type": "json_schema", "name": "city", "schema": WEATHER["parameters"]}}
    response = server.post(PATH, reasoning={"effort": "low", "summary": "auto"}, text=text).json()
    Response.model_validate(response)
    assert "Reasoning: low" in server.prompt and "Oslo" in server.engine.submits[-1].grammar
    choice = {"type": "function", "name": "weather"}
    assert server.post(PATH, tools=TOOLS, tool_choice=choice).json()["tool_choice"] == choice
    assert "to=functions.weather" in server.engine.submits[-1].grammar
