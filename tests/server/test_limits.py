"""Everything that a client can make large has a limit, and the refusal names it."""

import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import httpx
import pytest
from pydantic import BaseModel

from minimoe.engine.outputs import Scores, TokenLogprobs
from minimoe.jobs.job import Job
from minimoe.server import bounds, dispatch, json_body
from minimoe.server.apis.encoder import Encoder
from minimoe.server.apis.schema import List, Map, Schema
from minimoe.server.app import POST_ROUTES
from tests.server.scripted import BODIES, CONTEXT, QUESTION, events, open_request, wait_for

COMPLETIONS, CHAT, RESPONSES = BODIES
GET = b"GET /health HTTP/1.1\r\nHost: test\r\n"


def unbounded(node, path="", short_strings=False):
    """The places in a pydantic core schema that can grow. Free JSON is bounded with the whole body."""
    if isinstance(node, list | tuple):
        return [place for each in node for place in unbounded(each, path, short_strings)]
    if not isinstance(node, dict):
        return []
    kind = node.get("type")
    if kind == "model":
        short_strings = "str_max_length" in node["config"]
    if kind == "model-fields":
        return [
            p
            for name, field in node["fields"].items()
            for p in unbounded(field, f"{path}.{name}", short_strings)
        ]
    grows = kind in ("list", "dict", "set", "tuple", "bytes", "any") or (kind == "str" and not short_strings)
    inner = [node.get(key) for key in ("schema", "items_schema", "keys_schema", "choices", "definitions")]
    if node.get("values_schema") != {"type": "any"}:
        inner.append(node.get("values_schema"))
    return [path] * (grows and "max_length" not in node) + unbounded(inner, path, short_strings)


@pytest.mark.parametrize("schema", [schema for _, schema, _ in POST_ROUTES.values()])
def test_no_field_can_grow_without_a_limit(schema):
    assert unbounded(schema.__pydantic_core_schema__) == []


def test_that_walk_finds_what_it_should():
    class Loose(BaseModel):
        name: str

    class Body(Schema):
        fine: str | List[Map]
        rows: List[list[int]] | None
        table: dict[str, int]
        anything: object
        loose: List[Loose]

    assert unbounded(Body.__pydantic_core_schema__) == [".rows", ".table", ".anything", ".loose.name"]


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        (COMPLETIONS, lambda: {"stop_token_ids": [1] * (bounds.TOKEN_IDS + 1)}, bounds.TOKEN_IDS),
        (COMPLETIONS, lambda: {"stop": ["a", "b" * 1025]}, bounds.NAME_LENGTH),
        (COMPLETIONS, lambda: {"unknown": [[]] * bounds.CONTAINERS}, bounds.CONTAINERS),
        (COMPLETIONS, lambda: {"unknown": [""] * bounds.STRINGS}, bounds.STRINGS),
        (COMPLETIONS, lambda: {"unknown": [0] * bounds.VALUES}, bounds.VALUES),
        (COMPLETIONS, lambda: {"logprobs": 128, "n": 70}, bounds.REPLY_ENTRIES),
        (
            COMPLETIONS,
            lambda: {"prompt": [1] * 70_000, "prompt_logprobs": 128, "stream": True},
            bounds.REPLY_ENTRIES,
        ),
        (CHAT, lambda: {"n": 128, "max_tokens": 70_000, "ignore_eos": True}, bounds.REPLY_ENTRIES),
        (CHAT, lambda: {"messages": QUESTION * (bounds.ITEMS + 1)}, bounds.ITEMS),
        (
            RESPONSES,
            lambda: {"tools": [{"type": "namespace", "name": "a", "tools": [{"name": "b"}] * 1025}]},
            1024,
        ),
        ("/v1/messages", lambda: {"system": [{"type": "text"}] * (bounds.ITEMS + 1)}, bounds.ITEMS),
        ("/detokenize", lambda: {"tokens": [1] * (bounds.TOKENIZED + 1)}, bounds.TOKENIZED),
        ("/tokenize", lambda: {"prompt": "a" * (bounds.TOKENIZED_LENGTH + 1)}, bounds.TOKENIZED_LENGTH),
    ],
)
def test_the_refusal_names_the_limit_and_comes_before_the_work(scripted, path, fields, limit):
    server = scripted("qwen")
    response = server.post(path, **fields())
    assert response.status_code == 400 and f"limit of {limit}" in response.json()["error"]["message"]
    assert not server.engine.submits


