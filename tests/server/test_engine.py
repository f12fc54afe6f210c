"""The whole server over a real engine, on a small random gpt-oss."""

import json
import re

import anthropic
import httpx
import openai
import pytest
from pydantic import BaseModel

from benchmarks.serving_tools import read_metrics
from tests.checkpoints import load_reference, reference_logprobs
from tests.server.scripted import CITY, QUESTION, TOOLS, events, open_request, wait_for
from tests.text.reply_families import END

# A random model would reason for ever, so push it towards `<|end|>`.
BRIEF = {str(END + 5): 100}


@pytest.fixture(scope="module")
def sdk(small_server):
    with openai.OpenAI(base_url=f"{small_server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def complete(server, **fields):
    response = httpx.post(f"{server.url}/v1/completions", json=fields, timeout=120)
    assert response.is_success, response.text
    return events(response) if fields.get("stream") else response.json()


def test_scoring_as_lm_eval_does_it(small_server, small_model):
    prompts = [list(range(100, 200)), [7, 8, 9]]
    fields = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(END): 100}}
    choices = complete(small_server, **fields, temperature=0)["choices"]
    reference = load_reference(small_model)
    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs, ids = choice["logprobs"], [*prompt, END]
        assert {len(values) for values in logprobs.values()} == {len(ids)}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = reference_logprobs(reference, prompt).tolist()
        for i in range(1, len(ids)):
            logprob, top = logprobs["token_logprobs"][i], logprobs["top_logprobs"][i]
            assert logprob == top[logprobs["tokens"][i]] == pytest.approx(expected[i - 1][ids[i]], abs=1e-3)
            assert max(top.values()) == pytest.approx(max(expected[i - 1]), abs=1e-3)
    # The same again, though the prompt is now cached, and whatever the temperature.
    assert complete(small_server, **fields, temperature=0.3)["choices"] == choices


@pytest.mark.parametrize("stream", [False, True])
def test_no_new_tokens_only_scores_the_prompt(small_server, stream):
    reply = complete(small_server, prompt="aé b", echo=True, logprobs=0, max_tokens=0, stream=stream)
    (choice,) = (reply[0] if stream else reply)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aé b", "length")
    assert choice["logprobs"]["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 3]


def test_seeded_choices_differ_and_repeat(small_server):
    fields = {"prompt": "Hi", "n": 2, "seed": 3, "ignore_eos": True}
    whole = [choice["text"] for choice in complete(small_server, **fields)["choices"]]
    entries = [chunk["choices"][0] for chunk in complete(small_server, **fields, stream=True)]
    assert whole[0] != whole[1]
    for index, text in enumerate(whole):
        own = [entry for entry in entries if entry["index"] == index]
        assert "".join(entry["text"] for entry in own) == text
        assert [entry["finish_reason"] for entry in own if entry["finish_reason"]] == ["length"]


@pytest.mark.parametrize("fields", [{"temperature": 1e-30}, {"top_p": 1e-9}])
def test_vanishing_randomness_is_greedy(small_server, fields):
    greedy = complete(small_server, prompt="Hi", temperature=0)["choices"]
    assert complete(small_server, prompt="Hi", **fields)["choices"] == greedy


def test_a_shared_prefix_longer_than_the_window_is_cached(small_server, sdk):
    system = {"role": "system", "content": "Be brief. " * 50}
    for question in "One", "Two":
        messages = [system, {"role": "user", "content": question}]
        usage = sdk.chat.completions.create(model="model", messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > 0.8 * usage.prompt_tokens
    assert read_metrics(small_server.url)["cache_hit_ratio"] > 0


def test_a_prompt_that_fills_its_pages_answers_the_same_twice(small_server):
    first, second = (complete(small_server, prompt=[5, 6] * 64, temperature=0) for _ in range(2))
    assert first["choices"] == second["choices"]


def test_logprobs_in_chat_and_responses(sdk):
    letters = {"seed": 1, "allowed_token_ids": list(range(32, 58))}  # capitals, which begin no header
    fields = {"model": "model", "top_logprobs": 2, "extra_body": letters}
    chat = {"messages": QUESTION, "logprobs": True, "max_tokens": 6, "n": 2, **fields}
    whole = sdk.chat.completions.create(**chat).choices
    with sdk.chat.completions.stream(**chat) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    response = sdk.responses.create(input="Hi", max_output_tokens=6, **fields)
    expected = [entry.logprob for entry in whole[0].logprobs.content]
    assert [len(entry.top_logprobs) for entry in whole[1].logprobs.content] == [2] * 6
    assert len(streamed[1].logprobs.content) == 6
    for entries in streamed[0].logprobs.content, response.output[0].content[0].logprobs:
        assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-4)


def test_structured_output_on_every_route(small_server, sdk):
    class Verdict(BaseModel):
        good: bool

    fields = {"model": "model", "extra_body": {"logit_bias": BRIEF, "seed": 0}}
    with sdk.chat.completions.stream(messages=QUESTION, response_format=Verdict, n=2, **fields) as stream:
        assert [type(c.message.parsed) for c in stream.get_final_completion().choices] == [Verdict] * 2
    with sdk.responses.stream(input="Hi", text_format=Verdict, **fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    (choice,) = complete(small_server, prompt="Hi", structured_outputs={"regex": "[0-9]{3}-[ab]"})["choices"]
    assert re.fullmatch("[0-9]{3}-[ab]", choice["text"]) and choice["finish_reason"] == "stop"


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call(sdk, tool_choice):
    fields = {"tools": TOOLS, "tool_choice": tool_choice, "logit_bias": BRIEF, "seed": 0}
    (choice,) = sdk.chat.completions.create(model="model", messages=QUESTION, **fields).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason, choice.message.content) == (
        "weather",
        "tool_calls",
        None,
    )
    assert json.loads(call.function.arguments)["city"] in CITY["properties"]["city"]["enum"]


def test_clients_that_leave_free_their_slots_and_pages(small_server):
    def load():
        metrics = read_metrics(small_server.url)
        return metrics["sequences_running"], metrics["sequences_waiting"], metrics["cache_pages_used"] > 0

    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}
    before = read_metrics(small_server.url)["generated_tokens_total"]
    clients = [open_request(small_server.url, "/v1/completions", body | {"stream": i < 3}) for i in range(6)]
    wait_for(lambda: load() == (4, 2, True))
    for client in clients:
        client.close()
    wait_for(lambda: load() == (0, 0, False))
    assert read_metrics(small_server.url)["generated_tokens_total"] - before < 4000


