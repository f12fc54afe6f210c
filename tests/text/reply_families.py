"""Byte-level tokenizers with each family's control tokens, and short templates in each one's manner."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% if tools %}{{ tools | tojson }}{% endif %}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}<|channel|>analysis<|message|>"
    "{{ m.content }}<|end|>{{ m.tool_calls[0].function | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_QWEN = (
    "{% if tools %}{{ tools | tojson }} Put name and arguments in <tool_call> tags.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_GRANITE = (
    "{% if tools %}Call with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|role|>{{ m.role }}: {{ m.content }}<|end_of_text|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant: {% endif %}"
)
_QWEN_XML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"
)
_GLM = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|role|>{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}"
    "<|role|>assistant: {{ '</think>' if enable_thinking is false else '<think>' }}"
)
_GEMMA = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn>{{ m.role }}\n"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}<tool_call|>{% endfor %}"
    "{% if last == 'tool_response' %}{% endif %}{{ m.content }}<turn|>{% endfor %}<|turn>model\n"
    "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"
)
_DEEPSEEK = (
    "{% for m in messages %}<｜role｜>{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}{% endfor %}{% endfor %}"
    "<｜role｜>assistant: {{ '</think>' if thinking is false else '<think>' }}"
)
_PLAIN = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
_MARKS = ["return", "start", "channel", "constrain", "message", "end", "call"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_GLM_TAGS = [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_GEMMA_TAGS = ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
_DEEPSEEK_TAGS = [
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
]

# The template, the special tokens (the first ends a reply), and the added tokens that count as text.
FAMILIES = {
    "harmony": (_HARMONY, [f"<|{mark}|>" for mark in _MARKS], []),
    "qwen": (_QWEN, ["<|im_end|>", "<|im_start|>"], _TAGS),
    "qwen_xml": (_QWEN_XML, ["<|im_end|>", "<|im_start|>"], _TAGS),
    "glm": (_GLM, ["<|end|>", "<|role|>"], _GLM_TAGS),
    "glm_lines": (_GLM.replace("</arg_key>", "</arg_key>\n"), ["<|end|>", "<|role|>"], _GLM_TAGS),
    "gemma": (_GEMMA, [*_GEMMA_TAGS, "<|tool_response>"], []),
    "deepseek": (_DEEPSEEK, ["<｜end｜>"], ["<｜role｜>", "<think>", "</think>", *_DEEPSEEK_TAGS]),
    "granite": (_GRANITE, ["<|end_of_text|>", "<|role|>", "<|tool_call|>"], []),
    "plain": (_PLAIN, ["</s>", "<s>"], []),
}
END = 256
VOCAB_SIZE = 272  # as in real models, more than the tokenizer has


def write_tokenizer(folder, family):
    template, special, added = FAMILIES[family]
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    if family == "plain":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", END + 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": special[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
