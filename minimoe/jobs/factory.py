"""From what a caller gives to a job."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.choice import Choice, Prompt
from minimoe.jobs.custom_tools import CustomReader, as_functions
from minimoe.jobs.job import Job
from minimoe.text.replies import ReplyFormat, ReplyReader, Stops, reply_format
from minimoe.text.schemas import answer_schema
from minimoe.text.tokenizer import Tokenizer


class JobFactory:
    """Bad input raises `ValueError`. Threads may share one."""

    longest_text: int | None = None  # in tokens, of a text that need not fit the context

    def __init__(
        self, tokenizer: Tokenizer | None, limits: Limits, template_defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self.template_defaults = template_defaults or {}

    def from_prompts(
        self, given: Iterable[str | list[int]], params: SamplingParams, add_special_tokens: bool = True
    ) -> Job:
        """Each prompt is text or token ids, and is continued as it stands."""
        self.limits.check_params(params)
        prompts = []
        tokens = 0
        for each in given:
            if isinstance(each, str):
                tokenizer = self.tokenizer_for("a text prompt")
                ids = tokenizer.encode(each, add_special_tokens, self._token_limit(params)) if each else []
                prompts.append(self._prompt(ids, each, params))
            else:
                prompts.append(self._prompt(each, None, params))
            tokens += len(prompts[-1].ids)
            self._after_prompt(tokens)
        if params.stop or params.structured_outputs:
            self.tokenizer_for("a stop string" if params.stop else "structured_outputs")
        return self._job(prompts, params, ReplyFormat(self.tokenizer) if self.tokenizer else None, Chat(()))

    def _after_prompt(self, tokens: int) -> None:
        """A subclass may end a long list here, by raising. `tokens` counts the prompts so far."""

    def from_chat(self, chat: Chat, params: SamplingParams) -> Job:
        form = self.chat_format
        if chat.tools and not form.calls_tools:
            raise ValueError("tools are not supported: minimoe cannot parse this model's calls")
        if form.stop_ids and not params.ignore_eos:
            params = copy(params)  # `replace` would check every field again
            params.stop_token_ids = (*(params.stop_token_ids or ()), *form.stop_ids)
        self.limits.check_params(params)
        chat = as_functions(chat)
        ids = self.render(chat, params.structured_outputs, self._token_limit(params))
        return self._job([self._prompt(ids, None, params)], params, form, chat)

    def render(self, chat: Chat, answer: StructuredOutputsParams | None, limit: int | None) -> list[int]:
        """The prompt for the assistant's next turn. One that is plainly over `limit` is not tokenised."""
        effort = self.chat_format.effort_variables(chat.reasoning_effort) if chat.reasoning_effort else {}
        variables = {**self.template_defaults, **effort, **chat.variables}
        tokenizer = self.tokenizer_for("a chat")
        return tokenizer.render_chat(
            chat.messages, chat.listed_tools(), limit, answer_schema(answer), **variables
        )

    def _token_limit(self, params: SamplingParams) -> int | None:
        return self.longest_text if params.truncate_prompt_tokens else self.limits.max_model_len

    def _prompt(self, ids: list[int], text: str | None, params: SamplingParams) -> Prompt:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = max(self.limits.max_model_len - (params.max_tokens or 1), 1)
        if keep and len(ids) > keep:
            return self._prompt(ids[-keep:], None, params)
        self.limits.check_length(len(ids), params)
        return Prompt(self.limits.pack("the prompt", ids), text)

    def _with_bad_words(self, params: SamplingParams) -> SamplingParams:
        """A word has other tokens after a space than at the start of a line."""
        encode = self.tokenizer_for("bad_words").encode
        runs = [
            encode(space + word.lstrip(), False) for word in params.bad_words or () for space in ("", " ")
        ]
        return replace(params, bad_words_token_ids=[*params.bad_words_token_ids, *runs])

    def _job(
        self, prompts: list[Prompt], params: SamplingParams, form: ReplyFormat | None, chat: Chat
    ) -> Job:
        if params.bad_words:
            params = self._with_bad_words(params)
        functions = chat.callable_functions()
        by_name = {function["name"]: function for function in functions}
        required = chat.tool_choice == "required"
        limited = chat.allowed_tools is not None and bool(functions)
        binds_calls = required or limited or any(function.get("strict") for function in functions)
        continues = bool(chat.variables.get("continue_final_message"))
        stops = Stops(self.tokenizer, params, binds_calls) if self.tokenizer else None
        if stops and stops.engine_ids != params.stop_token_ids:
            params = replace(params, stop_token_ids=stops.engine_ids)
        eos_ids = () if params.ignore_eos else self.limits.eos_token_ids
        stop_ids = frozenset(params.stop_token_ids or ())
        read = partial(CustomReader, names=chat.custom_tools) if chat.custom_tools else ReplyReader
        choices = []
        for index, (prompt, _) in enumerate(product(prompts, range(params.n))):
            reader = None
            if form and stops and params.detokenize:
                reader = read(form.parser(prompt.ids, params, by_name, continues), stops)
            choices.append(
                Choice(
                    index, prompt, params, eos_ids, stop_ids, reader, chat.parallel_calls, chat.custom_tools
                )
            )
        job = Job(prompts, params, choices, finds_calls=bool(functions))
        if form and (params.structured_outputs or binds_calls):
            if continues:
                raise ValueError("continue_final_message cannot be combined with structured output")
            from minimoe.text.grammar import Calls, build_grammar  # loads llguidance

            calls = Calls(functions, required, chat.parallel_calls)
            job.build_grammar = partial(build_grammar, form, prompts[0].ids, params.structured_outputs, calls)
        return job

    @cached_property
    def chat_format(self) -> ReplyFormat:
        return reply_format(self.tokenizer_for("a chat"))

    def tokenizer_for(self, need: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{need} needs the tokenizer, and this LLM has skip_tokenizer_init=True")
        return self.tokenizer
