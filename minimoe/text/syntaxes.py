"""How each family writes its reasoning and its calls. One description serves the parser and the masks.

A syntax is chosen by what the chat template mentions. gpt-oss's is of another kind: `replies/harmony.py`.
"""

import re
from dataclasses import dataclass
from functools import cached_property

TAG = re.compile(r"(<[^<>\s]+>)")


@dataclass(frozen=True)
class Thought:
    """Reasoning stands between two tokens."""

    opening: str
    closing: str
    label: str = ""  # a word after the opening


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written `opening first call between call ... last`. The parser forgives other white space."""

    sign: str  # a pattern that the template holds
    opening: str
    call: str  # with NAME and ARGUMENTS
    between: str
    first: str = ""
    last: str = ""
    entry: str = ""  # one argument, with KEY and VALUE, where strings have no quotes; empty: one object
    quote: str = '"'  # around a string in an object. With any other, keys are bare and nothing is escaped.
    slips: tuple[str, ...] = ()  # what the model may write for the opening, or for the start of the call
    breaks: tuple[str, ...] = ()  # no JSON string can hold these, so they end a call that has a stray quote
    stops: tuple[str, ...] = ()  # the tokens with which the model asks for the results

    @cached_property
    def around_call(self) -> list[str]:
        """What stands before the name, before the arguments, and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    @cached_property
    def around_entry(self) -> list[str]:
        """What stands before the key, before the value, and after it."""
        return re.split("KEY|VALUE", self.entry)

    @cached_property
    def tags(self) -> frozenset[str]:
        """Any of them may be a token."""
        return frozenset(TAG.findall(" ".join([self.opening, self.call, self.last, self.entry, self.quote])))


THOUGHTS = (Thought("<|channel>", "<channel|>", label="thought"), Thought("<think>", "</think>"))

QWEN_XML = CallSyntax(  # Qwen3.5, Qwen3.6 and Qwen3-Coder
    sign="<function=",
    opening="<tool_call>",
    call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    between="\n<tool_call>",
    entry="<parameter=KEY>\nVALUE\n</parameter>\n",
    slips=("<function=",),
    breaks=("\n</parameter>",),
)
GLM_4_7 = CallSyntax(
    sign="</arg_key><arg_value>",
    opening="<tool_call>",
    call="NAMEARGUMENTS</tool_call>",
    between="<tool_call>",
    entry="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    breaks=("</arg_value><arg_key>", "</arg_value></tool_call>"),
    stops=("<|observation|>",),
)
GLM_4_5 = CallSyntax(
    sign="<arg_key>",
    opening="<tool_call>",
    call="NAME\nARGUMENTS</tool_call>",
    between="\n<tool_call>",
    entry="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    breaks=("</arg_value>\n",),
    stops=("<|observation|>",),
)
GEMMA = CallSyntax(
    sign=r"<\|tool_call>",
    opening="<|tool_call>",
    call="call:NAMEARGUMENTS<tool_call|>",
    between="<|tool_call>",
    quote='<|"|>',
    breaks=("<tool_call|>",),
    stops=("<|tool_response>",),
)
DEEPSEEK = CallSyntax(
    sign=r"(?s)\A(?!.*```json).*<｜tool▁sep｜>",  # before V3.1, the arguments stood in a code block
    opening="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    between="",
    last="<｜tool▁calls▁end｜>",
    breaks=("<｜tool▁call▁end｜>",),
)
GRANITE = CallSyntax(
    sign=r"<\|tool_call\|>",
    opening="<|tool_call|>",
    first="[",
    call='{"name": "NAME", "arguments": ARGUMENTS}',
    between=", ",
    last="]",
    slips=("<tool_call>",),
    breaks=('}, {"name"',),
)
QWEN_JSON = CallSyntax(  # Qwen3
    sign=r"(?s)\A(?=.*arguments).*<tool_call>",
    opening="<tool_call>",
    call='\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    between="\n<tool_call>",
    breaks=("\n</tool_call>", "</tool_call>\n", "</tool_call><tool_call>"),
)


def call_syntax(template: str) -> CallSyntax | None:
    syntaxes = (QWEN_XML, GLM_4_7, GLM_4_5, GEMMA, DEEPSEEK, GRANITE, QWEN_JSON)
    return next((syntax for syntax in syntaxes if re.search(syntax.sign, template)), None)
