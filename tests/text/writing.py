"""Replies as each family writes them, and what the parser makes of them."""

import json
from itertools import groupby

from minimoe import SamplingParams
from minimoe.text.replies import reply_format

QUESTION = [{"role": "user", "content": "Hi"}]
# What follows each family's prompt, for the reasoning "Hm." to be over.
THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    "qwen": "<think>\nHm.\n</think>\n\n",
    "qwen_xml": "Hm.\n</think>\n\n",
    "glm": "Hm.</think>",
    "glm_lines": "Hm.</think>\n",
    "gemma": "<|channel>thought\nHm.\n<channel|>",
    "deepseek": "Hm.</think>",
    "granite": "",
}
UNQUOTED = ("qwen_xml", "glm", "glm_lines")


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _call(family, name, arguments):
    def entries(form):
        return "".join(form.format(k, v if isinstance(v, str) else _json(v)) for k, v in arguments.items())

    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    envelope = _json({"name": name, "arguments": arguments})
    qwen = entries("<parameter={}>\n{}\n</parameter>\n")
    glm = entries("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
    return {
        "harmony": f"{header}<|message|>{_json(arguments)}",
        "qwen": f"<tool_call>\n{envelope}\n</tool_call>",
        "qwen_xml": f"<tool_call>\n<function={name}>\n{qwen}</function>\n</tool_call>",
        "glm": f"<tool_call>{name}{entries('<arg_key>{}</arg_key><arg_value>{}</arg_value>')}</tool_call>",
        "glm_lines": f"<tool_call>{name}\n{glm}</tool_call>",
        "gemma": f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        "deepseek": f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(arguments)}<｜tool▁call▁end｜>",
        "granite": envelope,
    }[family]


def write_calls(family, *calls):
    """Each call is a name and its arguments."""
    texts = [_call(family, *call) for call in calls]
    if family == "granite":
        return f"<|tool_call|>[{', '.join(texts)}]"
    if family == "deepseek":
        return f"<｜tool▁calls▁begin｜>{''.join(texts)}<｜tool▁calls▁end｜>"
    return ("" if family in ("glm", "gemma") else "\n").join(texts)


def joined(pieces):
    assert all(text for _, text in pieces)
    return [(kind, "".join(text for _, text in run)) for kind, run in groupby(pieces, lambda p: p[0])]


def parser_for(tokenizer, parameters=None, tools=("weather",), prompt=None, messages=QUESTION, **variables):
    prompt_ids = tokenizer.encode(prompt) if prompt else tokenizer.render_chat(messages, **variables)
    functions = {name: {"name": name, "parameters": parameters} for name in tools}
    continues = variables.get("continue_final_message", False)
    return reply_format(tokenizer).parser(prompt_ids, SamplingParams(), functions, continues)


def parse(tokenizer, reply, *args, **options):
    parser = parser_for(tokenizer, *args, **options)
    ids = tokenizer.encode(reply, False) if isinstance(reply, str) else reply
    return joined([piece for token in ids for piece in parser.feed(token)] + parser.flush())
