"""Answers a file's prompts in one batch, as JSON Lines."""

import json
import sys
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

from tqdm import tqdm

from minimoe.cli.entries import entry_job, flag_settings, with_system
from minimoe.cli.prompt_file import Entry
from minimoe.jobs.job import Job
from minimoe.llm.results import Taker
from minimoe.llm.session import Session

if TYPE_CHECKING:
    from minimoe.server.apis.writer import Writer


def answer_file(session: Session, args: Namespace, entries: list[Entry]) -> None:
    """A prompt that fails gets a row too, and `ValueError` is raised at the end."""
    work = [_prepare(session, args, entry) for entry in entries]
    failed = 0
    with closing(session.run([job for job, _ in work if job], progress=True)) as done:
        for entry, (job, writer) in zip(entries, work, strict=True):
            row = {"line": entry.line, "input": entry.fields}
            if "custom_id" in entry.fields:
                row["custom_id"] = entry.fields["custom_id"]
            row |= _answer(next(done), writer) if job else {"error": entry.error}
            with tqdm.external_write_mode():
                print(json.dumps(row, ensure_ascii=False), flush=True)
                if "error" in row:
                    failed += 1
                    print(f"minimoe: {args.input}, line {entry.line}: {row['error']}", file=sys.stderr)
    if failed:
        raise ValueError(f"{failed} of {len(entries)} prompts failed")


def _prepare(session: Session, args: Namespace, entry: Entry) -> "tuple[Job | None, Writer | None]":
    if entry.error is not None:
        return None, None
    fields = entry.fields
    try:
        if "prompt" in fields or "messages" in fields or not isinstance(fields.get("body"), dict):
            return entry_job(session, args, fields, entry.tabular), None
        writer = _batch_writer(session, args, fields.get("url"), fields["body"])
        return session.compiled(writer.job), writer
    except ValueError as error:
        entry.error = str(error)
        return None, None


def _batch_writer(session: Session, args: Namespace, url: object, body: dict[str, Any]) -> "Writer":
    """A line of OpenAI's batch format is read as the server would read it, but for any `model`."""
    from minimoe.server.apis.model import ServedModel  # these load pydantic and FastAPI
    from minimoe.server.app import POST_ROUTES
    from minimoe.server.errors import ApiError, bad_request

    routes = [path for path, (*_, writer) in POST_ROUTES.items() if isinstance(writer, type)]
    url = url or ("/v1/completions" if "prompt" in body else "/v1/chat/completions")
    if not isinstance(url, str) or url not in routes:
        raise ValueError(f'"url" must be one of {", ".join(routes)}, not {url!r}')
    _, schema, writer = POST_ROUTES[url]
    flags = flag_settings(args)
    if args.reasoning_effort:
        flags["reasoning_effort"] = args.reasoning_effort
    idle = ["raw"] if args.raw and "prompt" not in schema.model_fields else []
    if idle := idle + [name for name in flags if name not in schema.model_fields]:
        raise ValueError(f"--{idle[0].replace('_', '-')} does not apply to a line for {url}")
    given = {name: value for name, value in body.items() if value is not None and name != "model"}
    given = flags | given | {"stream": False}
    if args.system is not None:
        if "messages" not in given:
            raise ValueError('--system needs a body with "messages"')
        given["messages"] = with_system(given["messages"], args.system)
    jobs = session.jobs
    tokenizer = jobs.tokenizer_for("a batch line")
    model = ServedModel([args.model], tokenizer, jobs.limits, session.defaults, jobs.template_defaults)
    try:
        return cast("Writer", writer(model, schema.model_validate(given)))
    except ValueError as error:
        raise ValueError(bad_request(error).message) from None
    except ApiError as error:
        raise ValueError(error.message) from None


def _answer(job: Job, writer: "Writer | None") -> dict[str, Any]:
    """The first choice, and for a batch line the whole reply."""
    errors = [choice.error for choice in job.choices if choice.error]
    response = writer and not errors and {"status_code": 200, "body": writer.whole()}
    output = Taker(job.choices[0], None).take()
    extras = {"reasoning": output.reasoning, "tool_calls": output.tool_calls, "error": errors and errors[0]}
    return {
        "text": output.text,
        **{name: value for name, value in (extras | {"response": response}).items() if value},
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(job.prompts[0].ids),
        "completion_tokens": len(output.token_ids),
    }
