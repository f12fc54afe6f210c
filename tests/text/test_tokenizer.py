import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from minimoe.checkpoint.files import CheckpointError, resolve
from minimoe.text.defaults import sampling_defaults
from minimoe.text.messages import fit_to_template
from minimoe.text.tokenizer import Tokenizer
from tests.text.vocabularies import CORPUS, write_byte_level

HELLO = [{"role": "user", "content": "Hello {{ 1 + 1 }} 日本"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def call(name, arguments='{"city": "Zürich"}'):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def rendered(folder, template, messages):
    tokenizer = Tokenizer(write_byte_level(folder, template=template))
    return tokenizer.decode(tokenizer.render_chat(messages))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_level(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def granite():
    return resolve("ibm-granite/granite-3.1-1b-a400m-instruct", weights=False)


def test_granite_ids_equal_those_of_transformers(granite):
    ours, theirs = Tokenizer(granite), AutoTokenizer.from_pretrained(granite)
    text = CORPUS + "def f(x):\n\treturn 12345 😀<|end_of_text|>"
    assert ours.encode(text) == theirs.encode(text)
    assert b"".join(map(ours.token_bytes, ours.encode(text))) == text.encode()
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(HELLO, tools, add_generation_prompt=True)["input_ids"]
        assert ours.render_chat(HELLO, tools) == expected


def test_calls_reach_granites_prompt_though_its_template_skips_them(granite):
    tokenizer = Tokenizer(granite)
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call("weather")]}]
    before = copy.deepcopy(messages)
    prompt = tokenizer.decode(tokenizer.render_chat(messages, TOOLS), skip_special_tokens=False)
    assert '<|tool_call|>[{"name": "weather", "arguments": {"city": "Zürich"}}]<|end_of_text|>' in prompt
    assert messages == before


def test_a_prompt_has_one_bos_and_user_text_is_not_a_template(tokenizer):
    ids = tokenizer.render_chat(HELLO, opening="Well")
    assert ids.count(0) == tokenizer.encode("Hello").count(0) == 1
    assert tokenizer.decode(ids) == "user: Hello {{ 1 + 1 }} 日本assistant: Well"


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_give_the_prompt_of_the_plain_string(tokenizer, role):
    parts = [{"type": "text", "text": "lazy "}, {"type": "text", "text": "dog"}]
    plain = tokenizer.render_chat([{"role": role.replace("developer", "system"), "content": "lazy dog"}])
    assert tokenizer.render_chat([{"role": role, "content": parts}]) == plain


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_either_name(tmp_path, sent):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    assert rendered(tmp_path, template, [{"role": "assistant", sent: "hm"}]) == "hm hm"


@pytest.mark.parametrize("use", ["{{ arguments | tojson }}", "{{ '' + arguments }}"])
@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
def test_arguments_take_the_type_that_the_template_needs(tmp_path, use, arguments):
    template = "{% set arguments = messages[0].tool_calls[0].function.arguments %}" + use
    messages = [{"role": "assistant", "tool_calls": [call("f", arguments)]}]
    assert rendered(tmp_path, template, messages) == '{"a": 1}'


def test_gpt_oss_gets_one_system_message_and_each_call_before_its_result():
    messages = [
        {"role": "system", "content": "one"},
        {"role": "developer", "content": "two"},
        {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [*map(call, "fgh")]},
        {"role": "tool", "tool_call_id": "g", "content": "from g"},
        {"role": "tool", "tool_call_id": "f", "content": "from f"},
        {"role": "user", "content": "next"},
    ]
    turns, tools = fit_to_template("<|channel|> tools", messages, TOOLS)
    assert [(turn["content"], *(c["id"] for c in turn.get("tool_calls", ()))) for turn in turns] == [
        ("one\n\ntwo",),
        ("hm\n\nso", "g"),
        ("from g",),
        ("", "f"),
        ("from f",),
        ("", "h"),
        ("next",),
    ]
    assert tools[0]["function"]["description"] == ""


def test_gpt_oss_gets_the_default_of_a_choice_as_text():
    fields = {"a": {"enum": [1, 2], "default": 1}, "b": {"oneOf": [{}], "default": None}, "c": {"default": 3}}
    _, (tool,) = fit_to_template(
        "<|channel|> tools", HELLO, [{"name": "f", "parameters": {"properties": fields}}]
    )
    assert [field["default"] for field in tool["function"]["parameters"]["properties"].values()] == [
        "1",
        "null",
        3,
    ]
    assert fields["a"]["default"] == 1


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "non-empty list"),
        (["hello"], {}, r"messages\[0\] must be an object"),
        ([{"role": "robot", "content": ""}], {}, "role 'robot'"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": 3}], {}, "must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "user", "content": "\ud83d"}], {}, "not valid Unicode"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, "function with a name"),
        (HELLO, {"chat_template": "{{ 1 }}"}, "'chat_template' cannot be set"),
        (HELLO, {"tokenize": False}, "'tokenize' cannot be set"),
    ],
)
def test_bad_messages_are_refused_by_cause(tokenizer, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenizer.render_chat(messages, **options)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "no chat template"),
        ("{{ messages }}", "no place for tools"),
        ("{{ raise_exception('no tools today') }}", "no tools today"),
    ],
)
def test_what_a_template_cannot_do_is_refused(tmp_path, template, cause):
    with pytest.raises(ValueError, match=cause):
        Tokenizer(write_byte_level(tmp_path, template=template)).render_chat(HELLO, TOOLS)


def test_threads_share_a_tokenizer(tokenizer):
    def work(_):
        return tokenizer.encode(CORPUS * 20), tokenizer.render_chat(HELLO)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [work(0)] * 40


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_ids(tmp_path, tokenizer, encoding):
    for file in write_byte_level(tmp_path).iterdir():
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert Tokenizer(tmp_path).render_chat(HELLO) == tokenizer.render_chat(HELLO)


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        Tokenizer(tmp_path)
    (write_byte_level(tmp_path) / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


def test_a_checkpoints_code_is_never_run(tmp_path):
    (write_byte_level(tmp_path) / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="own code"):
        Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_sampling_defaults(tmp_path):
    assert sampling_defaults(tmp_path) == {}
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps({"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": 1}))
    assert sampling_defaults(tmp_path) == {"temperature": 0.6, "top_k": 20}
    file.write_text(json.dumps({"temperature": 0.6, "do_sample": False}))
    assert sampling_defaults(tmp_path) == {"temperature": 0.0}
    file.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        sampling_defaults(tmp_path)
