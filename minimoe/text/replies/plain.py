"""A reply that is all answer. The other formats extend it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from minimoe.text.detokenizer import Detokenizer
from minimoe.text.tokenizer import Tokenizer

# A "call" holds a function's name and opens a call, which the "arguments" after it continue.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]  # its text is never empty


class Parser:
    """Takes any tokens, one at a time, so a reply parses the same however it is delivered."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self.reasoning = False  # whether the reply is now in its reasoning

    def feed(self, token: int) -> list[Piece]:
        """The pieces that this token settles."""
        text = self._detokenizer.push((token,))
        return self._take(text) if text else []

    def flush(self) -> list[Piece]:
        """What was held back, once the reply has ended."""
        return self._take(self._detokenizer.flush())

    def _take(self, text: str) -> list[Piece]:
        return [("content", text)] if text else []


class ReplyFormat:
    """What one family of models writes around its reasoning and its calls."""

    calls_tools = False
    stop_ids: tuple[int, ...] = ()  # end a chat reply, whatever the checkpoint lists

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def parser(
        self, prompt_ids: Sequence[int], tools: Collection[str] = (), skip_special_tokens: bool = True
    ) -> Parser:
        """A parser for one reply to this prompt. With no names in `tools`, it finds no calls."""
        return Parser(Detokenizer(self._tokenizer, skip_special_tokens))

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template variables that ask for this much reasoning."""
        if effort != "none":
            raise ValueError(f"reasoning effort {effort!r} cannot be honoured: this model does not reason")
        return {}

    def lark(
        self, prompt_ids: Sequence[int], answer: str | None, calls: Mapping[str, str], parallel: bool
    ) -> str:
        """A Lark grammar for the whole reply: any reasoning, then the answer or calls.

        `answer` names the answer's grammar: "TEXT" for any text, None if there must be a call.
        `calls` maps a function's name to the name of the grammar of its arguments.
        """
        return f"start: {answer}"
