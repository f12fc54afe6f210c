"""One sequence of a job: its tokens, turned into the pieces of a reply."""

from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minimoe.engine.outputs import FinishReason, Output, Scores, TokenLogprobs
from minimoe.engine.params import SamplingParams
from minimoe.text.replies import Piece, ReplyReader


@dataclass(slots=True)
class Prompt:
    """What a prompt's choices share. The first of them fills in what the engine reports."""

    ids: "array[int]"  # a tenth of a list's memory, and quick to send
    text: str | None = None  # if it was given as text
    logprobs: Scores | None = None
    cached_tokens: int = 0


@dataclass(slots=True, eq=False)
class Choice:
    """Its pieces, ids and logprobs gather until `clear`, so a slow reader gets larger chunks."""

    index: int  # in its job
    prompt: Prompt
    params: SamplingParams
    _eos_ids: Collection[int]
    _stop_ids: frozenset[int]
    _reader: ReplyReader | None
    _parallel_calls: bool
    custom_tools: Collection[str]  # whose calls have an input in place of arguments
    pieces: list[Piece] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: Scores = field(default_factory=Scores)
    on_logprobs: Callable[[Iterable[TokenLogprobs]], None] | None = None  # takes them in place of `logprobs`
    scores_answer_only: bool = False  # leaves out the logprobs of the reasoning, calls, tags and the end
    _in_answer: list[bool] = field(default_factory=list)  # for each token of the output that is being read
    _cleared_tokens: int = 0
    _routes: list[NDArray] | None = None  # the outputs' `routed_experts`
    reasoning_tokens: int = 0
    calls: list[str] = field(default_factory=list)  # the names of all so far
    started: bool = False
    ids_only: bool = False  # until the last output, extending `token_ids` is all that `add` would do
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    error: str | None = None

    @property
    def generated(self) -> int:
        return self._cleared_tokens + len(self.token_ids)

    def clear(self) -> None:
        self._cleared_tokens += len(self.token_ids)
        self.pieces = []
        self.token_ids = []
        if self.params.logprobs is not None:
            self.logprobs = Scores()

    def routed_experts(self) -> NDArray | None:
        """Of its prompt and reply, but for the last token, once it has ended well."""
        if self._routes is None or self.finish_reason in (None, "error"):
            return None
        start = min(self.params.routed_experts_prompt_start, len(self.prompt.ids))
        return np.concatenate(self._routes)[start : len(self.prompt.ids) + self.generated - 1]

    def call(self, name: str, arguments: str) -> dict[str, Any]:
        """A call in OpenAI's form, but for its id."""
        if name in self.custom_tools:
            return {"type": "custom", "custom": {"name": name, "input": arguments}}
        return {"type": "function", "function": {"name": name, "arguments": arguments}}

    def add(self, output: Output) -> None:
        """If this ends the choice and the output does not, the caller aborts the sequence."""
        if not self.started:
            self._start(output)
        if self._routes is not None and output.routed_experts is not None:
            self._routes.append(output.routed_experts)
        ids = output.token_ids
        if output.finish_reason:
            ids = self._end(output)
        elif self._reader:
            ids = self._read(self._reader, ids)
        self.token_ids += ids
        if output.logprobs:
            entries = output.logprobs[: len(ids)]
            take = self.on_logprobs or self.logprobs.extend
            take(compress(entries, self._in_answer) if self.scores_answer_only else entries)
            self._in_answer.clear()

    def _start(self, output: Output) -> None:
        self.started = True
        self._routes = None if output.routed_experts is None else []
        self.ids_only = self._reader is None and self.params.logprobs is None and self._routes is None
        if self.index % self.params.n == 0:
            self.prompt.cached_tokens = output.num_cached_tokens
            self.prompt.logprobs = output.prompt_logprobs

    def _read(self, reader: ReplyReader, ids: list[int]) -> list[int]:
        """Read tokens until the reply ends, and return those that were read."""
        for count, token in enumerate(ids, 1):
            self._gather(reader, reader.feed(token))
            self.reasoning_tokens += reader.parser.reasoning
            if self.scores_answer_only:
                self._in_answer.append(reader.parser.in_answer)
            if self.finish_reason:
                return ids[:count]
        return ids

    def _end(self, output: Output) -> list[int]:
        """Take the last output, and return the tokens of it that belong to the reply."""
        ids = output.token_ids
        last = ids[-1] if ids and output.finish_reason == "stop" else None
        at_eos = last in self._eos_ids
        at_stop_token = not at_eos and last in self._stop_ids
        if reader := self._reader:
            hides_last = (at_eos or at_stop_token) and not self.params.include_stop_str_in_output
            read = self._read(reader, ids[:-1] if hides_last else ids)
            if self.finish_reason:
                return read
            self._gather(reader, reader.flush())
        self._finish(output.finish_reason, last if at_stop_token else None)
        self.error = output.error
        return ids

    def _gather(self, reader: ReplyReader, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece[0] == "call":
                if self.calls and not self._parallel_calls:
                    return self._finish("stop", None)
                self.calls.append(piece[1])
            self.pieces.append(piece)
        if reader.stop_reason is not None:
            self._finish("stop", reader.stop_reason)

    def _finish(self, reason: FinishReason | None, stop_reason: str | int | None) -> None:
        if not self.finish_reason:
            self.finish_reason = "tool_calls" if reason == "stop" and self.calls else reason
            self.stop_reason = stop_reason


def join_pieces(pieces: Iterable[Piece]) -> tuple[str, str, list[tuple[str | None, str]]]:
    """The reasoning, the answer, and each call's name and arguments. No name: the rest of an earlier call."""
    texts: dict[str, list[str]] = {"reasoning": [], "content": []}
    calls: list[tuple[str | None, list[str]]] = []
    for kind, text in pieces:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls = calls or [(None, [])]
            calls[-1][1].append(text)
        else:
            texts[kind].append(text)
    joined = [(name, "".join(parts)) for name, parts in calls]
    return "".join(texts["reasoning"]), "".join(texts["content"]), joined
