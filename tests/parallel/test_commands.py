"""The commands over two ranks: started by themselves, and by torchrun."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from benchmarks.serving_tools import read_metrics, serving
from minimoe import LLM, SamplingParams
from tests.parallel.processes import has_ended, ranks_under, wait_for

httpx = pytest.importorskip("httpx")

SPLIT = ("--device", "cpu", "--dtype", "float32", "--tensor-parallel-size", "2")


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, device="cpu", dtype="float32") as llm:
        [result] = llm.generate("Hello", SamplingParams(max_tokens=20, seed=1), use_tqdm=False)
    return result.outputs[0].text


def complete(server, **fields):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello"} | fields, timeout=120)


def test_two_ranks_serve_until_one_is_killed(model, expected):
    with serving(model, *SPLIT) as server, ThreadPoolExecutor() as pool:
        assert complete(server, max_tokens=20, seed=1).json()["choices"][0]["text"] == expected

        processes = psutil.Process(server.process.pid).children(recursive=True)
        whole, streamed = (pool.submit(complete, server, max_tokens=4000, stream=s) for s in (False, True))
        wait_for(lambda: read_metrics(server.url)["sequences_running"] == 2)
        [rank] = ranks_under(server.process.pid)
        rank.kill()
        assert whole.result(30).status_code == 503
        assert "rank 1 has died" in whole.result().text and "rank 1 has died" in streamed.result(30).text
        assert server.process.wait(60) == 1 and "Traceback" not in server.log
        wait_for(lambda: all(map(has_ended, processes)))


def test_an_idle_server_notices_a_dead_rank(model):
    with serving(model, *SPLIT) as server:
        ranks_under(server.process.pid)[0].kill()
        assert server.process.wait(60) == 1 and "rank 1 has died" in server.log


def test_torchrun_spans_machines(model, expected, monkeypatch):
    """Two launchers stand for two machines."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback interface
    monkeypatch.chdir(Path(__file__).parent.parent.parent)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    generate = ["-m", "minimoe", "generate", "--model", model, *SPLIT, "--raw", "Hello", "--max-tokens=20"]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            command = [*torchrun, f"--master-port={port}", f"--node-rank={node}", *generate, "--seed=1"]
            nodes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(nodes[-1].terminate)
        outputs = [node.communicate(timeout=180)[0].decode() for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert outputs[0].rstrip("\n") == expected.rstrip("\n") and not outputs[1]


def test_torchrun_must_start_as_many_ranks_as_the_split_has(model, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="tensor_parallel_size is 2, but torchrun started 4"):
        LLM(model, device="cpu", tensor_parallel_size=2)
    with LLM(model, device="cpu") as replica:  # without a split, each of its processes is on its own
        assert replica.generate("Hello", use_tqdm=False)[0].outputs[0].token_ids
