"""A reply that is all answer. The other formats extend it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from minimoe.engine.params import SamplingParams
from minimoe.text.detokenizer import Detokenizer
from minimoe.text.messages import Message
from minimoe.text.syntaxes import TAG, CallSyntax
from minimoe.text.tokenizer import Tokenizer

# A "call" holds a function's name and opens a call, which the "arguments" after it continue.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]  # its text is never empty
Functions = Mapping[str, Message]  # by name


class Parser:
    """Takes any tokens, one at a time, so a reply parses the same however it is delivered."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self.reasoning = False  # whether the reply is now in its reasoning
        self.in_answer = True  # whether the last token is part of the answer's text, though maybe held back

    def feed(self, token: int) -> list[Piece]:
        """The pieces that this token settles."""
        text = self._detokenizer.push(token)
        return [("content", text)] if text else []

    def flush(self) -> list[Piece]:
        """What was held back, once the reply has ended."""
        text = self._detokenizer.flush()
        return [("content", text)] if text else []


class ReplyFormat:
    """What one family of models writes around its reasoning and its calls."""

    calls_tools = False
    syntax: CallSyntax | None = None  # without one, a call's arguments are JSON
    stop_ids: tuple[int, ...] = ()  # end a chat reply, whatever the checkpoint lists

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def parser(
        self, prompt_ids: Sequence[int], params: SamplingParams, functions: Functions, continues: bool = False
    ) -> Parser:
        """A parser for one reply, which `continues` the prompt's last message or begins its own."""
        return Parser(Detokenizer(self._tokenizer, params.skip_special_tokens))

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template variables that ask for the model's nearest level to this much reasoning."""
        return {}

    def lark(
        self, prompt_ids: Sequence[int], answer: str | None, calls: Mapping[str, str], parallel: bool
    ) -> str:
        """A Lark grammar for the whole reply: any reasoning, then the answer or calls.

        `answer` names the answer's grammar: "TEXT" for any text, None if there must be a call.
        `calls` maps a function's name to the name of the grammar of its arguments.
        """
        return f"start: {answer}"

    def literal(self, text: str) -> str:
        """`text` in Lark. A tag is its token, if the vocabulary has one."""
        ids = self._tokenizer.control_ids
        parts = filter(None, TAG.split(text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in parts)


def quoted(text: str) -> str:
    """A string in JSON, and so in Lark."""
    return json.dumps(text, ensure_ascii=False)
