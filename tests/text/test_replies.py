import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoe import SamplingParams, StructuredOutputsParams
from minimoe.text.replies import reply_format
from tests.text.reply_families import FAMILIES, VOCAB_SIZE
from tests.text.writing import QUESTION, THOUGHTS, UNQUOTED, joined, parse, parser_for, write_calls

TAGGED = [family for family in THOUGHTS if family != "harmony"]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
OSLO = '{"city": "Oslo"}'
CALL = [("call", "weather"), ("arguments", OSLO)]
CALL_JSON = f'{{"name": "weather", "arguments": {OSLO}}}'
QWEN_CALL = f"<tool_call>\n{CALL_JSON}\n</tool_call>"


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
        (f"<think>Try\n{QWEN_CALL}", [("reasoning", "Try"), *CALL]),
        (f"<think>Try\n{QWEN_CALL}\n</think>\n\nSo", [("reasoning", "Try"), *CALL, ("content", "So")]),
        ("<think>In <tool_call> tags</think>Hi", [("reasoning", "In <tool_call> tags"), ("content", "Hi")]),
        ('<tool_call>{"name": "now"}</tool_call>', [("call", "now"), ("arguments", "{}")]),
        (f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO)}}}</tool_call>', CALL),
        (f'<tool_call>{{"name":"weather","parameters":{OSLO}}}</tool_call>', CALL),
        (f"<tool_call>{CALL_JSON}}}\n</tool_call>", CALL),
        (QWEN_CALL.replace("Oslo", "a\nb"), [CALL[0], ("arguments", '{"city": "a\\nb"}')]),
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
        '<tool_call>{"arguments": {"x": "\\ud800"}, "name": "f"}',
    ],
)
def test_what_is_no_call_stays_text(tokenizers, family, text):
    assert parse(tokenizers[family], text, enable_thinking=False, thinking=False) == [("content", text)]


def test_calls_are_text_without_tools(tokenizers):
    assert parse(tokenizers["qwen"], QWEN_CALL, tools=()) == [("content", QWEN_CALL)]


def test_the_format_is_chosen_from_the_model(tokenizers):
    calling = {family for family, tokenizer in tokenizers.items() if reply_format(tokenizer).calls_tools}
    assert calling == FAMILIES.keys() - {"plain"}
    before_v3_1 = tokenizers["deepseek"].with_template("<｜tool▁sep｜>{{ name }}\n```json")
    assert not reply_format(before_v3_1).calls_tools


def calls_in(pieces):
    names = [text for kind, text in pieces if kind == "call"]
    return list(zip(names, (json.loads(text) for kind, text in pieces if kind == "arguments"), strict=True))


@pytest.mark.parametrize("family", TAGGED)
def test_reasoning_text_and_two_calls(tokenizers, family):
    calls = write_calls(family, ("weather", {"city": "Oslo"}), ("now", {}))
    thought = [("reasoning", "Hm.")] if THOUGHTS[family] else []
    expected = [*thought, ("content", "Wait."), *CALL, ("call", "now"), ("arguments", "{}")]
    assert parse(tokenizers[family], f"{THOUGHTS[family]}Wait.\n\n{calls}") == expected


@pytest.mark.parametrize("family", [family for family in TAGGED if THOUGHTS[family]])
def test_a_call_ends_the_reasoning_and_effort_none_rules_it_out(tokenizers, family):
    tokenizer, call = tokenizers[family], write_calls(family, ("weather", {"city": "Oslo"}))
    unclosed = THOUGHTS[family].partition("Hm.")[0] + "Hm."
    assert parse(tokenizer, unclosed + call) == [("reasoning", "Hm."), *CALL]
    assert parse(tokenizer, "Hm.", **reply_format(tokenizer).effort_variables("none")) == [("content", "Hm.")]


def test_gemma_follows_the_prompt_into_the_reasoning(tokenizers):
    pieces = parse(tokenizers["gemma"], "thought<channel|>Hi", prompt="<|channel>thought\n")
    assert pieces == [("reasoning", "thought"), ("content", "Hi")]


@pytest.mark.parametrize(
    ("family", "effort", "variables"),
    [
        ("harmony", "none", {"reasoning_effort": "low"}),
        ("harmony", "minimal", {"reasoning_effort": "low"}),
        ("harmony", "xhigh", {"reasoning_effort": "high"}),
        ("qwen", "high", {"enable_thinking": True}),
        ("deepseek", "low", {"thinking": True}),
        ("granite", "high", {}),
    ],
)
def test_effort_is_the_nearest_that_the_model_has(tokenizers, family, effort, variables):
    assert reply_format(tokenizers[family]).effort_variables(effort) == variables


