import json
from contextlib import suppress
from functools import cache, partial
from random import Random
from types import SimpleNamespace

import jsonschema_rs
import numpy as np
import pytest
from llguidance import LLParserLimits

from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams
from minimoe.engine.params import StructuredOutputsParams as Form
from minimoe.engine.scheduling.edits import gather_edits
from minimoe.text.grammar import Calls, Vocabulary, build_grammar
from minimoe.text.replies import ReplyFormat, reply_format
from tests.text.reply_families import END, VOCAB_SIZE
from tests.text.writing import QUESTION, THOUGHTS, UNQUOTED, joined, parse, parser_for, write_calls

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
FINAL = "<|channel|>final<|message|>"
# For each family: what comes before an answer, and a call.
REPLIES = {
    family: (
        thought + FINAL * (family == "harmony"),
        thought + write_calls(family, ("weather", {"city": "Oslo"})),
    )
    for family, thought in THOUGHTS.items()
}


@cache
def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer.backend.to_str(), tokenizer.backend.get_vocab_size(), LIMITS)


def compile_for(tokenizer, answer=None, calls=None, **variables):
    prompt = tokenizer.render_chat(QUESTION, **variables)
    return vocabulary_of(tokenizer).compile(build_grammar(reply_format(tokenizer), prompt, answer, calls))


def accepts_call(tokenizers, family, parameters, strict):
    """A test of arguments."""
    functions = [{"name": "f", "parameters": parameters, "strict": strict}]
    constraint = compile_for(tokenizers[family], calls=Calls(functions, required=True))
    return lambda arguments: accepts(
        tokenizers[family], constraint, THOUGHTS[family] + write_calls(family, ("f", arguments))
    )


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
    constraint = compile_for(tokenizer, form)
    assert accepts(tokenizer, constraint, lead + good)
    assert not accepts(tokenizer, constraint, lead + bad)
    assert not accepts(tokenizer, constraint, lead)


def test_no_reasoning_where_the_prompt_rules_it_out(tokenizers):
    qwen = tokenizers["qwen"]
    raw = vocabulary_of(qwen).compile(build_grammar(ReplyFormat(qwen), [1], Form(json=CITY)))
    for constraint in raw, compile_for(qwen, Form(json=CITY), enable_thinking=False):
        assert accepts(qwen, constraint, OSLO)
        assert not accepts(qwen, constraint, "<think>Hm</think>" + OSLO)


@pytest.mark.parametrize("parameters", ["abc", [1]])
def test_parameters_that_are_no_schema_are_refused(tokenizers, parameters):
    with pytest.raises(ValueError, match="parameters of the function 'f'"):
        accepts_call(tokenizers, "qwen", parameters, strict=False)


def test_gemmas_masks_allow_only_keys_that_can_be_read_back(tokenizers):
    parameters = {"properties": {"dc:title": {"type": "boolean"}}, "required": ["dc:title"]}
    allows = accepts_call(tokenizers, "gemma", parameters, strict=True)
    assert allows({'"dc:title"': True}) and not allows({"dc:title": True})
    reply = write_calls("gemma", ("weather", {'"dc:title"': True}))
    assert parse(tokenizers["gemma"], reply)[-1] == ("arguments", '{"dc:title": true}')


def test_white_space_is_bounded(tokenizers):
    plain = tokenizers["plain"]
    constraint = compile_for(plain, Form(json={"x-guidance": {"whitespace_pattern": " +"}}))
    assert accepts(plain, constraint, "[" + " " * 32 + "]")
    assert not any(accepts(plain, constraint, text) for text in ("[" + " " * 33 + "]", " []", "[] "))


