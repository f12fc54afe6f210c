"""From the body of a request to a job. Bad input raises `ValueError`."""

import re
from typing import Any

from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel, check_tool_name
from minimoe.server.apis.openai.schema import CompletionRequest, Conversational, NamedTool, Sampled, Templated
from minimoe.server.apis.schema import Object

# The fields that a body and `SamplingParams` both have under one name.
_PASSED_ON = tuple(Sampled.model_fields.keys() & SamplingParams.__dataclass_fields__.keys())
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")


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
    return model.from_prompts(
        prompts, _params(model, body, fields, scores=body.echo), body.add_special_tokens
    )


def chat_job(model: ServedModel, body: Conversational, messages: list[Object], tools: list[Object]) -> Job:
    model.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs: true")
    names = [_checked_name(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    variables = template_variables(model, body)
    chat = Chat(messages, tools, variables, body.reasoning_effort, **_tool_choice(body, names))
    fields = {"max_tokens": _token_limit(body), "logprobs": body.top_logprobs if body.logprobs else None}
    job = model.from_chat(chat, _params(model, body, fields))
    for choice in job.choices:
        choice.scores_answer_only = body.logprobs and body.detokenize
    return job


def template_variables(model: ServedModel, body: Templated) -> Object:
    if body.documents and "documents" not in model.tokenizer.template.source:
        raise ValueError("this model's chat template has no place for documents")
    names = ("add_generation_prompt", "continue_final_message", "documents")
    given = {name: value for name in names if (value := getattr(body, name)) is not None}
    return given | body.chat_template_kwargs


def flat_name(namespace: object, name: object) -> str:
    """What the model calls a tool, since templates know no namespaces."""
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else str(name)


def _tool_choice(body: Conversational, names: list[str]) -> Object:
    choice = body.tool_choice
    if isinstance(choice, str):
        return {"tool_choice": choice, "parallel_calls": body.parallel_tool_calls}
    if choice.type != "allowed_tools":
        return {"tool_choice": "required", "allowed_tools": _named(choice, names), "parallel_calls": False}
    listed = choice.allowed_tools or choice
    allowed = [name for tool in listed.tools for name in _named(tool, names)]
    return {"tool_choice": listed.mode, "allowed_tools": allowed, "parallel_calls": body.parallel_tool_calls}


def _named(tool: NamedTool, names: list[str]) -> list[str]:
    if tool.type == "namespace":
        prefix = flat_name(tool.name, "")
        return [name for name in names if name.startswith(prefix)]
    is_hosted = tool.type not in ("function", "custom")
    return [] if is_hosted else [flat_name(tool.namespace, (tool.function or tool.custom or tool).name)]


def _params(model: ServedModel, body: Sampled, fields: Object, scores: bool = False) -> SamplingParams:
    given = {name: getattr(body, name) for name in _PASSED_ON}
    if body.logit_bias:
        for token in body.logit_bias:
            if not _TOKEN_ID.fullmatch(token):
                raise ValueError(f"the keys of logit_bias must be token ids, not {token!r}")
        given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    given["structured_outputs"] = _answer_form(body)
    params = model.params(given | fields)
    if params.max_tokens == 0 and not scores and params.prompt_logprobs is None:
        raise ValueError("a limit of 0 tokens only scores the prompt: it needs echo or prompt_logprobs")
    return params


def _token_limit(body: Sampled, default: int | None = None) -> int | None:
    return next((n for n in (body.max_completion_tokens, body.max_tokens) if n is not None), default)


def _answer_form(body: Sampled) -> StructuredOutputsParams | None:
    others = (
        ("json", body.json_schema),
        ("regex", body.regex),
        ("grammar", body.grammar),
        ("grammar", body.ebnf),
    )
    forms: list[Object] = [{name: value} for name, value in others if value not in (None, "")]
    if body.structured_outputs:
        forms.append(body.structured_outputs.model_dump(by_alias=True))
    if (form := body.response_format) and form.type != "text":
        schema = (form.json_schema or form).definition
        if schema is None and form.type == "json_schema":
            raise ValueError("a response format of type json_schema needs a schema")
        forms.append({"json_object": True} if schema is None else {"json": schema})
    if len(forms) > 1:
        raise ValueError(
            "give only one of a response format, structured_outputs, json_schema, regex and grammar"
        )
    return StructuredOutputsParams(**forms[0]) if forms else None


def _checked_name(tool: Object, where: str) -> str:
    kind = tool.get("type") or "function"
    if kind not in ("function", "custom") or not isinstance(fields := tool.get(kind), dict):
        raise ValueError(f"{where} must be a function or a custom tool, with its fields under that key")
    if not isinstance(fields.get("parameters"), dict | None):
        raise ValueError(f"the parameters of {where} must be a JSON schema, as an object")
    return check_tool_name(fields.get("name"), where)
