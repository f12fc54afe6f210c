"""From the body of a request to a job. Bad input raises `ValueError`."""

import re
from typing import Any

from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.schema import CompletionRequest, Conversational, Sampled, Templated
from minimoe.server.apis.schema import Object

# The fields that a body and `SamplingParams` both have under one name.
_PASSED_ON = tuple(Sampled.model_fields.keys() & SamplingParams.__dataclass_fields__.keys())


def completion_job(model: ServedModel, body: CompletionRequest) -> Job:
    model.check_name(body.model)
    prompts: Any = body.prompt
    if not prompts or isinstance(prompts, str) or isinstance(prompts[0], int):
        prompts = [prompts]
    if len(prompts) * body.n > bounds.SEQUENCES:
        raise ValueError(f"{len(prompts)} prompts times n={body.n} is over the limit of {bounds.SEQUENCES}")
    fields: Object = {"logprobs": body.logprobs, "max_tokens": _token_limit(body, 16)}
    if body.echo and body.logprobs is not None:
        if body.prompt_logprobs not in (None, body.logprobs):
            raise ValueError("with echo, prompt_logprobs must equal logprobs")
        fields["prompt_logprobs"] = body.logprobs
    params = _params(model, body, fields, scores=body.echo)
    job = model.from_prompts(prompts, params, body.add_special_tokens)
    repeated = sum(len(prompt.ids) for prompt in job.prompts) * body.n
    if (body.echo or body.return_token_ids) and repeated > bounds.REPLY_ENTRIES:
        raise ValueError(f"the reply would repeat over {bounds.REPLY_ENTRIES} tokens: split the request")
    return job


def chat_job(model: ServedModel, body: Conversational, messages: list[Object], tools: list[Object]) -> Job:
    model.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs: true")
    for i, tool in enumerate(tools):
        _check_function(tool, f"tools[{i}]")
    choice = body.tool_choice
    chat = Chat(
        messages,
        tools,
        template_variables(model, body),
        body.reasoning_effort,
        tool_choice=choice if isinstance(choice, str) else "required",
        allowed_tools=None if isinstance(choice, str) else [(choice.function or choice).name or ""],
        parallel_calls=body.parallel_tool_calls and isinstance(choice, str),  # a name asks for one call
    )
    fields = {"max_tokens": _token_limit(body), "logprobs": body.top_logprobs if body.logprobs else None}
    return model.from_chat(chat, _params(model, body, fields))


def template_variables(model: ServedModel, body: Templated) -> Object:
    if body.documents and "documents" not in model.tokenizer.chat_template:
        raise ValueError("this model's chat template has no place for documents")
    names = {"add_generation_prompt", "continue_final_message", "documents"}
    return body.model_dump(include=names, exclude_none=True) | body.chat_template_kwargs


def _params(model: ServedModel, body: Sampled, fields: Object, scores: bool = False) -> SamplingParams:
    given = {name: value for name in _PASSED_ON if (value := getattr(body, name)) is not None}
    for token in body.logit_bias:
        if not re.fullmatch(r"-?[0-9]{1,18}", token):
            raise ValueError(f"the keys of logit_bias must be token ids, not {token!r}")
    given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()} or None
    given["structured_outputs"] = _answer_form(body)
    params = SamplingParams(**{**model.defaults, **given, **fields})
    if any(len(stop) > bounds.STOP_LENGTH for stop in params.stop or ()):
        raise ValueError(f"a stop string is longer than the limit of {bounds.STOP_LENGTH} characters")
    if params.max_tokens == 0 and not scores and params.prompt_logprobs is None:
        raise ValueError("a limit of 0 tokens only scores the prompt: it needs echo or prompt_logprobs")
    return params


def _token_limit(body: Sampled, default: int | None = None) -> int | None:
    return next((n for n in (body.max_completion_tokens, body.max_tokens) if n is not None), default)


def _answer_form(body: Sampled) -> StructuredOutputsParams | None:
    form = body.response_format
    if body.structured_outputs:
        if form and form.type != "text":
            raise ValueError("give a response format or structured_outputs, not both")
        return StructuredOutputsParams(**body.structured_outputs.model_dump(by_alias=True))
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    schema = (form.json_schema or form).definition
    if schema is None:
        raise ValueError("a response format of type json_schema needs a schema")
    return StructuredOutputsParams(json=schema)


def _check_function(tool: Object, where: str) -> None:
    function = tool.get("function")
    if (tool.get("type") or "function") != "function" or not isinstance(function, dict):
        raise ValueError(f"{where} must be a function: no other kind of tool is supported")
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise ValueError(f"{where} needs a name of up to 128 letters, digits and _ . : / -, not {name!r}")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError(f"the parameters of {where} must be a JSON schema, as an object")
