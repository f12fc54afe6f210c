"""Wear a server down: a third of the clients leave at random, a tenth send bad input, and a few are huge.

    python -m benchmarks.soak [--requests 10000]          # a small random model on the CPU
    python -m benchmarks.soak CHECKPOINT --minutes 5      # gpt-oss, with no tokenizer, on the GPU

The cache is small enough to force preemptions. It fails on a 5xx, a request that hangs, a page that
is not given back, memory that grows, or a run with no preemption. Each tenth prints a JSON line,
with its slowest answer: the seconds, and how many other requests ended meanwhile.
"""

import argparse
import asyncio
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.serving_tools import (
    ServerProcess,
    add_stand_in_tokenizer,
    client_session,
    read_metrics,
    serving,
)
from minimoe.server import bounds
from tests.checkpoints import write_checkpoint


class Load(NamedTuple):
    device: str
    clients: int
    scale: int  # of the lengths of prompts
    words: int  # the most in a prompt, besides its shared prefix
    answers: tuple[int, ...]  # one of these is the most tokens that a request may ask for
    burst: int  # the tokens of each choice, in the rare request that outgrows the cache
    slots: int
    cache_tokens: int


SMALL = Load("cpu", 64, 1, 12, (1, 1, 2, 6), 40, 48, 2048)
LARGE = Load("cuda", 192, 12, 480, (48, 96, 96, 384), 96, 256, 32768)
PATIENCE_SECONDS = 600  # many long choices take turns with all the other clients, so thousands may pass them
GROWTH_MIB = 16  # allowed to each process, and to the GPU, over the second half
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
TOOL = {"name": "check", "parameters": SCHEMA}
OPTIONS: list[dict[str, Any]] = [
    *({}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"stop": [" a", "e"]}, {"prompt_logprobs": 1}),
    *({"repetition_penalty": 1.2}, {"logit_bias": {"7": 5}}, {"structured_outputs": {"json": SCHEMA}}),
]
MISTAKES: list[dict[str, Any]] = [
    *({"temperature": -1}, {"model": "other"}, {"top_p": 2}),  # the Messages API knows only these three
    *({"max_tokens": 10**6}, {"n": 0}, {"stop": [1]}),
    *({"logit_bias": {"9999999": 1}}, {"structured_outputs": {"regex": "("}}, {"best_of": 3}),
]
HUGE_SHARE = 0.002
HUGE: list[dict[str, Any]] = [
    {"prompt": ["a"] * 4, "n": 8, "stop_token_ids": [5] * bounds.TOKEN_IDS},
    {"prompt": ["a"] * 128, "max_tokens": 1, "logit_bias": dict.fromkeys(range(250), -100)},
    {"stop": [f"{' a' * 500}{i}" for i in range(bounds.STOP_STRINGS)], "max_tokens": 64},
    {"prompt": [7] * 200, "prompt_logprobs": 128, "n": 4, "stream": True},
    {"logprobs": 128, "n": 16, "max_tokens": 32},
    {"unknown": [[]] * (bounds.CONTAINERS - 8)},
]
TOO_HUGE: list[dict[str, Any]] = [
    {"prompt": " abc" * 4_000_000},
    {"stop_token_ids": [5] * (bounds.TOKEN_IDS + 1)},
    {"unknown": [[]] * 5_000_000},
    {"stop": ["a"] * (bounds.STOP_STRINGS + 1)},
    {"prompt": ["a"] * 2048, "logprobs": 128, "max_tokens": 200},
]
HUGE_BODIES = [(json.dumps({"prompt": "a"} | fields), fields in TOO_HUGE) for fields in HUGE + TOO_HUGE]


def draw_request(draw: random.Random, words: list[str], load: Load) -> tuple[str, dict[str, Any]]:
    scale = load.scale
    shared = words[: draw.choice([0, 64 * scale])]
    text = "".join(shared + draw.choices(words, k=draw.randint(1, load.words)))
    several = draw.choice([1, 1, 1, 2])
    bodies = {
        "/v1/completions": {"prompt": [text] * several, "logprobs": draw.choice([None, 2])},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "n": several},
        "/v1/responses": {"input": text, "tools": [TOOL], "tool_choice": draw.choice(["auto", "required"])},
        "/v1/messages": {"messages": [{"role": "user", "content": text}], "tools": [{"name": "check"}]},
    }
    path = draw.choice(list(bodies))
    common = {
        "max_tokens": draw.randint(1, draw.choice(load.answers)),
        "stream": draw.random() < 0.6,
    }
    if path == "/v1/chat/completions" and draw.random() < 0.002:  # these outgrow the cache: preemption
        return path, bodies[path] | common | {
            "n": min(32 * scale, 128),
            "max_tokens": load.burst,
            "ignore_eos": True,
        }
    return path, bodies[path] | common | draw.choice(OPTIONS)