@pytest.mark.parametrize("family", REPLIES)
def test_calls(tokenizers, family):
    tokenizer, (lead, call) = tokenizers[family], REPLIES[family]

    def verdicts(answer, required):
        constraint = compile_for(tokenizer, answer, Calls(FUNCTIONS, required))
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
@pytest.mark.parametrize("family", [family for family in REPLIES if family != "harmony"])
def test_a_second_call_needs_leave(tokenizers, family, parallel):
    constraint = compile_for(tokenizers[family], calls=Calls(FUNCTIONS, required=True, parallel=parallel))
    reply = THOUGHTS[family] + write_calls(family, ("now", {}), ("weather", {"city": "Rome"}))
    assert accepts(tokenizers[family], constraint, reply) == parallel


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("granite", f'Well <tool_call>[{{"name": "weather", "arguments": {OSLO}}}]'),
        (
            "qwen_xml",
            "</think>So <function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ),
        ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}"),
        ("harmony", f"<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{OSLO}"),
        (
            "harmony",
            "<|channel|>commentary<|message|>A plan<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.weather<|message|>{OSLO}",
        ),
    ],
)
def test_other_ways_to_open_a_call_are_bound_too(tokenizers, family, reply):
    constraint = compile_for(tokenizers[family], calls=Calls(FUNCTIONS, required=False))
    assert accepts(tokenizers[family], constraint, reply)
    assert not accepts(tokenizers[family], constraint, reply.replace("Oslo", "Bern"))


@pytest.mark.parametrize("listed", [False, True])
def test_gemma_may_end_its_calls_by_asking_for_their_results(tokenizers, listed):
    tokenizer = tokenizers["gemma"]
    form = reply_format(tokenizer)
    assert form.stop_ids == (tokenizer.token_id("<|tool_response>"),)
    limits = Limits(VOCAB_SIZE, 4096, eos_token_ids=(END, *form.stop_ids * listed))
    grammar = build_grammar(form, [], None, Calls(FUNCTIONS, required=True))
    constraint = Vocabulary(tokenizer.backend.to_str(), VOCAB_SIZE, limits).compile(grammar)
    assert accepts(tokenizer, constraint, REPLIES["gemma"][1] + "<|tool_response>")


def random_schema(rng, depth=0):
    """Often a bad one."""
    junk = [
        None,
        True,
        False,
        -1,
        0,
        2,
        1e308,
        "",
        "a",
        "(",
        "#",
        "string",
        "array",
        [],
        ["a"],
        ["null", {}],
        {},
    ]
    if depth > 2 or rng.random() < 0.2:
        return rng.choice(junk)
    inner = partial(random_schema, rng, depth + 1)
    makers = dict.fromkeys(("items", "additionalProperties", "propertyNames"), inner)
    makers |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [inner(), inner()])
    makers["properties"] = lambda: {key: inner() for key in rng.sample(["a", "b c", '"', "", "<think>"], 2)}
    plain = ["type", "type", "enum", "const", "required", "$ref", "pattern", "format", "default"]
    plain += ["minLength", "maxItems", "minItems", "minimum"]
    keys = ["properties"] * (depth == 0) + rng.sample([*makers, *plain], rng.randint(0, 3))
    return {key: makers[key]() if key in makers and rng.random() < 0.9 else rng.choice(junk) for key in keys}


@pytest.mark.parametrize("family", ["harmony", "qwen_xml", "gemma"])
def test_any_schema_is_shown_and_read_and_only_a_strict_one_is_refused(tokenizers, family):
    tokenizer, rng = tokenizers[family], Random(family)
    for _ in range(40):
        function = {"name": "weather", "parameters": {"properties": {"a": random_schema(rng, 1)}}}
        if isinstance(top := random_schema(rng), dict):
            function["parameters"] |= top
        tokenizer.render_chat(QUESTION, [function])
        parse(tokenizer, write_calls(family, ("weather", {"a": 1})), function["parameters"])
        compile_for(tokenizer, calls=Calls([function], required=True))
        with suppress(ValueError):
            compile_for(tokenizer, calls=Calls([function | {"strict": True}], required=True))


