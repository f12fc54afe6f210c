"""What HTTP costs: streamed chat against `LLM` on the same model, as JSON lines.

    python -m benchmarks.serving CHECKPOINT [--only PART ...] [--streams 256] [--crowd 2000] [--runs 3]

The checkpoint needs no tokenizer. The server gets a stand-in and does all of its text work: template,
tokenising, reply parsing. Clients are on loopback. The parts:

    in_process   throughput on token ids, and the first token on ids and on the same chat, with no HTTP
    streams      that throughput over HTTP
    first_token  that first token over HTTP
    schema       sampled completions under a JSON schema, against the same without it
    load         latencies under steady random arrivals: see `arrivals.py`
    crowd        thousands of streams at once
"""

import argparse
import asyncio
import http.client
import json
import math
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import arrivals
from benchmarks.serving_tools import (
    CHAT,
    add_stand_in_tokenizer,
    chat_body,
    client_session,
    read_metrics,
    serving,
)

PARTS = ("in_process", "streams", "first_token", "schema", "load", "crowd")
PROMPT_TOKENS = 128
CROWD_PROMPT_TOKENS = 32
FIRST_TOKEN_RUNS = 60
CLIENTS = min(8, os.cpu_count() or 1)
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["admin", "user", "guest"]},
    "active": {"type": "boolean"},
    "note": {"type": "string"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}  # more than any answer has room for
QUOTE = 1  # the id of '"'
STRING_TOKENS = 8


def report(**figures: Any) -> None:
    print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}), flush=True)


def in_process(args: argparse.Namespace, folder: str, words: list[str]) -> dict[str, float]:
    """The best tokens a second, and the median time to a lone request's first token."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # as the server has it: quicker for one prompt
    from minimoe import LLM, SamplingParams

    llm, draw = LLM(folder), random.Random(0)

    def from_ids(count: int, new: int) -> float:
        ids = range(len(words))
        prompts = [{"prompt_token_ids": draw.choices(ids, k=PROMPT_TOKENS)} for _ in range(count)]
        params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start

    def from_chat() -> float:
        messages = json.loads(chat_body(words, PROMPT_TOKENS, 1))["messages"]
        params = SamplingParams(max_tokens=1, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        llm.chat(messages, params, use_tqdm=False)
        return time.perf_counter() - start

    best = min(from_ids(args.streams, args.new_tokens) for _ in range(args.runs))
    return {
        "tokens_per_s": args.streams * args.new_tokens / best,
        "ids_ms": 1e3 * statistics.median(from_ids(1, 1) for _ in range(FIRST_TOKEN_RUNS)),
        "chat_ms": 1e3 * statistics.median(from_chat() for _ in range(FIRST_TOKEN_RUNS)),
    }


def completion_body(words: list[str], new_tokens: int, with_schema: bool) -> bytes:
    fields = json.loads(chat_body(words, PROMPT_TOKENS, new_tokens)) | {"temperature": 1, "messages": None}
    fields["prompt"] = "".join(random.choices(words, k=PROMPT_TOKENS))
    if with_schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        # Random weights would stay in the first string for ever, where masks are cheapest.
        fields["logit_bias"] = {QUOTE: math.log(len(words) / STRING_TOKENS)}
    return json.dumps(fields).encode()


def read_streams(url: str, bodies: list[bytes], start: float) -> tuple[float, list[tuple[int, ...]]]:
    """Open all at `start`. Return the time of the end, and each one's prompt, tokens, chunks and quotes."""

    async def read(session: aiohttp.ClientSession, body: bytes) -> tuple[int, ...]:
        async with session.post(url, data=body) as response:
            data = await response.read()
        *chunks, last, _done, _ = data.split(b"\n\n")
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"], len(chunks), data.count(b'\\"')

    async def read_all() -> tuple[float, list[tuple[int, ...]]]:
        async with client_session(raise_for_status=True) as session:
            await asyncio.sleep(start - time.time())
            counts = await asyncio.gather(*(read(session, body) for body in bodies))
            return time.time(), counts

    return asyncio.run(read_all())


