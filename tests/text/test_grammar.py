import json

import numpy as np
import pytest

from minimoe.engine.limits import Limits
from minimoe.engine.params import StructuredOutputsParams as Form
from minimoe.text.grammar import Calls, Vocabulary, build_grammar
from minimoe.text.replies import ReplyFormat, reply_format
from minimoe.text.tokenizer import Tokenizer
from tests.text.reply_families import END, FAMILIES, VOCAB_SIZE, write_tokenizer

LIMITS = Limits(VOCAB_SIZE, 4096, eos_token_ids=(END,))
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "now"}]
OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
THOUGHT = "<|channel|>analysis<|message|>Any {text<|end|><|start|>assistant"
# For each family: what comes before an answer, and a call.
REPLIES = {
    "harmony": (
        f"{THOUGHT}<|channel|>final<|message|>",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
    ),
    "qwen": ("<think>\nAny {text\n</think>\n\n", f"<think>Hm</think>\n\n<tool_call>\n{CALL}\n</tool_call>"),
    "granite": ("", f"<tool_call>[{CALL}]"),
}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {
        family: Tokenizer(write_tokenizer(tmp_path_factory.mktemp(family), family)) for family in FAMILIES
    }


def compile_for(tokenizer, answer=None, calls=None, **variables):
    prompt = tokenizer.render_chat([{"role": "user", "content": "Hi"}], **variables)
    vocabulary = Vocabulary(tokenizer.backend.to_str(), tokenizer.backend.get_vocab_size(), LIMITS)
    return vocabulary.compile(build_grammar(reply_format(tokenizer), prompt, answer, calls)), prompt


def allowed(constraint):
    mask = np.empty(-(-VOCAB_SIZE // 32), np.int32)
    assert constraint.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def accepts(tokenizer, constraint, reply):
    constraint = constraint.copy()
    for token in [*tokenizer.encode(reply, False), END]:
        if constraint.finished:
            return token == END
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return constraint.finished


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (Form(json=CITY), OSLO, '{"city": "Bern"}'),
        (Form(json=json.dumps(CITY)), '{\n  "city":"Rome"\n}', "{}"),
        (Form(json_object=True), '{"a": [1, null]}', "[1]"),
        (Form(regex=r"\d+/é"), "12/é", "12/"),
        (Form(choice=['a"b', "日本"]), "日本", "a"),
        (Form(grammar='root ::= "a"+ "b"'), "aab", "b"),
    ],
)
@pytest.mark.parametrize("family", REPLIES)
def test_the_answer_is_bound_and_the_reasoning_is_free(tokenizers, family, form, good, bad):
    tokenizer, lead = tokenizers[family], REPLIES[family][0]
    constraint, _ = compile_for(tokenizer, form)
    assert accepts(tokenizer, constraint, lead + good)
    assert not accepts(tokenizer, constraint, lead + bad)
    assert not accepts(tokenizer, constraint, lead)


def test_no_reasoning_where_the_prompt_rules_it_out(tokenizers):
    qwen = tokenizers["qwen"]
    vocabulary = Vocabulary(qwen.backend.to_str(), qwen.backend.get_vocab_size(), LIMITS)
    raw = vocabulary.compile(build_grammar(ReplyFormat(qwen), [1], Form(json=CITY)))
    for constraint in raw, compile_for(qwen, Form(json=CITY), enable_thinking=False)[0]:
        assert accepts(qwen, constraint, OSLO)
        assert not accepts(qwen, constraint, "<think>Hm</think>" + OSLO)


def test_white_space_is_bounded(tokenizers):
    plain = tokenizers["plain"]
    constraint, _ = compile_for(plain, Form(json={"x-guidance": {"whitespace_pattern": " +"}}))
    assert accepts(plain, constraint, "[" + " " * 32 + "]")
    assert not any(accepts(plain, constraint, text) for text in ("[" + " " * 33 + "]", " []", "[] "))


@pytest.mark.parametrize("family", REPLIES)
def test_calls(tokenizers, family):
    tokenizer, (lead, call) = tokenizers[family], REPLIES[family]

    def verdicts(answer, required):
        constraint, _ = compile_for(tokenizer, answer, Calls(FUNCTIONS, required))
        replies = (
            call,
            call.replace("Oslo", "Bern"),
            call.replace("weather", "other"),
            lead + "Hi",
            lead + "{}",
        )
        return [accepts(tokenizer, constraint, reply) for reply in replies]

    assert verdicts(None, required=True) == [True, False, False, False, False]
    assert verdicts(None, required=False) == [True, False, False, True, True]
    assert verdicts(Form(json_object=True), required=False) == [True, False, False, False, True]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("family", REPLIES)
def test_whatever_the_masks_allow_parses_as_a_call(tokenizers, family, parallel):
    tokenizer, random = tokenizers[family], np.random.default_rng(0)
    start, prompt = compile_for(tokenizer, calls=Calls(FUNCTIONS, required=True, parallel=parallel))
    for _ in range(10):
        constraint, parser = start.copy(), reply_format(tokenizer).parser(prompt, ["weather", "now"])
        pieces = []
        while not constraint.finished:
            token = int(random.choice(allowed(constraint)))
            constraint.advance(token)
            pieces += parser.feed(token)
        pieces += parser.flush()
        assert not [text for kind, text in pieces if kind == "content"]
        names = [text for kind, text in pieces if kind == "call"]
        assert len(names) == 1 or (parallel and names)
        arguments = "".join(text for kind, text in pieces if kind == "arguments")
        first, _ = json.JSONDecoder().raw_decode(arguments)
        assert first in ([{"city": "Oslo"}, {"city": "Rome"}] if names[0] == "weather" else [{}])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Form(json={"type": "nonsense"}), "nonsense"),
        (Form(json={"$ref": "#/missing"}), "missing"),
        (Form(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Form(json="{"), "not valid JSON"),
        (Form(json="3"), "must be an object"),
        (Form(regex="(a"), "unclosed group"),
        (Form(grammar="start: missing"), "missing"),
        (Form(regex="a" * 70_000), "the limit is 65536"),
        (Form(json={"description": "a" * 300_000}), "the limit is 262144"),
    ],
)
@pytest.mark.parametrize("calls", [None, Calls(FUNCTIONS, required=True)])
def test_a_bad_grammar_names_its_cause(tokenizers, form, calls, cause):
    with pytest.raises(ValueError, match=cause):
        compile_for(tokenizers["qwen"], form, calls)


def test_a_long_chain_of_references_does_not_overflow_the_stack(tokenizers):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 1}}
    constraint, _ = compile_for(tokenizers["plain"], Form(json={"$ref": "#/$defs/0", "$defs": chain}))
    assert not constraint.finished


def test_only_a_strict_function_needs_every_keyword_enforced(tokenizers):
    function = {"name": "f", "parameters": {"properties": {"path": {"type": "string", "format": "path"}}}}
    compile_for(tokenizers["qwen"], calls=Calls([function], required=True))
    with pytest.raises(ValueError, match="path"):
        compile_for(tokenizers["qwen"], calls=Calls([function | {"strict": True}], required=True))