async def one_client(
    session: aiohttp.ClientSession, draw: random.Random, path: str, body: dict[str, Any], typical: float
) -> str:
    role = draw.random()
    bad, leaves = role < 0.1, role > 2 / 3
    mistakes = MISTAKES[:3] if path == "/v1/messages" else MISTAKES
    data = json.dumps(body | draw.choice(mistakes) if bad else body)
    headers = {}
    if bad and draw.random() < 0.2:
        data = data[: draw.randrange(len(data))]
    if is_huge := draw.random() < HUGE_SHARE:
        path = "/v1/completions"
        data, bad = draw.choice(HUGE_BODIES)
    elif bad and draw.random() < 0.01:
        headers["Padding"] = "a" * bounds.HEAD_BYTES
    try:
        async with asyncio.timeout(draw.uniform(0, typical) if leaves else PATIENCE_SECONDS):
            async with session.post(
                path, data=io.BytesIO(data.encode()) if is_huge else data, headers=headers
            ) as response:
                reply = await response.read()
    except TimeoutError:
        return "left" if leaves else f"FAILED: hung: {data:.300}"
    except aiohttp.ClientError as failure:  # a connection that is closed on unread headers may be reset
        return "refused" if headers else f"FAILED: {failure!r}"
    if bad and 400 <= response.status < 500:
        return "huge, refused" if is_huge else "refused"
    error = reply.partition(b'"error":{')[2]
    if bad or error or response.status != 200:
        return f"FAILED: request to {path}: {response.status} {(error or reply)[:300]!r}"
    return "huge, answered" if is_huge else "answered"


async def run_clients(
    url: str, load: Load, numbers: Iterator[int], words: list[str]
) -> tuple[Counter[str], tuple[int, int]]:
    outcomes: Counter[str] = Counter()
    slowest = 0, 0
    typical = 0.1  # half the seconds that an answer takes; a client that leaves does so sooner

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        nonlocal typical, slowest
        for number in numbers:
            start, draw = time.monotonic(), random.Random(number)
            before = outcomes.total()
            outcome = await one_client(session, draw, *draw_request(draw, words, load), typical)
            slowest = max(slowest, (round(time.monotonic() - start), outcomes.total() - before))
            outcomes[outcome] += 1
            if outcome == "answered":
                typical += 0.1 * ((time.monotonic() - start) / 2 - typical)

    async with client_session(url, timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(keep_asking(session) for _ in range(load.clients)))
    return outcomes, slowest


def gpu_mib(pid: int) -> int:
    """What a process holds on the GPU. Where a container hides process ids, what all of them hold."""

    def ask(query: str) -> list[str]:
        command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
        return subprocess.check_output(command, text=True).splitlines()

    own = [line.split(",")[1] for line in ask("compute-apps=pid,used_memory") if line.startswith(f"{pid},")]
    return sum(map(int, own or ask("gpu=memory.used")))


def settle(server: ServerProcess, load: Load) -> dict[str, float]:
    """The server's state once it is idle, or has had ample time to be."""
    held = ("sequences_running", "sequences_waiting", "cache_pages_used")
    deadline = time.monotonic() + 10
    while any(map((metrics := read_metrics(server.url)).get, held)) and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(3)  # for freed memory to go back to the system
    http = psutil.Process(server.process.pid)
    state = {name: metrics[name] for name in (*held, "generated_tokens_total", "preemptions_total")}
    state["http_mib"] = http.memory_info().rss >> 20
    state["engine_mib"] = http.children()[0].memory_info().rss >> 20
    if load.device == "cuda":
        state["gpu_mib"] = gpu_mib(http.children()[0].pid)
    return state


def tenth(numbers: Iterator[int], args: argparse.Namespace) -> Iterator[int]:
    if args.minutes is None:
        return islice(numbers, args.requests // 10)
    end = time.monotonic() + 6 * args.minutes
    return takewhile(lambda _: time.monotonic() < end, numbers)


def find_problems(outcomes: Counter[str], states: list[dict[str, float]]) -> list[str]:
    problems = [outcome for outcome in outcomes if outcome.startswith("FAILED")]
    if any(s["sequences_running"] or s["sequences_waiting"] or s["cache_pages_used"] for s in states):
        problems.append("an idle server held sequences or pages")
    if not states[-1]["preemptions_total"]:
        problems.append("no sequence was preempted")
    growth = {name: states[-1][name] - states[4][name] for name in states[-1] if name.endswith("_mib")}
    return problems + [f"{name} grew by {mib}" for name, mib in growth.items() if mib > GROWTH_MIB]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, nargs="?")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=int, default=10_000)
    length.add_argument("--minutes", type=float, help="of new requests; each tenth then waits for its last")
    args = parser.parse_args()
    load = LARGE if args.checkpoint else SMALL
    flags = f"--device={load.device} --max-num-seqs={load.slots} --kv-cache-tokens={load.cache_tokens}"
    flags += f" --max-model-len={256 * load.scale} --disable-log-requests --disable-log-stats"
    outcomes: Counter[str] = Counter()
    numbers, states = count(), []
    with tempfile.TemporaryDirectory() as weights, tempfile.TemporaryDirectory() as model:
        checkpoint = args.checkpoint or write_checkpoint(
            weights, "gpt_oss", quantization_config=None, num_local_experts=3
        )
        words = add_stand_in_tokenizer(checkpoint, Path(model))
        with serving(model, *flags.split()) as server:
            try:
                for _ in range(10):
                    new, slowest = asyncio.run(run_clients(server.url, load, tenth(numbers, args), words))
                    outcomes += new
                    states.append(settle(server, load))
                    print(json.dumps({**outcomes, **states[-1], "slowest": slowest}), flush=True)
            finally:
                print(log := server.log, file=sys.stderr)
    problems = find_problems(outcomes, states) + ["the server logged an exception"] * ("Traceback" in log)
    print("\n".join(problems) or "passed")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