@pytest.mark.parametrize("family", UNQUOTED)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "string"}, '\n  "a"\\\n', '\n  "a"\\\n'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter>b</arg_value>c</think>", "a</parameter>b</arg_value>c</think>"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1]", [1]),
        ({"type": "array"}, "[1", "[1"),
        ({"type": "array"}, json.dumps(["a"] * 99), ["a"] * 99),
        ({"type": ["array", "string"]}, "[1] " * 99, "[1] " * 99),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"enum": [1, 2]}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "007", "007"),
    ],
)
def test_the_schema_types_a_value_that_has_no_quotes(tokenizers, family, schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"enum": ["12"]}}}
    pieces = parse(tokenizers[family], write_calls(family, ("weather", {"x": written})), parameters)
    assert pieces == [CALL[0], ("arguments", json.dumps({"x": value}))]


@pytest.mark.parametrize(
    "reply",
    [
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>",
    ],
)
def test_qwen_coders_slips_are_forgiven(tokenizers, reply):
    assert parse(tokenizers["qwen_xml"], reply, enable_thinking=False) == CALL


@pytest.mark.parametrize("family", THOUGHTS)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, "line\n" * 300),
        ({"type": ["string", "null"]}, "line\n" * 300),
        ({"type": "array"}, [{"a": "b"}] * 300),
    ],
    ids=["string", "optional", "array"],
)
def test_arguments_stream(tokenizers, family, schema, value):
    parser = parser_for(tokenizers[family], {"properties": {"x": schema}})
    silence, pieces = 0, []
    for token in tokenizers[family].encode(write_calls(family, ("weather", {"x": value})), False):
        new = parser.feed(token)
        silence = 0 if new else silence + 1
        assert silence < (300 if schema["type"] != "string" and family in UNQUOTED else 60)
        pieces += new
    assert calls_in(joined(pieces + parser.flush())) == [("weather", {"x": value})]


@pytest.mark.parametrize("family", ["qwen", "granite", "deepseek", "gemma"])
@pytest.mark.parametrize("stray", ['a"b', 'print("}")'])
def test_a_stray_quote_spoils_its_own_call_alone(tokenizers, family, stray):
    reply = write_calls(family, ("say", {"x": "STRAY"}), ("weather", {"city": "Oslo"}))
    reply = reply.replace("STRAY", stray.replace('"', '<|"|>') if family == "gemma" else stray)
    name, arguments, *rest = parse(tokenizers[family], reply)
    assert (name, rest) == (("call", "say"), CALL)
    with pytest.raises(ValueError):
        json.loads(arguments[1])


@pytest.mark.parametrize("family", UNQUOTED)
def test_a_stray_quote_in_a_long_list_spoils_its_own_call_alone(tokenizers, family):
    reply = write_calls(family, ("weather", {"x": json.dumps(["a"] * 99)[:-1] + '"]'}), ("now", {}))
    pieces = parse(tokenizers[family], reply, {"properties": {"x": {"type": "array"}}})
    assert pieces[2:] == [("call", "now"), ("arguments", "{}")]


@pytest.mark.parametrize("family", TAGGED)
def test_a_call_that_is_cut_off_never_has_other_valid_arguments(tokenizers, family):
    arguments = {"city": "Oslo", "days": 12}
    ids = tokenizers[family].encode(write_calls(family, ("weather", arguments)), False)
    for length in range(len(ids)):
        try:
            calls = calls_in(parse(tokenizers[family], ids[:length]))
        except ValueError:
            continue
        assert calls in ([], [("weather", arguments)])


def random_value(rng, depth=0):
    kind = rng.choice(["string", "integer", "number", "boolean", "null", "array", "object"][: 7 - depth])
    items = [random_value(rng, 2)[1] for _ in range(rng.randrange(3))] if depth == 0 else []
    parts = [*'"\\\n\t {}[],:<>é🙂', "007", "true", "</", "<parameter=a>", "long text " * 30]
    values = {"string": "".join(rng.choices(parts, k=rng.randrange(6))), "integer": rng.randint(-9, 99)}
    values |= {"number": rng.random() * 1e-9, "boolean": rng.random() < 0.5, "null": None, "array": items}
    return kind, values.get(kind, {f"k{i}": item for i, item in enumerate(items)})


