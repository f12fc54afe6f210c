"""From the body of a request to token ids and checked parameters. Bad input raises `ValueError`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.server import bounds
from minimoe.server.errors import ApiError
from minimoe.server.schemas import (
    CompletionRequest,
    Conversational,
    Object,
    ResponseFormat,
    Sampled,
    Templated,
)
from minimoe.text.grammar import Calls, build_grammar
from minimoe.text.replies import ReplyFormat, reply_format
from minimoe.text.tokenizer import Tokenizer

_PASSED_ON = (
    *("n", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("prompt_logprobs", "detokenize", "skip_special_tokens"),
)


@dataclass(frozen=True)
class Job:
    """A request that the engine can run: `params.n` choices for each prompt."""

    prompts: list[list[int]]
    params: SamplingParams
    form: ReplyFormat
    build_grammar: Callable[[], str] | None = None  # may take seconds, and raise `ValueError`
    tools: frozenset[str] = frozenset()
    parallel_calls: bool = True


class ServedModel:
    """A model's text side. Threads may share it."""

    def __init__(self, name: str, tokenizer: Tokenizer, limits: Limits, defaults: Mapping[str, Any]) -> None:
        self.name, self.tokenizer, self.limits, self._defaults = name, tokenizer, limits, defaults
        self._raw_form, self._chat_form = ReplyFormat(tokenizer), reply_format(tokenizer)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"there is no model {name!r} here: this server runs {self.name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def completion_job(self, body: CompletionRequest, prompts: Sequence[Any]) -> Job:
        """Each prompt is text or token ids."""
        self.check_name(body.model)
        if len(prompts) * body.n > bounds.SEQUENCES:
            raise ValueError(
                f"{len(prompts)} prompts times n={body.n} is over the limit of {bounds.SEQUENCES}"
            )
        if not all(prompts):
            raise ValueError("the prompt is empty")
        fields: Object = {"logprobs": body.logprobs, "max_tokens": _token_limit(body, 16)}
        if body.echo and body.logprobs is not None:
            if body.prompt_logprobs not in (None, body.logprobs):
                raise ValueError("with echo, prompt_logprobs must equal logprobs")
            fields["prompt_logprobs"] = body.logprobs
        params = self._params(body, fields, scores=body.echo)
        ids = []
        for prompt in prompts:
            ids.append(
                self.tokenizer.encode(prompt, body.add_special_tokens) if type(prompt) is str else prompt
            )
            self.limits.check(ids[-1], params)
        if (body.echo or body.return_token_ids) and sum(map(len, ids)) * body.n > bounds.REPLY_ENTRIES:
            raise ValueError(f"the reply would repeat over {bounds.REPLY_ENTRIES} tokens: split the request")
        answer = _answer_form(body)
        grammar = partial(build_grammar, self._raw_form, (), answer) if answer else None
        return Job(ids, params, self._raw_form, grammar)

    def chat_job(self, body: Conversational, messages: list[Object], tools: list[Object]) -> Job:
        self.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        form = self._chat_form
        if tools and not form.calls_tools:
            raise ValueError("tools are not supported: minimoe cannot parse this model's calls")
        functions, required = _callable_functions(body, tools)
        fields = {"max_tokens": _token_limit(body), "logprobs": body.top_logprobs if body.logprobs else None}
        params = self._params(body, fields, stop_ids=() if body.ignore_eos else form.stop_ids)
        ids = self.render(body, messages, tools if functions else [])
        self.limits.check(ids, params)
        parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)  # a name asks for one call
        answer, grammar = _answer_form(body), None
        if answer or required or any(function.get("strict") for function in functions):
            if body.continue_final_message or body.chat_template_kwargs.get("continue_final_message"):
                raise ValueError("continue_final_message cannot be combined with structured output")
            grammar = partial(build_grammar, form, ids, answer, Calls(functions, required, parallel))
        names = frozenset(function["name"] for function in functions)
        return Job([ids], params, form, grammar, names, parallel)

    def render(self, body: Templated, messages: list[Object], tools: list[Object]) -> list[int]:
        variables = self._chat_form.effort_variables(body.reasoning_effort) if body.reasoning_effort else {}
        if body.documents and "documents" not in self.tokenizer.chat_template:
            raise ValueError("this model's chat template has no place for documents")
        for name in ("add_generation_prompt", "continue_final_message", "documents"):
            if (value := getattr(body, name)) is not None:
                variables[name] = value
        return self.tokenizer.render_chat(messages, tools, **variables | body.chat_template_kwargs)

    def _params(
        self, body: Sampled, fields: Object, stop_ids: Sequence[int] = (), scores: bool = False
    ) -> SamplingParams:
        given = {name: value for name in _PASSED_ON if (value := getattr(body, name)) is not None}
        for token in body.logit_bias:
            if not re.fullmatch(r"-?[0-9]{1,18}", token):
                raise ValueError(f"the keys of logit_bias must be token ids, not {token!r}")
        params = SamplingParams(
            **{**self._defaults, **given, **fields},
            stop_token_ids=(*body.stop_token_ids, *stop_ids),
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()} or None,
        )
        if any(len(stop) > bounds.STOP_LENGTH for stop in params.stop or ()):
            raise ValueError(f"a stop string is longer than the limit of {bounds.STOP_LENGTH} characters")
        if params.max_tokens == 0 and not scores and params.prompt_logprobs is None:
            raise ValueError("a limit of 0 tokens only scores the prompt: it needs echo or prompt_logprobs")
        return params


def _token_limit(body: Sampled, default: int | None = None) -> int | None:
    return next((n for n in (body.max_completion_tokens, body.max_tokens) if n is not None), default)


def _answer_form(body: Sampled) -> StructuredOutputsParams | None:
    wanted = _from_response_format(body.response_format)
    if (outputs := body.structured_outputs) is None:
        return wanted
    if wanted:
        raise ValueError("give a response format or structured_outputs, not both")
    return StructuredOutputsParams(**outputs.model_dump(by_alias=True))


def _from_response_format(form: ResponseFormat | None) -> StructuredOutputsParams | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    schema = (form.json_schema or form).definition
    if schema is None:
        raise ValueError("a response format of type json_schema needs a schema")
    return StructuredOutputsParams(json=schema)


def _callable_functions(body: Conversational, tools: list[Object]) -> tuple[list[Object], bool]:
    """The functions that `tool_choice` lets the reply call, and whether it must call one."""
    functions = [_function(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    choice = body.tool_choice
    if choice == "required" and not functions:
        raise ValueError('tool_choice is "required", but there are no function tools')
    if isinstance(choice, str):
        return [] if choice == "none" else functions, choice == "required"
    name = (choice.function or choice).name
    named = [function for function in functions if function["name"] == name]
    if not named:
        raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return named, True


def _function(tool: Object, where: str) -> Object:
    function = tool.get("function")
    if (tool.get("type") or "function") != "function" or not isinstance(function, dict):
        raise ValueError(f"{where} must be a function: no other kind of tool is supported")
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise ValueError(f"{where} needs a name of up to 128 letters, digits and _ . : / -, not {name!r}")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError(f"the parameters of {where} must be a JSON schema, as an object")
    return function
