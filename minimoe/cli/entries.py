"""From the flags and one prompt's fields to a job."""

import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from minimoe.cli.arguments import RAW_MAX_TOKENS, SAMPLING
from minimoe.engine.params import SamplingParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.llm.session import Session

SETTINGS = (*SAMPLING, "stop", "ignore_eos")
_TOKEN_LIMITS = ("max_tokens", "max_new_tokens", "max_output_tokens", "max_completion_tokens")
# In a file these would change the answer, so they cannot pass for the user's own keys.
_REFUSED = {field.name for field in fields(SamplingParams)}.difference(SETTINGS)
_REFUSED |= {"response_format", "tool_choice", "chat_template_kwargs", "do_sample", "stop_sequences"}


def flag_settings(args: Namespace) -> dict[str, Any]:
    return {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}


def entry_job(session: Session, args: Namespace, entry: dict[str, Any], tabular: bool = False) -> Job:
    """The job for a `prompt` or `messages`. The entry's own settings win over the flags."""
    entry = {name: value for name, value in entry.items() if value is not None}
    if ("prompt" in entry) == ("messages" in entry):
        raise ValueError('give either "prompt" or "messages"')
    if refused := sorted(_REFUSED.intersection(entry)):
        raise ValueError(f'"{refused[0]}" cannot be set beside a prompt: use a batch line, with a "body"')
    limit: dict[str, Any] = {"max_tokens": RAW_MAX_TOKENS if args.raw else None}
    params = SamplingParams(**session.defaults | limit | flag_settings(args) | _own_settings(entry, tabular))
    prompt = entry.get("prompt")
    if prompt is not None and not (isinstance(prompt, str) and prompt):
        raise ValueError('"prompt" must be a string that is not empty')
    tools = entry.get("tools") or ()
    effort = entry.get("reasoning_effort", args.reasoning_effort)
    system = entry.get("system", args.system)
    if args.raw:
        if prompt is None or tools or effort or system:
            raise ValueError(
                "messages, system, tools and reasoning_effort need the template, which --raw skips"
            )
        return session.offline_job(partial(session.jobs.from_prompts, [prompt]), params)
    messages = with_system(entry.get("messages", [{"role": "user", "content": prompt}]), system)
    chat = Chat(messages, tools, reasoning_effort=effort)
    return session.offline_job(partial(session.jobs.from_chat, chat), params)


def with_system(messages: Any, system: Any) -> Any:
    if system is None or not (isinstance(messages, list) and messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _own_settings(entry: dict[str, Any], tabular: bool) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key in filter(entry.__contains__, (*SETTINGS, *_TOKEN_LIMITS)):
        name = "max_tokens" if key in _TOKEN_LIMITS else key
        value = _from_cell(name, entry[key]) if tabular else entry[key]
        if isinstance(value, float) and value.is_integer():  # as data frames write a column with gaps
            value = int(value)
        if own.setdefault(name, value) is not value and own[name] != value:
            raise ValueError(f'"{key}" disagrees with another limit on the tokens')
    return own


def _from_cell(name: str, text: str) -> Any:
    """What this cannot read is left for `SamplingParams` to refuse."""
    if name == "ignore_eos":
        return {"true": True, "false": False}.get(text.lower(), text)
    if name in SAMPLING:
        if SAMPLING[name][0] is int and re.fullmatch(r"\d+\.\d{3}", text):
            raise ValueError(f"{name} is {text}, whose point may part thousands: write it without one")
        for kind in int, float:
            with suppress(ValueError):
                return kind(text)
    return text
