import httpx
import pytest

from minimoe.server import bounds
from tests.server.scripted import BODIES, CONTEXT, TOOLS
from tests.text.reply_families import VOCAB_SIZE

COMPLETIONS, CHAT, RESPONSES = BODIES
JSON = {"Content-Type": "application/json"}


def assert_refused(response, cause, status=400):
    error = response.json()["error"]
    assert response.status_code == status
    assert error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"seed": 2**70}, "seed"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"max_tokens": 0}, "echo"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"n": bounds.CHOICES + 1}, "n: "),
        ({"stop": ["x"] * (bounds.STOP_STRINGS + 1)}, "stop: over the limit of 256 entries"),
        ({"stop": "x" * (bounds.NAME_LENGTH + 1)}, "stop: over the limit of 1024 characters"),
        ({"stop": [""]}, "stop"),
        ({"stop_token_ids": [VOCAB_SIZE]}, "vocabulary"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, "vocabulary"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "token ids"),
        ({"logit_bias": {"1": "high"}}, "logit_bias"),
        ({"prompt_logprobs": 129}, "limit is 128"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"guided_regex": "a"}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}}, "unclosed group"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "odd"}}}}, "odd"),
    ],
)
def test_on_every_route(scripted, path, stream, fields, cause):
    server = scripted()
    assert_refused(server.post(path, stream=stream, **fields), cause)
    assert not server.engine.submits


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        *((COMPLETIONS, {"prompt": empty}, "empty") for empty in ("", [], [""], [[]], ["a", ""])),
        *((COMPLETIONS, {"prompt": [token]}, "vocabulary") for token in (-1, VOCAB_SIZE, 2**40)),
        *((COMPLETIONS, {"prompt": odd}, "prompt") for odd in (None, 5, [True], [1, "a"], [1.5])),
        (COMPLETIONS, {"prompt": ["a"] * 1025, "n": 2}, str(bounds.SEQUENCES)),
        (COMPLETIONS, {"logprobs": 129}, "limit is 128"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "robot"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"tool_choice": "required"}, "no function tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "name"),
        (CHAT, {"tools": [{"type": "custom"}]}, "must be a function"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        *((RESPONSES, {"input": empty}, "empty") for empty in ("", [])),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input.0.type"),
        (RESPONSES, {"input": [{"content": "a"}]}, "role"),
        (RESPONSES, {"n": 2}, "n: "),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
    ],
)
def test_on_one_route(scripted, path, fields, cause):
    server = scripted("granite")
    assert_refused(server.post(path, **fields), cause)
    assert not server.engine.submits


def test_tools_need_a_parser(scripted):
    assert_refused(scripted("plain").post(CHAT, tools=TOOLS), "cannot parse this model's calls")


def test_a_prompt_over_the_context_gets_both_lengths_and_the_code(scripted):
    response = scripted().post(COMPLETIONS, prompt=[1] * (CONTEXT + 5), max_tokens=None)
    assert_refused(response, str(CONTEXT + 5))
    assert_refused(response, str(CONTEXT))
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud8"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested deeper"),
        (b"[" * 100_000, "nested deeper"),
    ],
    ids=range(7),
)
def test_a_bad_body(scripted, content, cause):
    assert_refused(scripted().http.post(COMPLETIONS, content=content, headers=JSON), cause)


def test_a_body_over_the_limit_with_or_without_a_length(scripted, monkeypatch):
    monkeypatch.setattr(bounds, "BODY_BYTES", 1000)
    for content in b" " * 1001, iter([b" " * 600] * 2):
        assert_refused(scripted().http.post(COMPLETIONS, content=content, headers=JSON), "1000 bytes", 413)


def test_a_wrong_model_path_method_or_type(scripted):
    server = scripted()
    assert_refused(server.post(CHAT, model="other"), "runs 'model'", 404)
    assert_refused(server.http.get("/v1/models/other/one"), "runs 'model'", 404)
    assert_refused(server.http.get("/nowhere"), "/nowhere", 404)
    assert_refused(server.http.get(CHAT), "GET", 405)
    assert_refused(server.http.post(CHAT, content=b"{}"), "application/json", 415)


def test_the_api_key_guards_all_but_health_and_the_page(scripted):
    server = scripted(api_key="secret")
    for path in [*BODIES, "/tokenize", "/detokenize", "/v1/models", "/metrics", "/openapi.json", "/health/"]:
        for header in "", "Bearer wrong", "Bearer secre", "Basic secret", "secret":
            response = server.http.request("POST", path, headers={"Authorization": header})
            assert_refused(response, "API key", 401)
    assert server.http.get("/health").is_success and server.http.get("/").is_success
    assert server.sdk.with_options(api_key="secret").completions.create(model="model", prompt="a")


def test_cors_is_off_unless_asked_for(scripted):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(server.url + CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert allowed(scripted(), "https://a.example") is None
    server = scripted(api_key="secret", allowed_origins=["https://a.example"])
    assert allowed(server, "https://a.example") == "https://a.example"
    assert allowed(server, "https://b.example") is None
