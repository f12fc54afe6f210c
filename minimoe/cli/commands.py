"""What each command does."""

import io
import os
import sys
from argparse import Namespace
from contextlib import closing, suppress

from minimoe.cli.batch import answer_file
from minimoe.cli.display import show_answer, tokens_a_step
from minimoe.cli.entries import SETTINGS, entry_job, flag_settings
from minimoe.cli.prompt_file import read_entries, read_text
from minimoe.compat.options import translate
from minimoe.engine.options import EngineOptions
from minimoe.engine.outputs import Stats
from minimoe.engine.params import SamplingParams
from minimoe.engine.ranks import follow_if_launched
from minimoe.jobs.source import ModelSource
from minimoe.llm.session import Session, show_notes

# The flags that commands read themselves. The others are the options that `LLM` has too.
_SERVER_FLAGS = {"host", "port", "served_model_name", "api_key", "allowed_origins", "public_metrics"}
_SERVER_FLAGS |= {"shutdown_timeout", "engine_timeout", "disable_log_requests", "disable_log_stats"}
_OWN_FLAGS = {"command", "named_model", "traceback", "config", "arch", "prompt", "input", "raw", "system"}
_OWN_FLAGS |= {"reasoning_effort", *SETTINGS, *_SERVER_FLAGS} - {"seed"}


def run(args: Namespace) -> int:
    show_notes()
    source, options = translate({name: value for name, value in vars(args).items() if name not in _OWN_FLAGS})
    if args.command == "compile":
        from minimoe.engine.precompile import compile_model

        compile_model(str(source.folder), args.arch, options)
        return 0
    if args.command == "check":
        from minimoe.check import check_model

        return 0 if check_model(source.model, source.folder, options) else 1
    follow_if_launched(source.for_engine(options), options)  # only rank 0 reads prompts or takes the port
    if args.command == "serve":
        return _serve(args, source, options)
    SamplingParams(**flag_settings(args))  # a bad flag fails before the model loads
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if args.command == "chat":
        return _chat(args, source, options)
    return _generate(args, source, options)


def _serve(args: Namespace, source: ModelSource, options: EngineOptions) -> int:
    from minimoe.server.main import serve

    if args.api_key is None:  # to vLLM, an empty variable means no key
        args.api_key = os.environ.get("MINIMOE_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    return serve(source, options, **{name: getattr(args, name) for name in _SERVER_FLAGS})


def _generate(args: Namespace, source: ModelSource, options: EngineOptions) -> int:
    if args.input is not None:
        entries = read_entries(args.input)
        with closing(Session(source, options)) as session:
            answer_file(session, args, entries)
            if rate := tokens_a_step(session, Stats()):
                print(f"[{rate}]", file=sys.stderr)
        return 0
    prompt = read_text("-") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    with closing(Session(source, options)) as session:
        show_answer(session, entry_job(session, args, {"prompt": prompt}), [])
    return 0


def _chat(args: Namespace, source: ModelSource, options: EngineOptions) -> int:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    with closing(Session(source, options)) as session:
        entry_job(session, args, {"prompt": "Hello"})  # a model that cannot chat says so at once
        print("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.", file=sys.stderr)
        messages: list[dict[str, str]] = []
        while (line := _ask()) != "/exit":
            if line == "/clear":
                messages = []
            elif line:
                question = {"role": "user", "content": line}
                answer: list[str] = []
                try:
                    show_answer(
                        session, entry_job(session, args, {"messages": [*messages, question]}), answer
                    )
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
