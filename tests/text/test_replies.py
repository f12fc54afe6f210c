import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoe.text.replies import reply_format
from minimoe.text.tokenizer import Tokenizer
from tests.text.reply_families import FAMILIES, VOCAB_SIZE, write_tokenizer

QUESTION = [{"role": "user", "content": "Hi"}]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
OSLO = '{"city": "Oslo"}'
CALL = [("call", "weather"), ("arguments", OSLO)]
CALL_JSON = f'{{"name": "weather", "arguments": {OSLO}}}'
QWEN_CALL = f"<tool_call>\n{CALL_JSON}\n</tool_call>"


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {
        family: Tokenizer(write_tokenizer(tmp_path_factory.mktemp(family), family)) for family in FAMILIES
    }


def parse(tokenizer, reply, tools=("weather",), prompt=None, **variables):
    prompt_ids = tokenizer.encode(prompt) if prompt else tokenizer.render_chat(QUESTION, **variables)
    parser = reply_format(tokenizer).parser(prompt_ids, tools)
    ids = tokenizer.encode(reply, False) if isinstance(reply, str) else reply
    pieces = [piece for token in ids for piece in parser.feed(token)] + parser.flush()
    assert all(text for _, text in pieces)
    return [(kind, "".join(text for _, text in run)) for kind, run in groupby(pieces, lambda p: p[0])]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            f"{THOUGHT}<|channel|>final<|message|>Hi 🙂<|return|>",
            [("reasoning", "Hm."), ("content", "Hi 🙂")],
        ),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>",
            [("reasoning", "Hm."), *CALL],
        ),
        (f"<|channel|>analysis to=functions.weather json<|message|>{OSLO}", CALL),
        (f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}<|call|>", CALL),
        (f"<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>{OSLO}", CALL),
        (f"<|channel|>commentary to=weather<|constrain|>json<|message|>{OSLO}", CALL),
        (f"<|channel|>commentary to=functions.weather {OSLO}<|call|>", CALL),
        ("<|channel|>commentary to=functions.now<|message|><|call|>", [("call", "now"), ("arguments", "{}")]),
        ("<|channel|>analysis to=browser.search<|message|>cats<|call|>", [("reasoning", "cats")]),
        ("<|channel|>commentary<|message|>One moment.<|end|>", [("content", "One moment.")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [("content", "{}")]),
        ("<|channel|>?odd<|message|>Hi", [("content", "Hi")]),
        ("<|channel|>final Hi there<|return|>", [("content", "Hi there")]),
        ("<|channel|>analysis<|message|>Hm.<|end|>Hi there", [("reasoning", "Hm."), ("content", "Hi there")]),
        (
            "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Hi",
            [("reasoning", "Hm."), ("content", "Hi")],
        ),
        (" No header at all", [("content", " No header at all")]),
        ("<|channel|>final<|message|>a<|return|><|start|>assistant<|message|>b", [("content", "a\nb")]),
        (f"{THOUGHT}<|channel|>fin", [("reasoning", "Hm.")]),
    ],
)
def test_gpt_oss(tokenizers, reply, expected):
    assert parse(tokenizers["harmony"], reply) == expected


def test_gpt_oss_continues_an_open_message(tokenizers):
    prompt = "<|start|>assistant<|channel|>final<|message|>The"
    assert parse(tokenizers["harmony"], " assistant", prompt=prompt) == [("content", " assistant")]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nHi\n", [("reasoning", "Hm.\n\nSo."), ("content", "Hi\n")]),
        (f"<think>\nHm.\n</think>\n\n{QWEN_CALL}\n{QWEN_CALL}", [("reasoning", "Hm."), *CALL, *CALL]),
        (f"Wait.\n\n{QWEN_CALL}\nDone.", [("content", "Wait."), *CALL, ("content", "Done.")]),
        (f"<think>Try {QWEN_CALL}", [("reasoning", f"Try {QWEN_CALL}")]),
        (f"<tool_call>{CALL_JSON}", CALL),
        ("Use <think> tags", [("content", "Use <think> tags")]),
        (
            '<tool_call>{"name": "say", "arguments": {"x": "}\\"</tool_call>"}}</tool_call>',
            [("call", "say"), ("arguments", '{"x": "}\\"</tool_call>"}')],
        ),
    ],
)
def test_qwen(tokenizers, reply, expected):
    assert parse(tokenizers["qwen"], reply) == expected


def test_qwen_follows_the_prompt_into_or_past_the_reasoning(tokenizers):
    qwen = tokenizers["qwen"]
    assert parse(qwen, QWEN_CALL, enable_thinking=False) == CALL
    expected = [("reasoning", "Hm."), ("content", "Hi")]
    assert parse(qwen, "Hm.\n</think>\n\nHi", prompt="<|im_start|>assistant\n<think>\n") == expected


@pytest.mark.parametrize("tag", ["<|tool_call|>", "<tool_call>"])
def test_granite(tokenizers, tag):
    calls = f'[{{"arguments": {OSLO}, "name": "weather"}}, {CALL_JSON}]'
    assert parse(tokenizers["granite"], tag + calls) == CALL * 2


@pytest.mark.parametrize("family", ["qwen", "granite"])
@pytest.mark.parametrize(
    "text",
    [
        "a < b and <tool",
        "The <tool_call> tag opens a call.",
        '<tool_call>{"name": "cut", "argu',
        "<tool_call>{oops}</tool_call>",
        "<tool_call>[1, 2] []",
        '<tool_call>{"name": 3}',
        '<tool_call>{"name": "f", "arguments": {"x": "\\ud800"}}',
    ],
)
def test_what_is_no_call_stays_text(tokenizers, family, text):
    assert parse(tokenizers[family], text) == [("content", text)]


def test_calls_are_text_without_tools(tokenizers):
    assert parse(tokenizers["qwen"], QWEN_CALL, tools=()) == [("content", QWEN_CALL)]


def test_the_format_is_chosen_from_the_model(tokenizers):
    calling = {family for family, tokenizer in tokenizers.items() if reply_format(tokenizer).calls_tools}
    assert calling == {"harmony", "qwen", "granite"}


FRAGMENTS = [
    *(token for _, special, added in FAMILIES.values() for token in special + added),
    *("assistant", "analysis", "final", " to=functions.weather", CALL_JSON, "[", "]", '"', "\n", " ", "🙂"),
]


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, VOCAB_SIZE - 1), max_size=24))
def test_any_tokens_parse(tokenizers, family, fragments):
    tokenizer = tokenizers[family]
    ids = [i for f in fragments for i in (tokenizer.encode(f, False) if isinstance(f, str) else [f])]
    pieces = parse(tokenizer, ids)
    json.dumps(pieces, ensure_ascii=False).encode()
    kinds = [kind for kind, _ in pieces]
    for before, kind in zip([None, *kinds], [*kinds, None], strict=True):
        assert (before == "call") == (kind == "arguments")


@pytest.mark.parametrize("family", ["qwen", "granite"])
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["<", "<tool_", "call>", " ", "\n", "{", "}"]), max_size=12))
def test_no_text_is_lost(tokenizers, family, fragments):
    text = "Well" + "".join(fragments)
    assert parse(tokenizers[family], text) == [("content", text)]