def test_prompts_are_not_logged(small_server):
    complete(small_server, prompt="a private matter")
    httpx.post(f"{small_server.url}/v1/completions", json={"prompt": ["a private matter", 1]})
    assert "private" not in small_server.log and "Traceback" not in small_server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(small_server, stream):
    fields = {
        "prompt": list(range(30, 230)),
        "echo": True,
        "logprobs": 0,
        "max_tokens": 2,
        "ignore_eos": True,
    }
    [alone] = complete(small_server, **fields)["choices"]
    before = read_metrics(small_server.url)["cached_tokens_total"]
    reply = complete(small_server, **fields, n=3, stream=stream)
    entries = [chunk["choices"][0] for chunk in reply] if stream else reply["choices"]
    for index in range(3):
        first = next(entry for entry in entries if entry["index"] == index)
        scores = first["logprobs"]["token_logprobs"][1:200]
        assert scores == pytest.approx(alone["logprobs"]["token_logprobs"][1:200], abs=1e-4)
    assert read_metrics(small_server.url)["cached_tokens_total"] - before >= 2 * 128


def test_the_next_turn_of_a_messages_client_reads_the_cache(small_server):
    def ask(nonce, messages):
        system = [f"x-anthropic-billing-header: cch={nonce};", "Be careful. " * 30]
        blocks = [{"type": "text", "text": text} for text in system]
        return client.messages.create(model="model", system=blocks, messages=messages, max_tokens=2).usage

    with anthropic.Anthropic(base_url=small_server.url, api_key="unused", max_retries=0) as client:
        first = ask("1a", QUESTION)
        second = ask("2b", [*QUESTION, {"role": "assistant", "content": "Yes?"}, *QUESTION])
    assert second.cache_read_input_tokens > first.input_tokens + first.cache_read_input_tokens - 32


def test_a_request_that_leaves_itself_no_token_is_the_clients_fault(small_server):
    [token] = httpx.post(f"{small_server.url}/tokenize", json={"prompt": "X"}).json()["tokens"]
    body = {"prompt": "Hi", "allowed_token_ids": [token], "bad_words": ["X"]}
    response = httpx.post(f"{small_server.url}/v1/completions", json=body)
    assert response.status_code == 400 and "leave no token" in response.text
