"""From what a caller gives to what the engine takes."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams
from minimoe.llm.choice import Choice
from minimoe.llm.results import RequestOutput
from minimoe.text.messages import Message
from minimoe.text.replies import ReplyFormat, reply_format
from minimoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minimoe.text.grammar import GrammarCompiler


@dataclass(slots=True)
class Job:
    """One prompt, and a request for each of its `n` choices."""

    text: str | None
    prompt_ids: list[int]
    choices: list[Choice]

    def result(self) -> RequestOutput:
        return RequestOutput(
            prompt=self.text,
            prompt_token_ids=self.prompt_ids,
            prompt_logprobs=self.choices[0].prompt_logprobs,
            num_cached_tokens=self.choices[0].num_cached_tokens,
            outputs=[choice.take() for choice in self.choices],
        )


class JobFactory:
    """Makes jobs that the engine will accept. A bad prompt raises `ValueError`."""

    def __init__(self, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._request_ids = itertools.count()

    def from_prompt(self, prompt: object, params: SamplingParams) -> Job:
        if isinstance(prompt, Mapping) and len(prompt) == 1:
            if (ids := prompt.get("prompt_token_ids")) is not None:
                ids = ids.tolist() if hasattr(ids, "tolist") else ids
                if not isinstance(ids, list | tuple | range):
                    raise ValueError(f"prompt_token_ids must be a list of integers, not {type(ids).__name__}")
                return self._job(None, list(ids), params)
            prompt = prompt.get("prompt", prompt)
        if not isinstance(prompt, str):
            raise ValueError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}')
        return self._job(
            prompt, self._tokenizer_for("a text prompt").encode(prompt) if prompt else [], params
        )

    def from_messages(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        tools: Sequence[Message] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Job:
        ids = self._tokenizer_for("a chat").render_chat(messages, tools, **(variables or {}))
        form = self.chat_format
        if tools and not form.calls_tools:
            raise ValueError("minimoe cannot read this model's tool calls, so it takes no tools")
        if form.stop_ids and not params.ignore_eos:
            params = replace(params, stop_token_ids=(*(params.stop_token_ids or ()), *form.stop_ids))
        names = [(tool.get("function") or tool)["name"] for tool in tools or ()]
        return self._job(None, ids, params, form, names)

    def _job(
        self,
        text: str | None,
        ids: list[int],
        params: SamplingParams,
        form: ReplyFormat | None = None,
        tools: Collection[str] = (),
    ) -> Job:
        self._limits.check(ids, params)
        tokenizer = self._tokenizer if params.detokenize else None
        if params.stop:
            self._tokenizer_for("a stop string")
        grammar = None
        if params.structured_outputs:
            if tools:
                raise ValueError("structured_outputs would rule out every tool call: give it or tools")
            grammar = self._grammars.constraint(params.structured_outputs, ids, chat=form is not None)
        choices = []
        for index in range(params.n):
            if index and params.prompt_logprobs is not None:  # the first choice scores the prompt for all
                params = replace(params, prompt_logprobs=None)
            parser = None
            if tokenizer:
                parser = (form or ReplyFormat(tokenizer)).parser(ids, tools, params.skip_special_tokens)
            constraint = grammar.copy() if grammar else None
            eos_ids = self._limits.eos_token_ids
            choices.append(
                Choice(next(self._request_ids), index, params, eos_ids, tokenizer, parser, constraint)
            )
        return Job(text, ids, choices)

    @cached_property
    def chat_format(self) -> ReplyFormat:
        return reply_format(self._tokenizer_for("a chat"))

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        tokenizer = self._tokenizer_for("structured_outputs")
        from minimoe.text.grammar import GrammarCompiler  # llguidance loads only for those who use it

        return GrammarCompiler(tokenizer, self._limits)

    def _tokenizer_for(self, need: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{need} needs the tokenizer, and this LLM has skip_tokenizer_init=True")
        return self._tokenizer
