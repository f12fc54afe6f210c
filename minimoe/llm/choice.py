"""One request in the engine, and what it has produced so far."""

from collections.abc import Callable, Collection
from typing import Any

from minimoe.engine.outputs import Constraint, FinishReason, Output, TokenLogprobs
from minimoe.engine.params import SamplingParams
from minimoe.llm.results import CompletionOutput, Logprob
from minimoe.text.replies import Parser, Piece, ReplyReader
from minimoe.text.tokenizer import Tokenizer


class Choice:
    """Gathers the engine's outputs for one request, until `take` hands them over."""

    def __init__(
        self,
        request_id: int,
        index: int,
        params: SamplingParams,
        eos_ids: Collection[int],
        tokenizer: Tokenizer | None,
        parser: Parser | None,
        constraint: Constraint | None,
    ) -> None:
        self.request_id, self.index, self.params, self.constraint = request_id, index, params, constraint
        self._eos_ids, self._tokenizer = eos_ids, tokenizer
        self._reader = ReplyReader(parser, params) if parser else None
        self._texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        self._calls: list[dict[str, Any]] = []
        self.token_ids: list[int] = []
        self.ids_only = False  # until the last output, extending `token_ids` is all that `add` would do
        self.finish_reason: FinishReason | None = None
        self.on_finish: Callable[[], object] | None = None
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._logprobs: list[dict[int, Logprob]] = []
        self._stop_reason: str | int | None = None
        self._error: str | None = None

    def add(self, output: Output) -> None:
        self.ids_only = self._reader is None and self.params.logprobs is None
        self.num_cached_tokens = self.num_cached_tokens or output.num_cached_tokens
        if output.prompt_logprobs is not None:
            self.prompt_logprobs = [entry and self._by_token(entry) for entry in output.prompt_logprobs]
        ids, finish_reason = output.token_ids, output.finish_reason
        spoken = len(ids)  # the token that stops a request is no part of its text
        if finish_reason == "stop" and ids:
            if ids[-1] in self._eos_ids and not self.params.ignore_eos:
                spoken -= 1
            elif ids[-1] in (self.params.stop_token_ids or ()):
                spoken, self._stop_reason = spoken - 1, ids[-1]
        if reader := self._reader:
            for i in range(spoken):
                self._gather(reader.feed(ids[i]))
                if reader.stop_string is not None:
                    ids = ids[: i + 1]
                    break
            if finish_reason:
                self._gather(reader.flush())
            if reader.stop_string is not None:
                finish_reason, self._stop_reason = "stop", reader.stop_string
        self.token_ids += ids
        if output.logprobs:
            self._logprobs += map(self._by_token, output.logprobs[: len(ids)])
        self.finish_reason, self._error = finish_reason, output.error

    def take(self) -> CompletionOutput:
        """Everything since the last call."""
        output = CompletionOutput(
            index=self.index,
            text="".join(self._texts["content"]),
            reasoning="".join(self._texts["reasoning"]),
            tool_calls=self._calls if self.finish_reason else [],
            token_ids=self.token_ids,
            logprobs=None if self.params.logprobs is None else self._logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self._error,
        )
        self.token_ids, self._logprobs = [], []
        self._texts = {"content": [], "reasoning": []}
        return output

    def _gather(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                self._calls.append(
                    {"id": f"call_{len(self._calls)}", "type": "function", "function": function}
                )
            elif kind == "arguments":
                self._calls[-1]["function"]["arguments"] += text
            else:
                self._texts[kind].append(text)

    def _by_token(self, entry: TokenLogprobs) -> dict[int, Logprob]:
        found = {entry.token_id: Logprob(entry.logprob, entry.rank, self._spell(entry.token_id))}
        for rank, (token, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
            found.setdefault(token, Logprob(logprob, rank, self._spell(token)))
        return found

    def _spell(self, token: int) -> str | None:
        return self._tokenizer.token_bytes(token).decode(errors="replace") if self._tokenizer else None