def closed(*required, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


RICH = closed(
    "code",
    "tree",
    code={"type": "string", "pattern": "^[0-9]{3}$"},
    note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    day={"type": "string", "format": "date"},
    count={"type": "integer", "minimum": 1, "maximum": 20},
    flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    pair={
        "type": "array",
        "prefixItems": [{"const": "a"}, {"enum": [1, None]}],
        "items": False,
        "minItems": 2,
    },
    tree={"$ref": "#/$defs/tree"},
) | {"$defs": {"tree": closed("leaf", leaf={"enum": ["x", 2]}, next={"$ref": "#/$defs/tree"})}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", REPLIES)
def test_whatever_the_masks_allow_parses_as_calls_that_fit_the_schema(tokenizers, family, strict):
    tokenizer, random = tokenizers[family], np.random.default_rng(0)
    start = compile_for(
        tokenizer, calls=Calls([{"name": "weather", "parameters": RICH, "strict": strict}], True)
    )
    for _ in range(4):
        constraint, parser, pieces = start.copy(), parser_for(tokenizer, RICH), []
        while not constraint.finished:
            token = int(random.choice(allowed(constraint)))
            constraint.advance(token)
            pieces += parser.feed(token) if token != END else []
        pieces = joined(pieces + parser.flush())
        assert family == "harmony" or "content" not in dict(pieces)  # gpt-oss may write a preamble
        assert dict(pieces)["call"] == "weather"
        for arguments in (text for kind, text in pieces if kind == "arguments"):
            jsonschema_rs.validate(RICH, json.loads(arguments))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", REPLIES)
def test_arguments_are_bound_in_each_syntax(tokenizers, family, strict):
    fits = accepts_call(tokenizers, family, RICH, strict)
    good = {"code": "007", "note": "é\n", "day": "2024-02-29", "count": 20, "flags": [True, False]}
    good |= {"pair": ["a", None], "tree": {"leaf": "x", "next": {"leaf": 2}}}
    assert fits(good)
    assert fits({"code": "123", "note": None, "tree": {"leaf": 2}})
    bad = {
        "code": "07",
        "note": "four",
        "day": "2024-13-01",
        "count": 21,
        "flags": [],
        "pair": ["a"],
        "tree": {},
    }
    assert not [key for key in bad if fits(good | {key: bad[key]})]
    assert not fits(good | {"other": 1})
    assert not fits({"code": "007"})


@pytest.mark.parametrize("family", REPLIES)
def test_a_function_that_is_not_strict_takes_any_order_and_passes_over_what_cannot_be_enforced(
    tokenizers, family
):
    inner = {"properties": {"x": {}, "y": {"$ref": "#/missing"}}}
    properties = {"a": {"type": "string", "pattern": "(?=a)a", "format": "path"}, "b": inner}
    properties["c"] = {"type": "number", "minimum": 0, "maximum": 1.797e308}
    fits = accepts_call(tokenizers, family, {"properties": properties, "required": ["a"]}, strict=False)
    assert fits({"c": 1.5, "more": [{"k": None}], "b": {"y": 1, "x": "s"}, "a": "b"})
    assert not fits({"c": -1, "a": "b"})
    assert not fits({"c": 1})


@pytest.mark.parametrize("family", [*UNQUOTED, "gemma"])
def test_a_strict_schema_that_the_syntax_cannot_keep_is_refused(tokenizers, family):
    for parameters, cause in (
        (closed(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (closed(a={"type": "string", "format": "ipv6"}), "ipv6"),
        ({"minProperties": 1}, "minProperties"),
    ):
        with pytest.raises(ValueError, match=cause):
            accepts_call(tokenizers, family, parameters, strict=True)


def test_a_tagged_union_whose_tags_have_defaults(tokenizers):
    pets = {
        name: {"type": "object", "properties": {"kind": {"const": name, "default": name}}} for name in "ab"
    }
    union = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in pets]}
    named = {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": union,
        "$defs": pets,
    }
    constraint = compile_for(tokenizers["plain"], Form(json=named))
    replies = '{"x": {"kind": "b"}}', '{"x": {"kind": "c"}}', '{"x": {}}'
    assert [accepts(tokenizers["plain"], constraint, reply) for reply in replies] == [True, False, False]


@pytest.mark.parametrize(("family", "strict"), [("qwen", True), ("qwen", False), ("qwen_xml", True)])
def test_five_hundred_optional_properties(tokenizers, family, strict):
    parameters = closed(**{f"p{i}": {"type": "integer"} for i in range(500)})
    fits = accepts_call(tokenizers, family, parameters, strict)
    assert fits({"p1": 1, "p499": 2})
    assert not fits({"p500": 1})


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Form(json={"type": "nonsense"}), "nonsense"),
        (Form(json={"$ref": "#/missing"}), "missing"),
        (Form(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Form(json={"oneOf": [{"minimum": 1}, {"maximum": 2}]}), "may overlap: use anyOf"),
        (Form(json={"properties": {str(i): {} for i in range(1025)}}), "the limit is 1024"),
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
    constraint = compile_for(tokenizers["plain"], Form(json={"$ref": "#/$defs/0", "$defs": chain}))
    assert not constraint.finished


def test_only_a_strict_function_needs_every_keyword_enforced(tokenizers):
    function = {"name": "f", "parameters": {"properties": {"path": {"type": "string", "format": "path"}}}}
    compile_for(tokenizers["qwen"], calls=Calls([function], required=True))
    with pytest.raises(ValueError, match="path"):
        compile_for(tokenizers["qwen"], calls=Calls([function | {"strict": True}], required=True))


@pytest.mark.parametrize("family", ["qwen", "glm"])
def test_a_crowd_of_functions_gets_small_grammars(tokenizers, monkeypatch, family):
    monkeypatch.setattr("minimoe.text.grammar._MOST_IN_ANY_ORDER", 2)
    functions = [{"name": name, "parameters": CITY} for name in ("a", "b", "c")]
    tokenizer = tokenizers[family]
    for name, city, allowed in (
        ("a", "Oslo", True),
        ("c", "Rome", True),
        ("d", "Oslo", False),
        ("b", "Bern", family == "glm"),
    ):
        constraint = compile_for(tokenizer, calls=Calls(functions, True), enable_thinking=False)
        assert accepts(tokenizer, constraint, write_calls(family, (name, {"city": city}))) == allowed


def test_masks_that_are_made_together_equal_those_made_alone_and_one_fault_fails_one(tokenizers):
    tokenizer = tokenizers["plain"]
    constraints = [compile_for(tokenizer, Form(regex=regex)) for regex in ("a+", "ab", "ab", "[0-9]")]
    constraints[2].advance(tokenizer.token_id("a"))
    constraints.insert(1, SimpleNamespace(fill_mask=lambda out: False))
    fields = {"plain": False, "done": False, "penalties": None, "params": SamplingParams()}
    requests = [SimpleNamespace(constraint=constraint, **fields) for constraint in constraints]
    wanted = [
        np.arange(-(-VOCAB_SIZE // 32) * 32) if i == 1 else allowed(c) for i, c in enumerate(constraints)
    ]
    assert wanted[2].tolist() != wanted[3].tolist()
    failed = []
    for faulty in [], requests[4:]:
        for request in faulty:
            with pytest.raises(ValueError):
                request.constraint.advance(tokenizer.token_id("a"))
            wanted[4] = wanted[1]
        masks = gather_edits(requests, VOCAB_SIZE, lambda request, _: failed.append(request)).masks
        bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
        assert [np.flatnonzero(row).tolist() for row in bits] == [row.tolist() for row in wanted]
        assert failed == faulty


@pytest.mark.parametrize(("copies", "fewest", "most"), [(4, 0, 0), (1000, 1, 16)])
def test_a_kept_grammar_does_not_wear_out(tokenizers, monkeypatch, copies, fewest, most):
    """Each answer adds new states to a lexer, and a few answers fit its limit."""
    monkeypatch.setattr("minimoe.text.grammar._PARSER_LIMITS", LLParserLimits(max_lexer_states=3000))
    monkeypatch.setattr("minimoe.text.grammar._COPIES", copies)
    tokenizer = tokenizers["harmony"]
    vocabulary = vocabulary_of.__wrapped__(tokenizer)
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /(a|b)*a(a|b){20}/"}]})
    letters = [tokenizer.backend.token_to_id(letter) for letter in "ab"]
    failures = 0
    for answer in range(240):
        try:
            constraint = vocabulary.compile(grammar)
            for token in Random(answer).choices(letters, k=100):
                assert token in allowed(constraint)
                constraint.advance(token)
        except ValueError:
            failures += 1
    assert fewest <= failures <= most
