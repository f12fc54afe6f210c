"""Replies that put reasoning in `<think>` tags, and calls in JSON after a tag.

Qwen3 writes `<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each call. Granite writes
one list of such objects, after its `<|tool_call|>` token or after a spelled-out `<tool_call>`.
A call is given out whole, once its JSON has ended. If it turns out to be no call, it is text.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from minimoe.text.detokenizer import Detokenizer
from minimoe.text.replies.plain import Parser, Piece, ReplyFormat
from minimoe.text.tokenizer import Tokenizer

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_LONGEST_GAP = 64  # characters of white space that are held back, in case a tag follows
_MAY_PRECEDE_CALL = re.compile(rf"\s{{0,{_LONGEST_GAP}}}(<[a-z_]{{0,9}})?\Z")


class TaggedFormat(ReplyFormat):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        template = tokenizer.chat_template
        self.think, self.end_think = tokenizer.token_id("<think>"), tokenizer.token_id("</think>")
        self._thinks = self.think is not None and self.end_think is not None
        self._lists_calls = "<|tool_call|>" in template
        self._open = tokenizer.token_id("<|tool_call|>" if self._lists_calls else _OPEN)
        self._close = tokenizer.token_id(_CLOSE)
        self.tags = {self._open: _OPEN, self._close: _CLOSE}
        one_by_one = _OPEN in template and "arguments" in template and self._close is not None
        writes_xml = "<function=" in template or "<arg_key>" in template
        self.calls_tools = self._open is not None and (self._lists_calls or one_by_one) and not writes_xml

    def _left_thinking(self, prompt_ids: Sequence[int]) -> bool | None:
        """Whether the prompt ends by opening the reasoning or by closing it. None: it is up to the model."""
        if not self._thinks:
            return False
        for token in reversed(prompt_ids):
            if token in (self.think, self.end_think):
                return token == self.think
            if self._tokenizer.token_bytes(token).strip():
                break
        return None

    def parser(
        self, prompt_ids: Sequence[int], tools: Collection[str] = (), skip_special_tokens: bool = True
    ) -> Parser:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens)
        thinking = self._left_thinking(prompt_ids)
        if thinking is False and not tools:
            return Parser(detokenizer)
        return _TaggedParser(detokenizer, self, thinking, bool(tools))

    def effort_variables(self, effort: str) -> dict[str, Any]:
        template = self._tokenizer.chat_template
        if "enable_thinking" in template:
            return {"enable_thinking": effort != "none"}
        if "<think>" in template:
            raise ValueError("reasoning effort cannot be honoured: this model's template has no such setting")
        return super().effort_variables(effort)

    def lark(
        self, prompt_ids: Sequence[int], answer: str | None, calls: Mapping[str, str], parallel: bool
    ) -> str:
        thought = f"TEXT <[{self.end_think}]> /\\n{{1,2}}/?"
        thoughts = {True: thought, False: "", None: f"(<[{self.think}]> {thought})?"}
        start = f"start: {thoughts[self._left_thinking(prompt_ids)]}"
        if not calls:
            return f"{start} {answer}"
        heads = {json.dumps(f'{{"name": {json.dumps(name)}, "arguments": '): calls[name] for name in calls}
        call = " | ".join(f'{head} {arguments} "}}"' for head, arguments in heads.items())
        tag = f"<[{self._open}]>"
        if self._lists_calls:
            body = '"[" call (", " call)* "]"' if parallel else '"[" call "]"'
        else:
            block = f'"\\n" call "\\n" <[{self._close}]>'
            body = f'{block} ("\\n" {tag} {block})*' if parallel else block
        opening = f"TEXT? {tag} | spelled" if answer == "TEXT" else f'{tag} | "{_OPEN}"'
        rules = [
            f"{start} (calls{f' | {answer}' if answer else ''})",
            f"calls: ({opening}) {body}",
            f"call: {call}",
            f'spelled[lazy]: TEXT "{_OPEN}"',
        ]
        return "\n".join(rules)


class _TaggedParser(Parser):
    def __init__(
        self, detokenizer: Detokenizer, form: TaggedFormat, thinking: bool | None, finds_calls: bool
    ) -> None:
        super().__init__(detokenizer)
        self._form, self._finds_calls = form, finds_calls
        self.reasoning = bool(thinking)
        self._may_think = thinking is None
        self._trim = thinking is not False  # drop the line breaks that lead a section
        self._held = ""
        self._call: _CallText | None = None
        self._after_call = False

    def feed(self, token: int) -> list[Piece]:
        if self.reasoning:
            if token == self._form.end_think:
                pieces = self._take(self._detokenizer.flush())
                self.reasoning, self._held, self._trim = False, "", True
                return pieces
        elif self._may_think and token == self._form.think:
            self.reasoning, self._may_think = True, False
            return []
        elif self._finds_calls and token in self._form.tags:
            return self._take(self._detokenizer.flush() + self._form.tags[token])
        return self._take(self._detokenizer.push((token,)))

    def flush(self) -> list[Piece]:
        pieces = self._take(self._detokenizer.flush())
        rest = self._call.as_text() if self._call else "" if self._after_call else self._held
        return [*pieces, ("content", rest)] if rest and not self.reasoning else pieces

    def _take(self, text: str) -> list[Piece]:
        if self._trim:
            text = text.lstrip("\n")
        if not text:
            return []
        self._trim = self._may_think = False
        if self.reasoning:  # the line breaks before the closing tag are no part of it
            text = self._held + text
            cut = max(len(text.rstrip("\n")), len(text) - _LONGEST_GAP)
            self._held = text[cut:]
            return [("reasoning", text[:cut])] if cut else []
        if not self._finds_calls:
            return [("content", text)]
        pieces: list[Piece] = []
        while text:
            text = self._read_call(self._call, text, pieces) if self._call else self._read_text(text, pieces)
        return pieces

    def _read_text(self, text: str, pieces: list[Piece]) -> str:
        """Add the text up to the next call to `pieces`, and return what follows its tag."""
        text, self._held = self._held + text, ""
        if self._after_call:
            text = text.lstrip().removeprefix(_CLOSE).lstrip()
            if _CLOSE.startswith(text):
                self._held = text
                return ""
            self._after_call = False
        before, tag, rest = text.partition(_OPEN)
        held = _MAY_PRECEDE_CALL.search(before)
        assert held  # the pattern matches the empty string
        cut = len(before.rstrip()) if tag else held.start()
        if cut:
            pieces.append(("content", before[:cut]))
        if tag:
            self._call = _CallText(before[cut:] + tag)
        else:
            self._held = before[cut:]
        return rest

    def _read_call(self, call: "_CallText", text: str, pieces: list[Piece]) -> str:
        rest = call.extend(text)
        if rest is None:
            return ""
        found = call.parse()
        pieces += found or [("content", call.as_text())]
        self._call, self._after_call = None, bool(found)
        return rest


class _CallText:
    """Collects the JSON value after a tag."""

    def __init__(self, lead: str) -> None:
        self._lead = lead
        self._parts: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = False

    def extend(self, text: str) -> str | None:
        """Once the value has ended, or cannot begin, return the text that follows it."""
        for i, char in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
            elif char in "[{":
                self._depth += 1
            elif char.isspace():
                continue
            elif self._depth == 0 or (self._depth == 1 and char in "]}"):
                end = i + self._depth
                self._parts.append(text[:end])
                return text[end:]
            else:
                self._depth -= char in "]}"
                self._in_string = char == '"'
        self._parts.append(text)
        return None

    def as_text(self) -> str:
        return self._lead + "".join(self._parts)

    def parse(self) -> list[Piece]:
        """The calls, or nothing if any is malformed."""
        pieces: list[Piece] = []
        try:
            value = json.loads("".join(self._parts), strict=False)
            for call in value if isinstance(value, list) else [value]:
                name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                (name + arguments).encode()  # raises for a name that is no string, or a lone surrogate
                if not name:
                    return []
                pieces += [("call", name), ("arguments", arguments)]
        except (ValueError, TypeError, KeyError, RecursionError):
            return []
        return pieces
