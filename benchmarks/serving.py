"""What HTTP costs: streamed chat against `LLM` on the same model, as JSON lines.

    python -m benchmarks.serving CHECKPOINT [--streams 256] [--crowd 2000] [--runs 3]

The checkpoint needs no tokenizer. The server gets a stand-in and does all of its text work: template,
tokenising, reply parsing. In process, throughput is timed on token ids, and the first token both on ids and
on the same chat, which leaves only HTTP as the difference. Clients are on loopback.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.serving_tools import add_stand_in_tokenizer, read_metrics, serving

PROMPT_TOKENS, TEMPLATE_TOKENS = 128, 17
CROWD_PROMPT_TOKENS = 32
FIRST_TOKEN_RUNS = 60
CLIENTS = min(8, os.cpu_count() or 1)
PATH = "/v1/chat/completions"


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


def chat_body(words: list[str], prompt_tokens: int, new_tokens: int) -> bytes:
    content = "".join(random.choices(words, k=prompt_tokens - TEMPLATE_TOKENS))
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    fields |= {"messages": [{"role": "user", "content": content}], "stream_options": {"include_usage": True}}
    return json.dumps(fields).encode()


def read_streams(url: str, bodies: list[bytes], start: float) -> tuple[float, list[tuple[int, int, int]]]:
    """Open them all at `start`. Return the time of the end, and each one's prompt, new tokens and chunks."""

    async def read(session: aiohttp.ClientSession, body: bytes) -> tuple[int, int, int]:
        async with session.post(url + PATH, data=body, raise_for_status=True) as response:
            *chunks, last, _done, _ = (await response.read()).split(b"\n\n")
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"], len(chunks)

    async def read_all() -> tuple[float, list[tuple[int, int, int]]]:
        connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            await asyncio.sleep(start - time.time())
            counts = await asyncio.gather(*(read(session, body) for body in bodies))
            return time.time(), counts

    return asyncio.run(read_all())


def over_http(
    clients: Executor, url: str, words: list[str], streams: int, prompt_tokens: int, new_tokens: int
) -> dict[str, float]:
    bodies = [chat_body(words, prompt_tokens, new_tokens) for _ in range(streams)]
    cpu_before = read_metrics(url).get("process_cpu_seconds_total", 0)
    start = time.time() + 0.2
    shares = [clients.submit(read_streams, url, bodies[i::CLIENTS], start) for i in range(CLIENTS)]
    seconds = max(share.result()[0] for share in shares) - start
    counts = [count for share in shares for count in share.result()[1]]
    assert [count[:2] for count in counts] == [(prompt_tokens, new_tokens)] * streams
    tokens = streams * new_tokens
    cpu = read_metrics(url).get("process_cpu_seconds_total", 0) - cpu_before
    return {
        "finished": len(counts),
        "tokens_per_s": tokens / seconds,
        "chunks_per_token": sum(count[2] for count in counts) / tokens,
        "http_cpu_us_per_token": 1e6 * cpu / tokens,
    }


def first_token_over_http(url: str, words: list[str]) -> float:
    connection, times = http.client.HTTPConnection(url.removeprefix("http://")), []
    for _ in range(FIRST_TOKEN_RUNS):
        body = chat_body(words, PROMPT_TOKENS, 1)
        start = time.perf_counter()
        connection.request("POST", PATH, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        first = response.readline()
        times.append(time.perf_counter() - start)
        assert first.startswith(b'data: {"id"'), first
        response.read()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=384, help="the crowd gets a third as many")
    parser.add_argument("--crowd", type=int, default=2000, help="streams in the last, largest run")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    random.seed(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    spawn = multiprocessing.get_context("spawn")

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(CLIENTS, spawn) as clients:
        with ProcessPoolExecutor(1, spawn) as alone:  # its exit frees the GPU
            words = add_stand_in_tokenizer(args.checkpoint, Path(folder))
            measured = alone.submit(in_process, args, folder, words)
            list(clients.map(time.sleep, [1] * CLIENTS))  # starts them all
            local = measured.result()
        report(run="in_process", streams=args.streams, **local)
        with serving(folder) as server:
            load = (clients, server.url, words)
            runs = [over_http(*load, args.streams, PROMPT_TOKENS, args.new_tokens) for _ in range(args.runs)]
            best = max(runs, key=lambda run: run["tokens_per_s"])
            report(run="http", **best, share_of_in_process=best["tokens_per_s"] / local["tokens_per_s"])
            ms = 1e3 * first_token_over_http(server.url, words)
            report(run="http_alone", ms=ms, over_chat=ms - local["chat_ms"], over_ids=ms - local["ids_ms"])
            report(run="crowd", **over_http(*load, args.crowd, CROWD_PROMPT_TOKENS, args.new_tokens // 3))


if __name__ == "__main__":
    main()
