import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.server.scripted import BODIES, events

PATH = "/v1/completions"


def streamed_text(server, **fields):
    return [chunk["choices"][0]["text"] for chunk in events(server.post(PATH, stream=True, **fields))]


def test_the_sdk_gets_text_and_usage(scripted):
    sdk = scripted().sdk
    whole = sdk.completions.create(model="model", prompt="Hi")
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("Hello", "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (3, 6, 9)
    assert whole.usage.prompt_tokens_details.cached_tokens == 1
    options = {"include_usage": True}
    *chunks, last = sdk.completions.create(model="model", prompt="Hi", stream=True, stream_options=options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello"
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a", [[257, 64]]), ([64], [[64]]), (["a", "b"], [[257, 64], [257, 65]]), ([[64], [65]], [[64], [65]])],
)
def test_every_form_of_prompt(scripted, prompt, expected):
    server = scripted()
    reply = server.post(PATH, prompt=prompt, n=2, echo=True).json()
    assert server.engine.submits[0].prompts == expected
    texts = ["aHello", "aHello", "bHello", "bHello"][: 2 * len(expected)]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    assert reply["usage"]["prompt_tokens"] == sum(map(len, expected))


@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [
        ("one STOP two", "STOP", "one "),
        ("ab", "abc", "ab"),
        ("x🙂y", None, "x🙂y"),
        ("one two", [*"56789", "tw"], "one "),
    ],
)
def test_streamed_text_equals_whole_text(scripted, said, stop, text):
    server = scripted(text=said)
    assert server.post(PATH, stop=stop).json()["choices"][0]["text"] == text
    assert "".join(streamed_text(server, stop=stop)) == text


def test_a_stop_string_ends_the_sequence_and_its_count(scripted):
    server = scripted(text="ab." + "c" * 900)
    server.engine.tokens_per_step = 5
    reply = server.post(PATH, stop=".").json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
    assert not server.engine.live


def test_no_stop_string_cuts_min_tokens(scripted):
    assert scripted(text="a.b.c").post(PATH, stop=".", min_tokens=2).json()["choices"][0]["text"] == "a.b"


def test_special_tokens_show_on_request_but_not_the_end_token(scripted):
    server = scripted(text="a<s>b")
    assert server.post(PATH).json()["choices"][0]["text"] == "ab"
    assert server.post(PATH, skip_special_tokens=False).json()["choices"][0]["text"] == "a<s>b"


def test_token_ids_instead_of_text(scripted):
    choice = scripted(text="ab").post(PATH, detokenize=False).json()["choices"][0]
    assert (choice["text"], choice["token_ids"]) == ("", [64, 65, 256])


@pytest.mark.parametrize("path", BODIES)
def test_every_route_takes_every_sampling_parameter(scripted, path):
    server = scripted()
    fields = {
        **{"max_tokens": 7, "min_tokens": 2, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
        **{"seed": 5, "ignore_eos": True, "presence_penalty": 0.2, "frequency_penalty": 0.3},
        **{"repetition_penalty": 1.1, "prompt_logprobs": 1, "skip_special_tokens": False},
    }
    assert server.post(path, **fields, stop="x", stop_token_ids=[9], logit_bias={"4": -2}).is_success
    params = server.engine.submits[0].params
    assert {name: getattr(params, name) for name in fields} == fields
    assert (params.stop, params.stop_token_ids, params.logit_bias) == (("x",), (9,), {4: -2})


@pytest.mark.parametrize("path", BODIES)
def test_null_is_absent_and_the_checkpoint_sets_the_defaults(scripted, path):
    server = scripted()
    nulls = dict.fromkeys(["stop", "n", "top_k", "stream", "logit_bias", "tools", "best_of", "max_tokens"])
    assert server.post(path, **nulls, unheard_of=1, user="me", use_beam_search=False).is_success
    params = server.engine.submits[0].params
    assert (params.top_k, params.max_tokens) == (20, 16 if path == PATH else None)


@settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=50
)
@given(
    tokens=st.lists(st.sampled_from([64, 65, 66]) | st.integers(0, 255), min_size=1, max_size=30),
    stops=st.lists(st.text("abc", min_size=1, max_size=3), max_size=3),
    per_step=st.integers(1, 7),
)
def test_any_tokens_in_any_pieces_give_one_text(scripted, tokens, stops, per_step):
    server = scripted()
    server.engine.script = tokens
    expected = server.tokenizer.decode(tokens)
    found = [(expected.index(stop) + len(stop), expected.index(stop)) for stop in stops if stop in expected]
    expected = expected[: min(found)[1]] if found else expected
    assert server.post(PATH, stop=stops).json()["choices"][0]["text"] == expected
    server.engine.tokens_per_step = per_step
    assert "".join(streamed_text(server, stop=stops)) == expected


def test_tokenize_and_detokenize(scripted):
    server = scripted()
    assert server.post("/tokenize", prompt="ab").json()["tokens"] == [257, 64, 65]
    reply = server.post("/tokenize", prompt="ab", add_special_tokens=False, return_token_strs=True).json()
    assert (reply["count"], reply["token_strs"]) == (2, ["a", "b"])
    assert server.post("/detokenize", tokens=[257, 64, 65]).json() == {"prompt": "<s>ab"}


def test_models(scripted):
    sdk = scripted().sdk
    assert [model.id for model in sdk.models.list()] == ["model"] == [sdk.models.retrieve("model").id]
