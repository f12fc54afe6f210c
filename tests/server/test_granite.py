"""The default model, for real."""

import json

import openai
import pytest

from benchmarks.serving_tools import serving
from tests.checkpoints import GRANITE

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": PARAMETERS,
}
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
RESULT = '{"temperature_celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def sdk():
    with serving(GRANITE, "--max-model-len", "1024", "--kv-cache-tokens", "4096") as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_a_tool_round_trip(sdk):
    tools = [{"type": "function", "function": FUNCTION}]
    fields = {"model": GRANITE, "tools": tools, "temperature": 0, "max_tokens": 48}
    with sdk.chat.completions.stream(messages=[QUESTION], **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    reply = sdk.chat.completions.create(messages=[QUESTION, choice.message, result], **fields)
    assert "17" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_a_required_call_through_responses(sdk):
    fields = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required", "temperature": 0}
    (call,) = sdk.responses.create(model=GRANITE, input=[QUESTION], max_output_tokens=48, **fields).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
