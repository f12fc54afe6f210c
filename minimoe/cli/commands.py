"""What each command does."""

import io
import json
import os
import sys
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import fields
from typing import Any

from tqdm import tqdm

from minimoe.cli.arguments import RAW_MAX_TOKENS, SAMPLING
from minimoe.cli.display import show_answer
from minimoe.cli.prompt_file import Entry, read_entries, read_text
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.ranks import follow_if_launched
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.llm.results import RequestOutput
from minimoe.llm.session import Session, show_notes

_SETTINGS = (*SAMPLING, "stop", "ignore_eos")
# In a file these would change the answer, so they cannot pass for the user's own keys.
_REFUSED = {field.name for field in fields(SamplingParams)}.difference(_SETTINGS)
_REFUSED |= {"max_completion_tokens", "response_format", "tool_choice", "chat_template_kwargs"}


def run(args: Namespace) -> int:
    show_notes()
    if args.command == "compile":
        from minimoe.engine.precompile import compile_model

        compile_model(args.model, args.arch, args.tensor_parallel_size, args.fp8_activations)
        return 0
    options = EngineOptions(
        **{f.name: getattr(args, f.name) for f in fields(EngineOptions) if f.name in args}
    )
    follow_if_launched(args.model, options)  # only rank 0 reads prompts or takes the port
    if args.command == "serve":
        return _serve(args, options)
    SamplingParams(**_settings(args))  # a bad flag fails before the model loads
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if args.command == "chat":
        return _chat(args, options)
    return _generate(args, options) if args.input is None else _generate_file(args, options)


def _serve(args: Namespace, options: EngineOptions) -> int:
    from minimoe.server.main import serve

    return serve(
        args.model,
        options,
        host=args.host,
        port=args.port,
        served_model_name=args.served_model_name,
        api_key=os.environ.get("MINIMOE_API_KEY") if args.api_key is None else args.api_key,
        allowed_origins=args.allowed_origins,
        shutdown_timeout=args.shutdown_timeout,
        engine_timeout=args.engine_timeout,
    )


def _generate(args: Namespace, options: EngineOptions) -> int:
    prompt = read_text("-") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    with closing(Session(args.model, options)) as session:
        show_answer(session, _job(session, args, {"prompt": prompt}), [])
    return 0


def _generate_file(args: Namespace, options: EngineOptions) -> int:
    entries = read_entries(args.input)
    failed = 0
    with closing(Session(args.model, options)) as session:
        jobs = []
        for entry in entries:
            try:
                if entry.error is None:
                    jobs.append(_job(session, args, entry.fields))
            except ValueError as error:
                entry.error = str(error)
        with closing(session.run(jobs, progress=True)) as results:
            for entry in entries:
                row = _row(entry, None if entry.error else next(results))
                with tqdm.external_write_mode():
                    print(json.dumps(row, ensure_ascii=False), flush=True)
                    if "error" in row:
                        failed += 1
                        print(f"minimoe: {args.input}, line {entry.line}: {row['error']}", file=sys.stderr)
    if failed:
        raise ValueError(f"{failed} of {len(entries)} prompts failed")
    return 0


def _row(entry: Entry, result: RequestOutput | None) -> dict[str, Any]:
    row = {"line": entry.line, "input": entry.fields}
    if result is None:
        return row | {"error": entry.error}
    output = result.outputs[0]
    extras = {"reasoning": output.reasoning, "tool_calls": output.tool_calls, "error": output.error}
    return row | {
        "text": output.text,
        **{name: value for name, value in extras.items() if value},
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": len(output.token_ids),
    }


def _chat(args: Namespace, options: EngineOptions) -> int:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    with closing(Session(args.model, options)) as session:
        _job(session, args, {"prompt": "Hello"})  # a model that cannot chat says so before anything is typed
        print("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.", file=sys.stderr)
        messages: list[dict[str, str]] = []
        while (line := _ask()) != "/exit":
            if line == "/clear":
                messages = []
            elif line:
                question, answer = {"role": "user", "content": line}, list[str]()
                try:
                    show_answer(session, _job(session, args, {"messages": [*messages, question]}), answer)
                except KeyboardInterrupt:
                    pass  # what was shown stays in the conversation
                except ValueError as error:
                    print(f"minimoe: {error} (/clear starts again)", file=sys.stderr)
                    continue
                messages += [question, {"role": "assistant", "content": "".join(answer)}]
    return 0


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _settings(args: Namespace) -> dict[str, Any]:
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    return {"max_tokens": RAW_MAX_TOKENS if args.raw else None} | given


def _job(session: Session, args: Namespace, entry: dict[str, Any]) -> Job:
    """The job for a `prompt` or `messages`. The entry's own settings win over the flags."""
    entry = {name: value for name, value in entry.items() if value is not None}
    if ("prompt" in entry) == ("messages" in entry):
        raise ValueError('give either "prompt" or "messages"')
    if refused := sorted(_REFUSED.intersection(entry)):
        raise ValueError(f'"{refused[0]}" cannot be set in a file: use the Python API or the server')
    own = {name: entry[name] for name in _SETTINGS if name in entry}
    params = SamplingParams(**session.defaults | _settings(args) | own)
    prompt, tools = entry.get("prompt"), entry.get("tools")
    if prompt is not None and not (isinstance(prompt, str) and prompt):
        raise ValueError('"prompt" must be a string that is not empty')
    effort = entry.get("reasoning_effort", args.reasoning_effort)
    if args.raw:
        if prompt is None or tools or effort:
            raise ValueError("messages, tools and reasoning_effort need the chat template, which --raw skips")
        return session.compiled(session.jobs.from_prompts([prompt], params))
    messages = entry.get("messages", [{"role": "user", "content": prompt}])
    if args.system is not None and isinstance(messages, list) and messages:
        messages = [{"role": "system", "content": args.system}, *messages]
    chat = Chat(messages, tools or (), reasoning_effort=effort)
    return session.compiled(session.jobs.from_chat(chat, params))
