"""What one large request costs the server and its other clients.

    python -m benchmarks.request_limits [--only NAME ...]

Each limit is tried at a usual size, at ten times that, at the limit and past it, on a small random model on
the CPU. Meanwhile another process asks for /health and for one token, over and over. Memory is the resident
size of both server processes, above what it was before. It fails on a wrong status, a slow /health,
memory that stays, or a request that passes the cap on time or memory.
"""

import argparse
import http.client
import json
import multiprocessing
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.serving_tools import ServerProcess, add_stand_in_tokenizer, serving
from minimoe.server import bounds

CONTEXT = 32768
CAP_SECONDS = 300  # of CPU time
CAP_MIB = 2048
HEALTH_SECONDS = 0.5
KEPT_MIB = 100  # that a request may leave behind: Python's and torch's allocators keep a little
SETTLE_SECONDS = 8
JSON = {"Content-Type": "application/json"}
LETTER = 64  # the id of "a"


class Case(NamedTuple):
    request: Callable[[int], bytes]  # by size
    usual: int
    limit: int
    beyond: tuple[int, ...] = ()  # further sizes past the limit
    reads: bool = True
    vocabulary: int = 2000


def post(path: str = "/v1/completions", **fields: Any) -> bytes:
    defaults = {"prompt": "a", "max_tokens": 1, "temperature": 0} if path == "/v1/completions" else {}
    body = json.dumps(defaults | fields, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def padded(size: int) -> bytes:
    head = b"GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\nPadding: "
    return head.ljust(size - 4, b"a") + b"\r\n\r\n"


def chat(path: str, count: int) -> bytes:
    turns = [{"role": ("user", "assistant")[(count - i + 1) % 2], "content": "a"} for i in range(count)]
    return post(path, messages=turns)


def tools(count: int) -> bytes:
    listed = [
        {"name": f"tool{i}", "parameters": {"properties": {f"a{i}": {"type": "string"}}}}
        for i in range(count)
    ]
    return post("/v1/responses", input="a", tools=listed, tool_choice="required", max_output_tokens=4)


def ids(count: int) -> list[int]:
    return [300 + i % 1500 for i in range(count)]


letters = partial(post, logit_bias={LETTER: 100}, ignore_eos=True)  # the reply is "aaa..."
scored = partial(letters, logprobs=128, max_tokens=1000)
CASES = {
    "stop_token_ids": Case(
        lambda n: post(prompt=["a"] * 8, n=128, stop_token_ids=[5] * n), 10, bounds.TOKEN_IDS, (4_000_000,)
    ),
    "allowed_token_ids": Case(lambda n: post(n=128, allowed_token_ids=ids(n)), 100, bounds.TOKEN_IDS),
    "bad_words": Case(lambda n: post(n=128, bad_words=[f"{i} b" for i in range(n)]), 10, bounds.BAD_WORDS),
    "prompts_with_a_bias_of_49000": Case(
        lambda n: post(prompt=["a"] * n, logit_bias=dict.fromkeys(range(49_000), -100)),
        100,
        bounds.SEQUENCES,
        vocabulary=50_000,
    ),
    "prompts_of_64_tokens": Case(
        lambda n: post(prompt=[[i % 2000, *ids(63)] for i in range(n)]), 51, bounds.SEQUENCES
    ),
    "stop_strings_that_nearly_match": Case(
        lambda n: letters(max_tokens=900, stop=["a" * 997 + f"{i:03}" for i in range(n)]),
        4,
        bounds.STOP_STRINGS,
    ),
    "prompt_tokens_with_128_logprobs": Case(
        lambda n: post(prompt=ids(n), prompt_logprobs=128, stream=True), 2000, CONTEXT - 1
    ),
    "choices_with_128_logprobs": Case(lambda n: scored(n=n), 3, 64, (70,)),
    "choices_never_read": Case(lambda n: scored(n=n, max_tokens=30_000, stream=True), 2, 128, reads=False),
    "prompt_characters": Case(lambda n: post(prompt=" abc" * (n // 4)), 1000, 4 * CONTEXT - 1, (16_000_000,)),
    "body_bytes": Case(lambda n: post(unknown="a" * (n - 58)), 100_000, bounds.BODY_BYTES),
    "header_bytes": Case(padded, 1000, bounds.HEAD_BYTES, (80 << 20,)),
    "messages": Case(partial(chat, "/tokenize"), 100, bounds.ITEMS, (500_000,)),
    "anthropic_messages": Case(partial(chat, "/v1/messages/count_tokens"), 100, bounds.ITEMS),
    "required_tools": Case(tools, 20, bounds.TOOLS),
    "json_containers": Case(lambda n: post(unknown=[[]] * (n - 2)), 1000, bounds.CONTAINERS, (5_000_000,)),
    "json_strings": Case(lambda n: post(unknown=dict.fromkeys(range(n - 5), 0)), 1000, bounds.STRINGS),
    "json_values": Case(lambda n: post(unknown=[1] * (n - 2)), 1000, bounds.VALUES),
    "tokenize_characters": Case(
        lambda n: post("/tokenize", prompt=(" abc" * n)[:n]), 10_000, bounds.TOKENIZED_LENGTH
    ),
    "detokenize_tokens": Case(
        lambda n: post("/detokenize", tokens=ids(n)), 10_000, bounds.TOKENIZED, (2_000_000,)
    ),
}


def keep_asking(url: str, path: str, longest: Any) -> None:
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    body = None if path == "/health" else json.dumps({"prompt": "b", "max_tokens": 1, "temperature": 0})
    while True:
        start = time.monotonic()
        connection.request("POST" if body else "GET", path, body, JSON)
        connection.getresponse().read()
        longest.value = max(longest.value, time.monotonic() - start)
        time.sleep(0.5 if body else 0.05)


def send(url: str, request: bytes, reads: bool) -> tuple[int, int]:
    """The status, and the bytes received."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 5 * CAP_SECONDS) as client:
        with suppress(ConnectionError):  # the refusal may come first
            client.sendall(request)
        received = len(head := client.recv(12))
        if not reads:
            time.sleep(20)
        with suppress(ConnectionError):
            while reads and (data := client.recv(1 << 20)):
                received += len(data)
    return int(head[9:]), received


class Meter:
    def __init__(self, server: ServerProcess) -> None:
        self._server = server
        parent = psutil.Process(server.process.pid)
        self._processes = [parent, *parent.children()]
        spawn = multiprocessing.get_context("spawn")
        self._waits = {path: spawn.Value("d") for path in ("/health", "/v1/completions")}
        self._bystanders = [
            spawn.Process(target=keep_asking, args=(server.url, *pair), daemon=True)
            for pair in self._waits.items()
        ]
        for bystander in self._bystanders:
            bystander.start()
        self._peak = 0

    def close(self) -> None:
        for bystander in self._bystanders:
            bystander.kill()

    def _mib(self) -> int:
        return sum(process.memory_info().rss for process in self._processes) >> 20

    def _cpu(self) -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in self._processes]

    def _watch(self, before: int, done: threading.Event) -> None:
        most = sum(self._cpu()) + CAP_SECONDS
        while not done.wait(0.02):
            self._peak = max(self._peak, self._mib() - before)
            if self._peak > CAP_MIB or sum(self._cpu()) > most:
                print(f"over the cap of {CAP_MIB} MiB or {CAP_SECONDS} s", file=sys.stderr)
                return self._server.process.kill()

    def measure(self, request: bytes, reads: bool) -> dict[str, float]:
        before = self._mib()
        self._peak = 0
        done = threading.Event()
        threading.Thread(target=self._watch, args=(before, done), daemon=True).start()
        for wait in self._waits.values():
            wait.value = 0
        cpu = self._cpu()
        start = time.monotonic()
        status, received = send(self._server.url, request, reads)
        seconds = time.monotonic() - start
        http_cpu, engine_cpu = (now - then for now, then in zip(self._cpu(), cpu, strict=True))
        time.sleep(0.3)  # for the bystanders' last answers
        deadline = time.monotonic() + SETTLE_SECONDS
        while self._mib() - before > KEPT_MIB / 4 and time.monotonic() < deadline:
            time.sleep(0.1)
        done.set()
        health, token = (wait.value for wait in self._waits.values())
        times = {"seconds": seconds, "http_cpu": http_cpu, "engine_cpu": engine_cpu}
        times |= {"health_wait": health, "token_wait": token}
        sizes = {"reply_kib": received >> 10, "peak_mib": self._peak, "kept_mib": self._mib() - before}
        return {"status": status, **{name: round(value, 2) for name, value in times.items()}, **sizes}


def run_cases(vocabulary: int, names: list[str]) -> Iterator[str]:
    """Print each measure, and yield the problems."""
    from tests.checkpoints import write_checkpoint

    sizes = {"vocab_size": vocabulary, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    flags = ["--device=cpu", "--dtype=float32", f"--kv-cache-tokens={4 * CONTEXT}", "--disable-log-requests"]
    with tempfile.TemporaryDirectory() as weights, tempfile.TemporaryDirectory() as model:
        add_stand_in_tokenizer(
            write_checkpoint(weights, "gpt_oss", quantization_config=None, **sizes), Path(model)
        )
        with serving(model, *flags) as server, closing(Meter(server)) as meter:
            meter.measure(post(prompt=ids(2000), max_tokens=50, regex="a+"), True)  # what loads on first use
            for name in names:
                case = CASES[name]
                for size in case.usual, 10 * case.usual, case.limit, case.limit + 1, *case.beyond:
                    result = meter.measure(case.request(size), case.reads)
                    print(json.dumps({"case": name, "size": size, **result}), flush=True)
                    faults = {
                        "wrong status": result["status"]
                        not in ((200,) if size <= case.limit else (400, 413, 431)),
                        "slow /health": result["health_wait"] > HEALTH_SECONDS,
                        "memory kept": result["kept_mib"] > KEPT_MIB,
                    }
                    yield from (f"{name} at {size}: {fault}" for fault, found in faults.items() if found)
            if "Traceback" in server.log:
                yield "the server logged an exception"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    names = parser.parse_args().only
    problems: list[str] = []
    for vocabulary in sorted({CASES[name].vocabulary for name in names}):
        problems += run_cases(vocabulary, [name for name in names if CASES[name].vocabulary == vocabulary])
    print("\n".join(problems) or "passed")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
