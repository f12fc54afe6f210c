"""An answer in the terminal. Only the answer goes to stdout."""

import sys
import time
from contextlib import closing

from minimoe.engine.outputs import Stats
from minimoe.jobs.job import Job
from minimoe.llm.session import Session


def show_answer(session: Session, job: Job, shown: list[str]) -> None:
    """Print the reasoning, the answer and the speeds. The answer also goes to `shown` as it comes."""
    before = session.stats()
    start = time.perf_counter()
    first = last = start
    tokens, reasoning = 0, False
    with closing(session.stream(job)) as pieces:
        try:
            for piece in pieces:
                last = time.perf_counter()
                first = first if tokens else last
                tokens += len(piece.token_ids)
                if piece.reasoning:
                    _aside(piece.reasoning if reasoning else f"Reasoning: {piece.reasoning}")
                    reasoning = True
                if piece.text:
                    if reasoning:
                        _aside("\n\n")
                        reasoning = False
                    shown.append(piece.text)
                    print(piece.text, end="", flush=True)
        finally:
            if reasoning:
                _aside("\n")
            print(flush=True)
    if piece.error:
        raise ValueError(piece.error)
    [prompt] = job.prompts
    note = f"{len(prompt.ids)} prompt tokens, first token in {first - start:.2f} s; {tokens} generated"
    if tokens > 1:
        note += f" at {(tokens - 1) / (last - first):.1f} tokens/s"
    if rate := tokens_a_step(session, before):
        note += f", {rate}"
    _aside(f"[{note}{'; cut off at the limit' if piece.finish_reason == 'length' else ''}]\n")


def tokens_a_step(session: Session, before: Stats) -> str:
    """What speculation has given each sequence since `before`, if it is on."""
    now = session.stats()
    tokens = now.generated_tokens - before.generated_tokens
    steps = tokens - (now.accepted_tokens - before.accepted_tokens)
    return f"{tokens / steps:.2f} tokens a step" if session.speculates and steps else ""


def _aside(text: str) -> None:
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
