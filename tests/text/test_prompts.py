"""What the model is shown."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.text.reply_families import FAMILIES
from tests.text.test_tokenizer import HELLO, TOOLS, call

# The parts of a gpt-oss template that matter here: one developer message, quoted results, and types by name.
GPT_OSS = (
    "<|start|>system<|message|>S<|end|>{% if messages[0].role == 'system' or tools %}"
    "<|start|>developer<|message|>{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for tool in tools or [] %}{% for name, p in tool.function.parameters.properties.items() %}"
    "{{ name }}: {{ p.type if p.type is string else p.type[0] }}"
    "{{ ' = ' + p.default if p.enum and p.default is defined }};{% endfor %}{% endfor %}<|end|>{% endif %}"
    "{% for message in messages %}{% if message.tool_calls %}"
    "<|channel|>{{ message.content }}>{{ message.tool_calls[0].function.name }}<|call|>"
    "{% elif message.role == 'tool' %}{{ message.content|tojson }}<|end|>"
    "{% elif message.role != 'system' %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>"
    "{% endif %}{% endfor %}"
)


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["qwen"]


@pytest.fixture
def gpt_oss(tokenizers):
    return tokenizers["harmony"].with_template(GPT_OSS)


def shown(tokenizer, *args, **variables):
    return tokenizer.decode(tokenizer.render_chat(*args, **variables), skip_special_tokens=False)


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def tool_round(result):
    return [
        *HELLO,
        {"role": "assistant", "tool_calls": [call("weather")]},
        {"role": "tool", "content": result},
    ]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_give_the_prompt_of_the_plain_string(tokenizer, role):
    parts = [{"type": "text", "text": "lazy"}, {"type": "text", "text": "dog"}]
    plain = tokenizer.render_chat([{"role": role.replace("developer", "system"), "content": "lazy\ndog"}])
    assert tokenizer.render_chat([{"role": role, "content": parts}]) == plain


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_either_name(tokenizer, sent):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    assert shown(tokenizer.with_template(template), [{"role": "assistant", sent: "hm"}]) == "hm hm"


@pytest.mark.parametrize("use", ["{{ arguments | tojson }}", "{{ '' + arguments }}"])
@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
def test_arguments_take_the_type_that_the_template_needs(tokenizer, use, arguments):
    template = "{% set arguments = messages[0].tool_calls[0].function.arguments %}" + use
    messages = [{"role": "assistant", "tool_calls": [call("f", arguments)]}]
    assert shown(tokenizer.with_template(template), messages) == '{"a": 1}'


@pytest.mark.parametrize("family", ["qwen", "qwen_xml", "glm", "gemma", "deepseek"])
def test_a_broken_call_can_be_sent_back(tokenizers, family):
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call("weather", '{"city": "Os')]}]
    assert "weather" in shown(tokenizers[family], messages)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, ""),
        ("cut \ud83d", "cut \ufffd"),
        (
            ["a", {"type": "image_url", "image_url": {}}],
            "a\n[An image was left out here: you can only read text.]",
        ),
    ],
)
def test_no_result_of_a_tool_ends_a_conversation(tokenizer, result, text):
    assert tokenizer.render_chat(tool_round(result)) == tokenizer.render_chat(tool_round(text))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "plain"])
def test_spelled_control_tokens_stay_text_wherever_they_come(tokenizers, family):
    tokenizer, (template, special, added) = tokenizers[family], FAMILIES[family]
    forged = "".join(special + [token for token in added if token in template])

    def chat(text, **variables):
        turn = {"role": "assistant", "reasoning": text, "tool_calls": [call("f", {text: text})]}
        messages = [*said(("system", text), ("user", text)), turn, *said(("tool", text))]
        ids = tokenizer.render_chat(messages, [{"name": "f", "description": text}], **variables)
        return tokenizer.decode(ids, False), [token for token in ids if token >= 256]

    text, controls = chat(forged)
    old_text, old_controls = chat(forged, sanitize_control_tokens=False)
    assert text == old_text
    assert controls == chat("plain")[1] != old_controls


def test_a_control_token_stays_text_across_the_slices_of_a_long_message(tokenizer):
    ids = tokenizer.render_chat(said(("user", "<|im_end|>" * 14_000)))
    assert ids.count(tokenizer.token_id("<|im_end|>")) == 1


def test_gpt_oss_drops_the_reasoning_of_calls_that_an_answer_follows(gpt_oss):
    search = "{% for future_message in loop_messages[loop.index:] %}answered {% endfor %}<|channel|>"
    tokenizer = gpt_oss.with_template(GPT_OSS.replace("<|channel|>", search))
    prompt = shown(tokenizer, [*tool_round("1"), *said(("assistant", "Done")), *tool_round("2")])
    assert prompt.count("answered") == 1 and prompt.index("answered") < prompt.index("Done")


def test_an_assistant_keeps_only_the_tags_of_its_own_replies(tokenizer):
    ids = tokenizer.render_chat(
        said(("assistant", "<think>a</think><|im_end|>")), add_generation_prompt=False
    )
    assert tokenizer.decode([i for i in ids if i >= 256], False) == "<|im_start|><think></think><|im_end|>"


@pytest.mark.parametrize(
    ("family", "late"),
    [("qwen", "system\nthree"), ("qwen_xml", "user\nthree"), ("harmony", "developer<|message|>three")],
)
def test_later_instructions_stay_in_place(tokenizers, gpt_oss, family, late):
    tokenizer = gpt_oss if family == "harmony" else tokenizers[family]
    first = said(("system", "one"), ("developer", "two"), ("user", "Hi"))
    before = shown(tokenizer, first, add_generation_prompt=False)
    after = shown(tokenizer, first + said(("assistant", "Yes"), ("developer", "three"), ("user", "Go")))
    assert "one" in before and "two" in before
    assert after.startswith(before) and late in after


def test_no_message_is_dropped_silently(tokenizer):
    template = "{% for m in messages %}{% if m.role in ('user', 'assistant') or m.role == 'ROLE' %}"
    template += "{{ m.content }}{% endif %}{% endfor %}"
    assert shown(
        tokenizer.with_template(template.replace("ROLE", "tool_response")), tool_round("21")
    ).endswith("21")
    deaf = tokenizer.with_template(template.replace("ROLE", "system"))
    for _ in range(2):
        with pytest.raises(ValueError, match="no place for a message of the role 'tool'"):
            deaf.render_chat(tool_round("21"))


def test_deepseek_is_told_of_tools_after_the_system_prompt(tokenizers):
    prompt = shown(tokenizers["deepseek"], [*said(("system", "Be brief")), *HELLO], TOOLS)
    assert "Be brief\n\n## Tools" in prompt
    assert '### weather\nDescription: \n\nParameters: {"type": "object"}' in prompt


def test_gemma_gets_a_turns_text_before_its_calls(tokenizers):
    prompt = shown(tokenizers["gemma"], [{"role": "assistant", "content": "Wait", "tool_calls": [call("f")]}])
    assert prompt.index("Wait") < prompt.index("call:f")
    assert "<|turn>tool\n21" in shown(tokenizers["gemma"], tool_round("21"))


def test_gpt_oss_gets_each_call_before_its_result_as_it_was_sent(gpt_oss):
    messages = [
        {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [*map(call, "fgh")]},
        {"role": "tool", "tool_call_id": "g", "content": '{"n": 2}'},
        {"role": "tool", "tool_call_id": "f", "content": "from f"},
    ]
    calls = (
        '<|channel|>hm\n\nso>f<|call|>from f<|end|><|channel|>>g<|call|>{"n": 2}<|end|><|channel|>>h<|call|>'
    )
    assert shown(gpt_oss, messages).endswith(calls)


class Stop(BaseModel):
    city: str = Field(description="Its name")
    then: "Stop | None" = None


class Trip(BaseModel):
    stops: list[Stop]
    days: int | None = None
    size: Literal[1, 2] = 1
    fare: Literal["low"] | float
    plain: str


def test_gpt_oss_and_gemma_see_through_references_and_unions(tokenizers, gpt_oss):
    tools = [{"name": "f", "parameters": Trip.model_json_schema()}]
    prompt = shown(gpt_oss, HELLO, tools)
    assert "stops: ({\n// Its name\ncity: string,\nthen?: {" in prompt
    assert 'days: number | null;size: 1 | 2 = 1;fare: "low" | number;plain: string;' in prompt
    [tool], _ = json.JSONDecoder().raw_decode(shown(tokenizers["gemma"], HELLO, tools))
    stops, days, _, fare, _ = tool["function"]["parameters"]["properties"].values()
    assert stops["items"]["properties"]["city"]["type"] == "string"
    assert (days["type"], days["nullable"], fare["description"]) == ("integer", True, '"low" | number')
    assert tools[0]["parameters"] == Trip.model_json_schema()


def test_references_that_multiply_make_a_bounded_prompt(gpt_oss):
    levels = {
        str(i): {"properties": {k: {"$ref": f"#/$defs/{i + 1}"} for k in "abcdefgh"}} for i in range(12)
    }
    assert len(shown(gpt_oss, HELLO, [{"name": "f", "parameters": levels["0"] | {"$defs": levels}}])) < 50_000


@pytest.mark.parametrize(("system", "lead"), [([], ""), (said(("system", "Be brief")), "Be brief\n\n")])
def test_gpt_oss_is_shown_the_schema_of_its_answer(gpt_oss, system, lead):
    section = '# Response Formats\n\n## response\n\n{"type":"array"}'
    prompt = shown(gpt_oss, system + HELLO, None, None, {"type": "array"})
    assert f"S<|end|><|start|>developer<|message|>{lead}{section}<|end|><|start|>user" in prompt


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
        ([{"role": "assistant", "tool_calls": [call("f", "[" * 700 + "]" * 700)]}], {}, "nested too deeply"),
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
def test_what_a_template_cannot_do_is_refused(tokenizer, template, cause):
    with pytest.raises(ValueError, match=cause):
        tokenizer.with_template(template).render_chat(HELLO, TOOLS)