def test_limits_on_what_a_request_expands_to(scripted, monkeypatch):
    server = scripted()
    monkeypatch.setattr(bounds, "DECODED_BYTES", 8)
    monkeypatch.setattr(bounds, "PROMPT_TOKENS", 8)
    assert "limit of 8 bytes" in server.post("/detokenize", tokens=[257] * 3).text
    assert "limit of 8 bytes" in server.post(COMPLETIONS, prompt=[257] * 3, echo=True).text
    assert "limit of 8 bytes" in server.post(COMPLETIONS, prompt="a", n=3, echo=True).text
    assert "limit of 8 tokens" in server.post(COMPLETIONS, prompt=["abcd"] * 2).text


def test_continuous_usage_is_summed_once_a_step_not_once_a_chunk(scripted, monkeypatch):
    sums, counts = [], Job.token_counts
    monkeypatch.setattr(Job, "token_counts", lambda job: sums.append(1) or counts(job))
    chunks = events(
        scripted().post(CHAT, n=100, stream=True, stream_options={"continuous_usage_stats": True})
    )
    assert chunks[-1]["usage"]["completion_tokens"] == 600 and len(sums) < 10


def depth_and_containers(value):
    if not isinstance(value, dict | list):
        return 0, 0
    inner = [depth_and_containers(each) for each in (value.values() if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


def test_a_body_is_measured_as_the_parser_sees_it(monkeypatch):
    monkeypatch.setattr(json_body, "_SLICE", 7)
    monkeypatch.setattr(bounds, "NESTING", 4)
    monkeypatch.setattr(bounds, "CONTAINERS", 9)
    draw = random.Random(0)

    def value(depth):
        text = "".join(draw.choices(['"', "\\", "[", "]", "{", ",", "😀", "\\ud83d"], k=draw.randrange(6)))
        inner = [value(depth - 1) for _ in range(draw.randrange(4) if depth else 0)]
        return draw.choice([text, inner, {f"{i}{text}": each for i, each in enumerate(inner)}])

    for _ in range(300):
        body = {"a": value(4), "b": "\udc00"}
        data = bytearray(json.dumps(body).encode())
        depth, containers = depth_and_containers(body)
        if depth > 4 or containers > 9:
            with pytest.raises(ValueError, match="limit of"):
                json_body.parse(data)
        else:
            assert json_body.parse(data) == body | {"b": "\ufffd"}


def test_long_lists_are_written_in_pieces_that_add_up():
    encoder = Encoder()
    value = {"a": "\0", "b": lambda: ({"c": lambda i=i: range(i)} for i in range(50))}
    pieces = list(encoder.expand(encoder.dumps(value)))
    assert json.loads(b"".join(pieces)) == {"a": "\0", "b": [{"c": list(range(i))} for i in range(50)]}
    assert max(map(len, pieces)) < 100 and not encoder.holes


def test_scores_hold_what_a_list_would():
    entries = [
        None,
        TokenLogprobs(5, -0.1, 3, [1, 2], [-0.5, -float("inf")]),
        TokenLogprobs(6, 0.0, 1, [], []),
    ]
    scores = Scores(entries)
    assert (list(scores), list(scores[:2]), scores[-1]) == (entries, entries[:2], entries[-1])


def test_a_large_reply_arrives_whole(scripted):
    server = scripted(text="ab" * 100)
    server.engine.tokens_per_step = 50
    for choice in server.post(CHAT, logprobs=True, top_logprobs=20, n=3).json()["choices"]:
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == "ab" * 100


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)


def read_to_the_end(client):
    received = b""
    try:
        while data := client.recv(1 << 16):
            received += data
    except ConnectionResetError:
        pass
    return received


@pytest.mark.parametrize(
    ("request_bytes", "answer"),
    [
        (GET + b"Connection: close\r\nA: " + b"a" * 900 + b"\r\n\r\n", b"200 OK"),
        (GET + b"A: " + b"a" * 1000 + b"\r\n\r\n", b"limit of 1000 bytes"),
        (GET + b"A: b\r\n" * 200, b"limit of 1000 bytes"),
        (GET + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 3000, b"limit of 1000 bytes"),
        (GET + b"A: ", b"took over 0.3 seconds"),
        (GET + b"\r\n" + GET, b"took over 0.3 seconds"),
        (GET + b"Content-Length: 100\r\n\r\na", b"200 OK"),
        (b"", b""),
    ],
    ids=["fits", "long", "many", "trailer", "unfinished", "second unfinished", "body unfinished", "silent"],
)
def test_headers_are_bounded_and_no_idle_connection_stays(scripted, monkeypatch, request_bytes, answer):
    server = scripted()
    for name, value in {"HEAD_BYTES": 1000, "HEAD_SECONDS": 0.3, "IDLE_SECONDS": 0.3}.items():
        monkeypatch.setattr(bounds, name, value)
    with connect(server) as client:
        client.sendall(request_bytes)
        assert answer in read_to_the_end(client)


def test_connections_and_pipelined_requests_are_bounded(scripted, monkeypatch):
    server = scripted()
    with connect(server) as client:
        client.sendall((GET + b"\r\n") * 200)
        assert read_to_the_end(client).count(b"200 OK") < 200
    monkeypatch.setattr(bounds, "CONNECTIONS", 0)
    with connect(server) as client:
        assert b"limit of 0 connections" in read_to_the_end(client)


def never_read(server):
    server.engine.script, server.engine.tokens_per_step = repeat(64), 20
    body = BODIES[COMPLETIONS] | {"stream": True, "logprobs": 128, "max_tokens": CONTEXT - 100}
    return open_request(server.url, COMPLETIONS, body)


def test_a_connection_that_is_never_read_is_closed(scripted, monkeypatch):
    monkeypatch.setattr(bounds, "UNREAD_SECONDS", 0.1)
    server = scripted(allowed_origins=())
    with never_read(server):
        wait_for(lambda: server.engine.submits and not server.server.server_state.connections)
        wait_for(lambda: not server.engine.live)


def test_a_second_ctrl_c_ends_the_wait_for_such_a_client_quietly(scripted, caplog, capfd):
    server = scripted(shutdown_timeout=600)
    with never_read(server):
        wait_for(lambda: any(each.flow.write_paused for each in list(server.server.server_state.connections)))
        for _ in range(2):
            server.server.handle_exit(signal.SIGINT, None)
        wait_for(server.engine.loop.is_closed)
    assert "Traceback" not in caplog.text + capfd.readouterr().err


def test_when_memory_is_full_the_largest_request_gives_way(scripted, monkeypatch):
    monkeypatch.setattr(dispatch, "_AUDIT_SECONDS", 0.01)
    server = scripted(allowed_origins=())
    server.engine.paused = True
    with ThreadPoolExecutor() as pool:
        small, large = (pool.submit(server.post, COMPLETIONS, prompt="a" * length) for length in (1, 1000))
        wait_for(lambda: len(server.engine.live) == 2)
        monkeypatch.setattr(bounds, "HELD_BYTES", 10_000)
        assert large.result().status_code == 429 and "limit of 10000 bytes" in large.result().text
        server.engine.paused = False
        assert small.result().is_success


def test_nothing_more_is_tokenised_for_clients_that_have_left(scripted, monkeypatch):
    server = scripted(allowed_origins=())
    encode, calls, released = server.tokenizer.encode, [], threading.Event()

    def held(text, *args):
        calls.append(text)
        assert released.wait(60)
        return encode(text, *args)

    monkeypatch.setattr(server.tokenizer, "encode", held)
    clients = [open_request(server.url, COMPLETIONS, {"prompt": ["a" * 1000] * 5}) for _ in range(10)]
    wait_for(lambda: len(calls) == 4 and len(server.server.server_state.tasks) == 10)  # each thread has one
    for client in clients:
        client.close()
    wait_for(lambda: not server.server.server_state.tasks)
    released.set()
    assert events(server.post(COMPLETIONS, prompt="b" * 5000, stream=True))
    assert len(calls) == 5 and len(server.engine.submits) == 1
