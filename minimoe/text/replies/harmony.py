"""gpt-oss's replies: messages of the form `<|start|>assistant<|channel|>NAME<|message|>...<|end|>`.

The analysis channel is reasoning, a message addressed `to=functions.NAME` is a call on any channel,
and the rest is the answer. Text that stands where a header is due is taken as the answer too.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from minimoe.engine.params import SamplingParams
from minimoe.text.detokenizer import Detokenizer
from minimoe.text.replies.plain import Functions, Kind, Parser, Piece, ReplyFormat, quoted
from minimoe.text.tokenizer import Tokenizer

_LONGEST_HEADER = 256  # characters
_HEADER_WORDS = re.compile(r"(\s*(assistant|analysis|commentary|final|json|to=\S*)(?!\w))*\s*")
_CHANNELS = ("analysis", "commentary", "final")
_LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
_LEVELS |= {"high": "high", "xhigh": "high", "max": "high"}


class HarmonyFormat(ReplyFormat):
    TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
    calls_tools = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        ids = {token.strip("<|>"): tokenizer.backend.token_to_id(token) for token in self.TOKENS}
        self._marks = {token_id: mark for mark, token_id in ids.items()}
        self.stop_ids = (ids["call"], ids["return"])

    def parser(
        self, prompt_ids: Sequence[int], params: SamplingParams, functions: Functions, continues: bool = False
    ) -> Parser:
        detokenizer = Detokenizer(self._tokenizer, params.skip_special_tokens)
        parser = _HarmonyParser(detokenizer, self._marks, functions, bound=bool(params.structured_outputs))
        last_mark = next((self._marks[token] for token in reversed(prompt_ids) if token in self._marks), None)
        if last_mark == "message":  # the prompt ends inside the answer, which the reply continues
            parser.kind = "content"
        return parser

    def effort_variables(self, effort: str) -> dict[str, Any]:
        if effort not in _LEVELS:
            raise ValueError(f"the reasoning effort is one of {', '.join(_LEVELS)}, not {effort!r}")
        return {"reasoning_effort": _LEVELS[effort]}

    def lark(
        self, prompt_ids: Sequence[int], answer: str | None, calls: Mapping[str, str], parallel: bool
    ) -> str:
        start, channel, constrain, message, end = map(self.literal, self.TOKENS[:5])
        body = f'(" "? {constrain} "json" | " json")? {message}'
        endings = [f'{channel} "final" {body} {answer}'] if answer else []
        for name, arguments in calls.items():
            to = quoted(f" to=functions.{name}")
            endings.append(f'({channel} "commentary" {to} | {to} {channel} "commentary") {body} {arguments}')
        free = f'{message} TEXT {end} {start} "assistant"'
        return (
            f'start: ({channel} "analysis" {free})? ({channel} "commentary" {free})? ({" | ".join(endings)})'
        )


class _HarmonyParser(Parser):
    def __init__(
        self, detokenizer: Detokenizer, marks: Mapping[int, str], tools: Collection[str], bound: bool
    ) -> None:
        super().__init__(detokenizer)
        self._marks = marks
        self._tools = tools
        # A preamble is shown to the user, unless it would spoil an answer that must have a form.
        self._thought_channels = ("analysis", "commentary") if bound else ("analysis",)
        self.kind: Kind | None = None  # of the message's body; None while in a header
        self._header = ""
        self._has_channel = False
        self._empty = True  # the body, so far
        self._written: set[Kind] = set()

    def feed(self, token: int) -> list[Piece]:
        mark = self._marks.get(token)
        if mark is None:
            pieces = self._take(self._detokenizer.push(token))
            self.in_answer = self.kind == "content"
            return pieces
        self.in_answer = False
        pieces = self._take(self._detokenizer.flush())
        if mark == "message":
            return pieces + self._open_body() if self.kind is None else pieces
        if mark in ("start", "end", "call", "return") or (mark == "channel" and self.kind):
            pieces += self._close()
        if self.kind is None and mark in ("channel", "constrain"):
            self._header += " "
            self._has_channel |= mark == "channel"
        return pieces

    def flush(self) -> list[Piece]:
        pieces = self._take(self._detokenizer.flush())
        return pieces if self._may_be_header() else pieces + self._close()

    def _take(self, text: str) -> list[Piece]:
        if not text:
            return []
        if self.kind is None:
            self._header += text
            fits = self._has_channel or self._may_be_header()
            return [] if fits and len(self._header) <= _LONGEST_HEADER else self._abandon_header()
        if self._empty:
            self._empty = False
            if self.kind in self._written and self.kind != "arguments":
                text = "\n" + text  # between two messages
            self._written.add(self.kind)
        return [(self.kind, text)]

    def _after_header_words(self) -> str:
        words = _HEADER_WORDS.match(self._header)
        assert words  # the pattern matches the empty string
        return self._header[words.end() :]

    def _may_be_header(self) -> bool:
        rest = self._after_header_words()
        words = ("assistant", "to=", "json", *(_CHANNELS if self._has_channel else ()))
        return self.kind is None and any(word.startswith(rest) for word in words)

    def _abandon_header(self) -> list[Piece]:
        """No `<|message|>` came: what follows the header's own words is the body."""
        body = self._after_header_words()
        if not self._has_channel and "to=" not in self._header:
            body = self._header.removeprefix("assistant")
        self._header = self._header.removesuffix(body)
        return self._open_body() + self._take(body)

    def _open_body(self) -> list[Piece]:
        header = self._header
        self._header = ""
        self._has_channel = False
        self._empty = True
        recipient = match[1] if (match := re.search(r"to=(\S+)", header)) else "assistant"
        name = recipient.removeprefix("functions.")
        if self._tools and name and (name != recipient or name in self._tools):
            self.kind = "arguments"
            return [("call", name)]
        # A message to a tool that nobody runs, such as the browser, is only a thought.
        self.reasoning = recipient != "assistant" or any(name in header for name in self._thought_channels)
        self.kind = "reasoning" if self.reasoning else "content"
        return []

    def _close(self) -> list[Piece]:
        unopened = self.kind is None and (self._after_header_words() or "to=" in self._header)
        pieces = self._abandon_header() if unopened else []
        if self.kind == "arguments" and self._empty:
            pieces.append(("arguments", "{}"))
        self.kind = None
        self.reasoning = False
        self._header = ""
        self._has_channel = False
        return pieces
