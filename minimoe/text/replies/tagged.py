"""Replies that put their reasoning and their calls between tags, as `syntaxes.py` describes them."""

import re
from collections.abc import Mapping, Sequence
from string import whitespace
from typing import Any

from minimoe.engine.params import SamplingParams
from minimoe.text.detokenizer import Detokenizer
from minimoe.text.replies.calls import CallReader
from minimoe.text.replies.plain import Functions, Kind, Parser, Piece, ReplyFormat, quoted
from minimoe.text.replies.scanner import LONGEST_GAP, Reading, Scanner
from minimoe.text.tokenizer import Tokenizer


class TaggedFormat(ReplyFormat):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        ids = tokenizer.control_ids
        self.syntax = tokenizer.template.syntax
        self.calls_tools = self.syntax is not None
        self.tags = {ids[tag]: tag for tag in (self.syntax.tags if self.syntax else ()) if tag in ids}
        self.stop_ids = tuple(ids[tag] for tag in (self.syntax.stops if self.syntax else ()) if tag in ids)
        thought = tokenizer.template.thought
        self.think = ids[thought.opening] if thought else None
        self.end_think = ids[thought.closing] if thought else None
        self.label = thought.label if thought else ""

    def _left_thinking(self, prompt_ids: Sequence[int], continues: bool = False) -> bool | None:
        """Whether the prompt ends in the reasoning or after it. None: it is up to the model."""
        if self.think is None:
            return False
        tail = b""
        for token in reversed(prompt_ids):
            if token in (self.think, self.end_think):
                return token == self.think
            if token in self._tokenizer.special_ids:
                break
            if not continues:
                tail = self._tokenizer.token_bytes(token).strip() + tail
                if not self.label.encode().endswith(tail):
                    break
        return False if continues else None

    def parser(
        self, prompt_ids: Sequence[int], params: SamplingParams, functions: Functions, continues: bool = False
    ) -> Parser:
        detokenizer = Detokenizer(self._tokenizer, params.skip_special_tokens)
        thinking = self._left_thinking(prompt_ids, continues)
        if thinking is False and not functions:
            return Parser(detokenizer)
        return _TaggedParser(
            detokenizer, self, functions, thinking, trims=thinking is not False and not continues
        )

    def effort_variables(self, effort: str) -> dict[str, Any]:
        for switch in ("enable_thinking", "thinking"):  # the second is DeepSeek's
            if re.search(rf"(?<![\w.'\"]){switch}\b", self._tokenizer.template.source):
                return {switch: effort != "none"}
        return {}

    def lark(
        self, prompt_ids: Sequence[int], answer: str | None, calls: Mapping[str, str], parallel: bool
    ) -> str:
        thought = f"TEXT <[{self.end_think}]> /\\n{{1,2}}/?"
        thoughts = {True: thought, False: "", None: f"(<[{self.think}]> {thought})?"}
        start = f"start: {thoughts[self._left_thinking(prompt_ids)]}"
        syntax = self.syntax
        if not calls or not syntax:
            return f"{start} {answer}"
        before_name, after_name, closing = map(self.literal, syntax.around_call)
        lead = f"{self.literal(syntax.first)} {before_name}"
        text = "TEXT?" if answer == "TEXT" else ""
        opening = self.literal(syntax.opening)
        openings = [f"{text} {opening} {lead}"] if opening.startswith("<[") else []
        rules = []
        for i, spelled in enumerate((syntax.opening, *syntax.slips)):  # the parser takes these for calls too
            rules.append(f"spelled{i}[lazy]: {text} {quoted(spelled)}")
            openings.append(f"spelled{i} {'' if spelled in syntax.call else lead}")
        more = f"({self.literal(syntax.between)} {before_name} call)*" if parallel else ""
        stop = " ".join(f"<[{token}]>?" for token in self.stop_ids)
        named = " | ".join(f"{quoted(name)} {after_name} {arguments}" for name, arguments in calls.items())
        rules += [
            f"{start} (calls{f' | {answer}' if answer else ''})",
            f"calls: ({' | '.join(openings)}) call {more} {self.literal(syntax.last)} {stop}",
            f"call: ({named}) {closing}",
        ]
        return "\n".join(rules)


class _TaggedParser(Parser):
    """The reasoning and the answer are sections, which only tokens part. Calls are sought in their text."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        form: TaggedFormat,
        functions: Functions,
        thinking: bool | None,
        trims: bool,
    ) -> None:
        super().__init__(detokenizer)
        self._form = form
        self._text = Scanner()
        self._calls = None
        self._openings: tuple[str, ...] = ()
        if form.syntax and functions:
            self._calls = CallReader(form.syntax, functions, self._text, self._emit)
            self._openings = (form.syntax.opening, *form.syntax.slips)
        self._may_think = thinking is None
        self._pieces: list[Piece] = []
        self._begin_section(bool(thinking), trims)

    def _begin_section(self, reasoning: bool, trims: bool = True, label: str = "") -> None:
        self.reasoning = reasoning
        self.in_answer = False
        self._thought_open = reasoning  # stays so after a call has ended the reasoning
        self._saw_tag = False
        self._trim = "\n" if trims else ""  # what is dropped until the next text
        self._gap = ""  # white space, which is dropped if a tag follows
        self._text.ended = False
        self._section = self._read_section(label)

    def feed(self, token: int) -> list[Piece]:
        form = self._form
        if token == form.end_think and self._thought_open and not (self._calls and self._calls.calling):
            pieces = self.flush()
            self._begin_section(reasoning=False)
            return pieces
        if token == form.think and self._may_think:
            self._may_think = False
            self._begin_section(reasoning=True, label=form.label)
            return []
        if self._calls and token in form.tags:
            self._saw_tag = True
            return self._take(self._detokenizer.flush() + form.tags[token])
        text = self._detokenizer.push(token)
        pieces = self._take(text)
        if not text and self.in_answer and not self._text.text:  # a stop string may spell a skipped token
            self._release_gap()
        return pieces

    def flush(self) -> list[Piece]:
        self._text.ended = True
        return self._take(self._detokenizer.flush())

    def _take(self, text: str) -> list[Piece]:
        self._may_think = self._may_think and not text.strip("\n")
        self._pieces = []
        self._text.text += text
        self.in_answer = not (self.reasoning or (text and not text.strip(self._trim)))
        next(self._section, None)
        if self._calls and (self._calls.calling or self._text.log is not None or self._trim == whitespace):
            self.in_answer = False
        return self._pieces

    def _read_section(self, label: str) -> Reading[None]:
        if label:
            yield from self._text.take(label)
        while opening := (yield from self._text.stream(self._openings, self._say)):
            if self._calls and (self._saw_tag or not self.reasoning):  # a thought may spell a call out
                self._say((yield from self._calls.read(opening)))
            else:
                self._say(self._text.read(len(opening)))
        if not self.reasoning:
            self._release_gap()

    def _release_gap(self) -> None:
        self._emit("content", self._gap)
        self._gap = ""

    def _say(self, text: str) -> None:
        if not (text := text.lstrip(self._trim)):
            return
        self._trim = ""
        text = self._gap + text
        held = "\n" if self.reasoning else whitespace if self._calls else ""
        cut = max(len(text.rstrip(held)), len(text) - LONGEST_GAP)
        self._gap = text[cut:]
        self._emit("reasoning" if self.reasoning else "content", text[:cut])

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":  # it ends the reasoning, even if the model never does
            self.reasoning = False
            self._gap = ""
            self._trim = whitespace
        if text:
            self._pieces.append((kind, text))
