"""Starting, stopping and dying."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from benchmarks.serving_tools import read_metrics, serving
from minimoe.engine.options import EngineOptions
from minimoe.jobs.source import ModelSource
from minimoe.server.main import serve
from tests.parallel.processes import has_ended, listening
from tests.server.scripted import events, wait_for

CPU = ("--device", "cpu")


def engine_of(server):
    return wait_for(psutil.Process(server.process.pid).children)[0]


def start_requests(pool, server, tokens):
    """A whole and a streamed one, both running."""
    url, body = f"{server.url}/v1/completions", {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True}
    replies = [pool.submit(httpx.post, url, json=body | {"stream": s}, timeout=300) for s in (False, True)]
    wait_for(lambda: read_metrics(server.url)["sequences_running"] == 2)
    return replies


def test_sigterm_finishes_open_requests(small_model):
    with serving(small_model, *CPU, "--shutdown-timeout", "300") as server, ThreadPoolExecutor() as pool:
        engine = engine_of(server)
        whole, streamed = start_requests(pool, server, 200)
        engine.suspend()  # so that they are still open when the server stops listening
        engine.terminate()  # a service manager signals both
        server.process.terminate()
        wait_for(lambda: not listening(psutil.Process(server.process.pid)))
        assert not whole.done() and not streamed.done()
        engine.resume()
        assert whole.result().json()["usage"]["completion_tokens"] == 200
        assert events(streamed.result())[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert has_ended(engine)


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "not answered")])
def test_a_dead_or_hung_engine_fails_everything(small_model, sent, cause):
    with serving(small_model, *CPU, "--engine-timeout", "5") as server, ThreadPoolExecutor() as pool:
        engine = engine_of(server)
        whole, streamed = start_requests(pool, server, 4000)
        engine.send_signal(sent)
        assert whole.result().status_code == 503
        with suppress(httpx.TransportError):  # it may be gone already
            assert httpx.get(f"{server.url}/health").status_code == 503
        assert cause in events(streamed.result())[-1]["error"]["message"]
        assert server.process.wait(60) == 1
        assert has_ended(engine) and cause in server.log


@pytest.mark.parametrize(
    ("sent", "ready"), [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGKILL, True)]
)
def test_the_engine_does_not_outlive_the_server(small_model, sent, ready):
    with serving(small_model, *CPU, wait=ready) as server:
        engine = engine_of(server)
        server.process.send_signal(sent)
        assert server.process.wait(60) != 0
        wait_for(lambda: has_ended(engine))
        assert "Traceback" not in server.log


def test_an_engine_that_cannot_start_says_why(small_model):
    with pytest.raises(OSError, match="4096"):
        serve(ModelSource(str(small_model)), EngineOptions(device="cpu", max_model_len=10**9), port=0)


def test_a_taken_port_is_named_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="cannot listen"):
        serve(ModelSource(str(tmp_path)), EngineOptions(), port=taken.getsockname()[1])


@pytest.mark.parametrize(
    ("host", "api_key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("localhost", None, False)],
)
def test_binding_beyond_loopback_without_a_key_warns(tmp_path, caplog, host, api_key, warns):
    with pytest.raises(ValueError, match=r"config\.json"):  # an empty folder, so it never listens
        serve(ModelSource(str(tmp_path)), EngineOptions(), host=host, port=0, api_key=api_key)
    assert ("no API key" in caplog.text) == warns
