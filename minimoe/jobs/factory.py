"""From what a caller gives to a job."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.choice import Choice, Prompt
from minimoe.jobs.job import Job
from minimoe.text.replies import ReplyFormat, ReplyReader, Stops, reply_format
from minimoe.text.schemas import answer_schema
from minimoe.text.tokenizer import Tokenizer


class JobFactory:
    """Bad input raises `ValueError`. Threads may share one."""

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
        prompts = []
        for each in given:
            if isinstance(each, str):
                tokenizer = self.tokenizer_for("a text prompt")
                ids = tokenizer.encode(each, add_special_tokens, self._token_limit(params)) if each else []
                prompts.append(self._prompt(ids, each, params))
            else:
                prompts.append(self._prompt(each, None, params))
        if params.stop or params.structured_outputs:
            self.tokenizer_for("a stop string" if params.stop else "structured_outputs")
        return self._job(prompts, params, ReplyFormat(self.tokenizer) if self.tokenizer else None, Chat(()))

    def from_chat(self, chat: Chat, params: SamplingParams) -> Job:
        form = self.chat_format
        if chat.tools and not form.calls_tools:
            raise ValueError("tools are not supported: minimoe cannot parse this model's calls")
        if form.stop_ids and not params.ignore_eos:
            params = replace(params, stop_token_ids=(*(params.stop_token_ids or ()), *form.stop_ids))
        ids = self.render(chat, params)
        return self._job([self._prompt(ids, None, params)], params, form, chat)

    def render(self, chat: Chat, params: SamplingParams | None = None) -> list[int]:
        """The prompt for the assistant's next turn."""
        effort = self.chat_format.effort_variables(chat.reasoning_effort) if chat.reasoning_effort else {}
        tools = () if chat.tool_choice == "none" else chat.tools
        limit = self._token_limit(params) if params else None
        schema = answer_schema(params.structured_outputs) if params else None
        variables = {**self.template_defaults, **effort, **chat.variables}
        return self.tokenizer_for("a chat").render_chat(chat.messages, tools, limit, schema, **variables)

    def _token_limit(self, params: SamplingParams) -> int | None:
        """Past this, a text need not be tokenised to its end."""
        return None if params.truncate_prompt_tokens else self.limits.max_model_len

    def _prompt(self, ids: list[int], text: str | None, params: SamplingParams) -> Prompt:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = max(self.limits.max_model_len - (params.max_tokens or 1), 1)
        prompt = Prompt(ids[-keep:]) if keep and len(ids) > keep else Prompt(ids, text)
        self.limits.check(prompt.ids, params)
        return prompt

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
        binds_calls = required or any(function.get("strict") for function in functions)
        continues = bool(chat.variables.get("continue_final_message"))
        stops = Stops(self.tokenizer, params, binds_calls) if self.tokenizer else None
        if stops and stops.engine_ids != params.stop_token_ids:
            params = replace(params, stop_token_ids=stops.engine_ids)
        eos_ids = () if params.ignore_eos else self.limits.eos_token_ids
        choices = []
        for index, (prompt, _) in enumerate(product(prompts, range(params.n))):
            reader = None
            if form and stops and params.detokenize:
                reader = ReplyReader(form.parser(prompt.ids, params, by_name, continues), stops)
            choices.append(Choice(index, prompt, params, eos_ids, reader, chat.parallel_calls))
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