def over_http(
    clients: Executor, url: str, path: str, bodies: list[bytes], prompt_tokens: int
) -> dict[str, float]:
    new_tokens = json.loads(bodies[0])["max_tokens"]
    cpu_before = read_metrics(url).get("process_cpu_seconds_total", 0)
    start = time.time() + 0.2
    shares = [clients.submit(read_streams, url + path, bodies[i::CLIENTS], start) for i in range(CLIENTS)]
    seconds = max(share.result()[0] for share in shares) - start
    counts = [count for share in shares for count in share.result()[1]]
    assert [count[:2] for count in counts] == [(prompt_tokens, new_tokens)] * len(bodies)
    tokens = len(bodies) * new_tokens
    cpu = read_metrics(url).get("process_cpu_seconds_total", 0) - cpu_before
    return {
        "finished": len(counts),
        "tokens_per_s": tokens / seconds,
        "chunks_per_token": sum(count[2] for count in counts) / tokens,
        "quotes_per_token": sum(count[3] for count in counts) / tokens,
        "http_cpu_us_per_token": 1e6 * cpu / tokens,
    }


def first_token_over_http(url: str, words: list[str]) -> float:
    connection, times = http.client.HTTPConnection(url.removeprefix("http://")), []
    for _ in range(FIRST_TOKEN_RUNS):
        body = chat_body(words, PROMPT_TOKENS, 1)
        start = time.perf_counter()
        connection.request("POST", CHAT, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        first = response.readline()
        times.append(time.perf_counter() - start)
        assert first.startswith(b'data: {"id"'), first
        response.read()
    return statistics.median(times)


def measure_server(args: argparse.Namespace, clients: Executor, url: str, words: list[str]) -> None:
    def best(path: str, body: Callable[[int], bytes]) -> dict[str, float]:
        over_http(clients, url, path, [body(2), body(2)], PROMPT_TOKENS)  # for what loads on first use
        batches = ([body(args.new_tokens) for _ in range(args.streams)] for _ in range(args.runs))
        runs = [over_http(clients, url, path, bodies, PROMPT_TOKENS) for bodies in batches]
        return max(runs, key=lambda run: run["tokens_per_s"])

    if "streams" in args.only:
        report(run="streams", **best(CHAT, partial(chat_body, words, PROMPT_TOKENS)))
    if "first_token" in args.only:
        report(run="first_token", ms=1e3 * first_token_over_http(url, words))
    if "schema" in args.only:
        free = best("/v1/completions", partial(completion_body, words, with_schema=False))
        bound = best("/v1/completions", partial(completion_body, words, with_schema=True))
        report(run="no_schema", **free)
        report(run="schema", **bound, share=bound["tokens_per_s"] / free["tokens_per_s"])
    if "load" in args.only:
        for level in arrivals.sweep(clients, CLIENTS, url, words, args.rates, args.seconds):
            report(run="load", **level)
    if "crowd" in args.only:
        bodies = [chat_body(words, CROWD_PROMPT_TOKENS, args.new_tokens // 3) for _ in range(args.crowd)]
        report(run="crowd", **over_http(clients, url, CHAT, bodies, CROWD_PROMPT_TOKENS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=384, help="the crowd gets a third as many")
    parser.add_argument("--crowd", type=int, default=2000, help="streams in the largest run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=arrivals.RATES, help="requests a second")
    parser.add_argument("--seconds", type=float, default=20, help="at each rate")
    args = parser.parse_args()
    random.seed(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    spawn = multiprocessing.get_context("spawn")

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(CLIENTS, spawn) as clients:
        clients.map(time.sleep, [1] * CLIENTS)  # starts them all
        words = add_stand_in_tokenizer(args.checkpoint, Path(folder))
        if "in_process" in args.only:
            with ProcessPoolExecutor(1, spawn) as alone:  # its exit frees the GPU
                report(run="in_process", **alone.submit(in_process, args, folder, words).result())
        if set(args.only) - {"in_process"}:
            with serving(folder) as server:
                try:
                    measure_server(args, clients, server.url, words)
                except Exception:
                    print(server.log[-4000:], file=sys.stderr)
                    raise


if __name__ == "__main__":
    main()
