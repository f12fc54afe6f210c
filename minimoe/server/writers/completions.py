"""/v1/completions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from minimoe.engine.outputs import TokenLogprobs
from minimoe.server.choice import Choice
from minimoe.server.jobs import ServedModel
from minimoe.server.schemas import CompletionRequest, Object
from minimoe.server.writers.logprobs import finite, token_name, top
from minimoe.server.writers.writer import ChoicesWriter
from minimoe.text.detokenizer import Detokenizer


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    body: CompletionRequest

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        prompts: Any = body.prompt
        if not prompts or isinstance(prompts, str) or isinstance(prompts[0], int):
            prompts = [prompts]
        super().__init__(model, body, model.completion_job(body, prompts))
        self._echoes = [self._as_text(prompt) for prompt in prompts] if body.echo else []
        self._offsets: dict[Choice, _Offsets] = defaultdict(
            lambda: _Offsets(Detokenizer(model.tokenizer, body.skip_special_tokens))
        )

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt, self.body.skip_special_tokens)

    def _whole_entry(self, choice: Choice) -> Object:
        return self._entry(choice, first=True)

    def update(self, choice: Choice) -> bytes:
        first = choice not in self._begun
        if not (first or choice.pieces or choice.logprobs or choice.finish_reason or self._has_extras):
            choice.clear()
            return b""
        self._begun.add(choice)
        entry = self._entry(choice, first)
        if self._has_extras:
            entry |= self._extras(choice, first)
        choice.clear()
        return self._chunk(entry)

    def _entry(self, choice: Choice, first: bool) -> Object:
        text = "".join([text for _, text in choice.pieces])
        echoes = first and self.body.echo
        if echoes:
            text = self._echoes[choice.index // self.body.n] + text
        logprobs = None if self.body.logprobs is None else self._logprobs(choice, echoes)
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }

    def _logprobs(self, choice: Choice, echoes: bool) -> Object:
        offsets = self._offsets[choice]
        tokens, starts = choice.token_ids, []
        if echoes:
            starts = offsets.advance(choice.prompt_ids)
            offsets.position = len(self._echoes[choice.index // self.body.n])
            tokens = choice.prompt_ids + tokens
        scored = [*(choice.prompt_logprobs or () if echoes else ()), *choice.logprobs]
        return {
            "tokens": [token_name(self.model.tokenizer, token) for token in tokens],
            "token_logprobs": [finite(entry.logprob) if entry else None for entry in scored],
            "top_logprobs": [self._top(entry) if entry else None for entry in scored],
            "text_offset": starts + offsets.advance(choice.token_ids),
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """Of tokens that share a name, the chosen one counts, and else the likeliest."""
        named: dict[str, float] = {}
        for token, logprob in top(entry):
            named.setdefault(token_name(self.model.tokenizer, token), logprob)
        return named | {token_name(self.model.tokenizer, entry.token_id): finite(entry.logprob)}


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self.position = 0

    def advance(self, tokens: Iterable[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self.position)
            self.position += len(self._detokenizer.push((token,)))
        return starts
