"""Clients that leave, lag or ask for too much cost the others nothing."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pytest

from benchmarks.serving_tools import read_metrics
from minimoe.server import bounds
from minimoe.text import grammar
from tests.server.scripted import BODIES, CONTEXT, MINIMAL, events, open_request, wait_for

COMPLETIONS, CHAT, _ = BODIES


def test_a_burst_of_clients_is_accepted_together(scripted):
    server = scripted(shutdown_timeout=0)
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))

    async def turns_until_all_are_accepted():
        clients, turns = [socket.create_connection(address) for _ in range(100)], 0
        while len(server.server.server_state.connections) < len(clients) and turns < 1000:
            await asyncio.sleep(0)
            turns += 1
        for client in clients:
            client.close()
        return turns

    assert (
        asyncio.run_coroutine_threadsafe(turns_until_all_are_accepted(), server.engine.loop).result(60) < 10
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [*BODIES, "/v1/messages"])
def test_a_client_that_leaves_is_aborted(scripted, path, stream):
    server = scripted()
    server.engine.paused = True
    with open_request(server.url, path, MINIMAL[path] | {"stream": stream}):
        wait_for(lambda: server.engine.live)
    wait_for(lambda: not server.engine.live)


def test_a_client_that_stops_reading_is_dropped(scripted, monkeypatch):
    monkeypatch.setattr(bounds, "UNREAD_BYTES", 1 << 20)
    server = scripted()
    server.engine.script, server.engine.tokens_per_step = repeat(64), 200
    body = BODIES[CHAT] | {"stream": True, "n": 8, "return_token_ids": True, "max_tokens": CONTEXT - 100}
    with open_request(server.url, CHAT, body) as client:
        wait_for(lambda: server.engine.submits and not server.engine.live)
        received = b""
        while b"[DONE]" not in received[-100:]:
            received = received[-1000:] + client.recv(1 << 16)
    assert b"fell behind the stream by the limit of 1048576 bytes" in received


def test_a_whole_reply_is_bounded(scripted, monkeypatch):
    monkeypatch.setattr(bounds, "REPLY_ENTRIES", 10)
    server = scripted()
    assert "stream it" in server.post(CHAT, n=2).json()["error"]["message"]
    assert "split" in server.post(COMPLETIONS, n=4, echo=True).json()["error"]["message"]
    assert "error" not in server.post(CHAT, n=2, stream=True).text


def test_a_full_queue_is_a_429(scripted, monkeypatch):
    monkeypatch.setattr(bounds, "OPEN_SEQUENCES", 3)
    server = scripted()
    server.engine.paused = True
    with open_request(server.url, CHAT, BODIES[CHAT] | {"n": 2}):
        wait_for(lambda: server.engine.live)
        for stream in False, True:
            response = server.post(CHAT, n=2, stream=stream)
            assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    wait_for(lambda: not server.engine.live)
    server.engine.paused = False
    assert server.post(CHAT, n=3).is_success


@pytest.mark.parametrize("slow", ["tokenizing", "compiling"])
def test_slow_preparation_holds_up_nobody_else(scripted, monkeypatch, slow):
    server = scripted()
    owner, name, fields = {
        "tokenizing": (server.tokenizer, "encode", {"prompt": "a" * 100_000}),
        "compiling": (grammar, "build_grammar", {"structured_outputs": {"regex": "a+"}}),
    }[slow]
    original, entered, released = getattr(owner, name), threading.Event(), threading.Event()

    def held(*args, **options):
        if not entered.is_set():  # the other request tokenises too
            entered.set()
            assert released.wait(60)
        return original(*args, **options)

    monkeypatch.setattr(owner, name, held)
    with ThreadPoolExecutor() as pool:
        slow_reply = pool.submit(server.post, COMPLETIONS, **fields)
        assert entered.wait(60)
        assert events(server.post(CHAT, stream=True))[-1]["choices"][0]["finish_reason"] == "stop"
        released.set()
        assert slow_reply.result().is_success


def test_open_requests_fail_at_the_shutdown_deadline(scripted):
    server = scripted(shutdown_timeout=0.2)
    server.engine.paused = True
    with ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.post, CHAT, stream=stream) for stream in (False, True))
        wait_for(lambda: len(server.engine.live) == 2)
        server.server.should_exit = True
        assert whole.result().status_code == 503
        assert "shutting down" in events(streamed.result())[-1]["error"]["message"]


def test_metrics_count_tokens_and_endings(scripted):
    server = scripted(allowed_origins=())
    server.post(CHAT, n=2)
    metrics = read_metrics(server.url)
    assert metrics["time_to_first_token_seconds_count"] == 2
    assert metrics['time_between_tokens_seconds_bucket{le="+Inf"}'] == 10
    assert metrics['sequences_finished_total{reason="stop"}'] == 2
    assert {"sequences_waiting", "cache_usage_ratio", "cache_hit_ratio", "preemptions_total"} < metrics.keys()