@pytest.mark.parametrize("family", THOUGHTS)
def test_any_arguments_come_back_as_they_were_written(tokenizers, family):
    rng = random.Random(0)
    for _ in range(100):
        fields = {f"p{i}": random_value(rng) for i in range(rng.randrange(4))}
        parameters = {"properties": {key: {"type": kind} for key, (kind, _) in fields.items()}}
        calls = [("weather", {key: value for key, (_, value) in fields.items()})] * (1 + (family in TAGGED))
        pieces = parse(tokenizers[family], THOUGHTS[family] + write_calls(family, *calls), parameters)
        assert calls_in(pieces) == calls
        assert "content" not in dict(pieces)


@pytest.mark.parametrize(
    ("family", "begun", "prompt_end", "reply", "expected"),
    [
        ("qwen", "List:", "assistant\nList:", "\n- a", [("content", "\n- a")]),
        ("qwen_xml", "def f():\n", "assistant\ndef f():\n", "\n <think>", [("content", "\n <think>")]),
        (
            "qwen",
            "<think>So",
            "assistant\n<think>So",
            "\nyes</think>A",
            [("reasoning", "\nyes"), ("content", "A")],
        ),
        ("qwen_xml", "<think>\nSo", "assistant\n<think>\nSo", "x", [("reasoning", "x")]),
        ("qwen_xml", "So</think>A", "assistant\n<think>\nSo</think>A", "\nB", [("content", "\nB")]),
        ("deepseek", "<think>So</think>A", "assistant: <think>So</think>A", "B", [("content", "B")]),
        ("gemma", "<|channel>thought\nSo", "model\n<|channel>thought\nSo", "x", [("reasoning", "x")]),
    ],
)
def test_a_message_is_continued_where_it_stops(tokenizers, family, begun, prompt_end, reply, expected):
    tokenizer, messages = tokenizers[family], [*QUESTION, {"role": "assistant", "content": begun}]
    prompt = tokenizer.render_chat(messages, continue_final_message=True)
    assert tokenizer.decode(prompt, skip_special_tokens=False).endswith(prompt_end)
    assert parse(tokenizer, reply, messages=messages, continue_final_message=True) == expected


@pytest.mark.parametrize("family", THOUGHTS)
def test_the_tokens_of_the_answer_are_told_from_the_rest(tokenizers, family):
    tokenizer, answer = tokenizers[family], "a < é"
    said = (
        f"<|channel|>commentary<|message|>{answer}<|end|><|start|>assistant"
        if family == "harmony"
        else answer
    )
    ids = tokenizer.encode(THOUGHTS[family] + said + write_calls(family, ("weather", {"city": "é"})), False)
    parser = parser_for(tokenizer)
    kept = [token for token in ids if (parser.feed(token), parser.in_answer)[1]]
    assert tokenizer.decode(kept, skip_special_tokens=False) == answer


def test_a_preamble_is_no_part_of_an_answer_that_has_a_form(tokenizers):
    tokenizer = tokenizers["harmony"]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
    parser = reply_format(tokenizer).parser([], params, {})
    reply = "<|channel|>commentary<|message|>Here.<|end|><|start|>assistant<|channel|>final<|message|>{}"
    pieces = [piece for token in tokenizer.encode(reply, False) for piece in parser.feed(token)]
    assert joined(pieces) == [("reasoning", "Here."), ("content", "{}")]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_damage_to_a_reply_parses(tokenizers, family):
    tokenizer, rng = tokenizers[family], random.Random(0)
    call = ("weather", {"a": "b", "c": [1, {"d": None}]})
    whole = tokenizer.encode(
        THOUGHTS[family] + write_calls(family, call, call) if family in THOUGHTS else "é"
    )
    for _ in range(200):
        ids = list(whole)
        for _ in range(rng.randint(1, 6)):
            at, source = rng.randint(0, len(ids)), rng.randrange(len(whole))
            junk = (
                [rng.randrange(VOCAB_SIZE)],
                [rng.randrange(256, VOCAB_SIZE)],
                whole[source : source + 20],
                [],
            )
            ids[at : at + rng.choice([0, 1, 30])] = rng.choice(junk)
        check_pieces(parse(tokenizer, ids, {"$ref": "#"} if rng.random() < 0.05 else {"properties": 3}))


def check_pieces(pieces):
    json.dumps(pieces, ensure_ascii=False).encode()
    kinds = [kind for kind, _ in pieces]
    for before, kind in zip([None, *kinds], [*kinds, None], strict=True):
        assert (before == "call") == (kind == "arguments")


@pytest.mark.parametrize("family", TAGGED)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.text() | st.sampled_from(["<", "<tool_", "call>", " ", "\n", "{", "}"]), max_size=12))
def test_no_text_is_lost(tokenizers, family, fragments):
    text = "Well" + "".join(fragments)
    assert parse(tokenizers[family], text, enable_thinking=False, thinking=False) == [("content", text)]
