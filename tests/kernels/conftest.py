"""A test that takes `device` runs on the GPU, with poisoned outputs, once for each `--arch`."""

import os

import pytest
import torch

from tests.kernels.poison import Poison


def pytest_addoption(parser):
    group = parser.getgroup("kernels")
    group.addoption(
        "--arch",
        action="append",
        default=[],
        help="run this architecture's code path, such as sm_80, instead of the card's own; may be repeated",
    )
    group.addoption(
        "--rehearse",
        action="store_true",
        help="without a GPU: run the GPU tests on the twins, and compile every kernel that they would launch",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: the small cases that together launch every kernel")
    config.addinivalue_line("markers", "huge: offsets past 2^31 elements; up to 10 GB of GPU memory each")
    config.addinivalue_line(
        "markers", "also_on_cpu: the test has an oracle of its own, so it checks the twin too"
    )


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    marks = [] if metafunc.config.getoption("rehearse") else [pytest.mark.gpu]
    places = [pytest.param(arch, marks=marks) for arch in metafunc.config.getoption("arch") or ["cuda"]]
    if metafunc.definition.get_closest_marker("also_on_cpu"):
        places.append("cpu")
    metafunc.parametrize("device", places, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "cpu":
        yield torch.device("cpu")
    elif request.config.getoption("rehearse"):
        from tests.kernels.rehearsal import rehearse

        if request.node.get_closest_marker("huge"):
            pytest.skip("too large to rehearse")
        with Poison(), rehearse("sm_90a" if request.param == "cuda" else request.param, monkeypatch):
            yield torch.device("cpu")
    else:
        if request.param != "cuda":
            monkeypatch.setenv("CUDA_ARCH", request.param)
        with Poison():
            yield torch.device("cuda", 0)
        torch.cuda.empty_cache()  # several test processes may share the card


def pytest_exception_interact(node):
    """A faulting kernel takes the CUDA context with it: keep it from failing every later test."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if hasattr(node.config, "workerinput"):
            os._exit(1)  # the failure is already reported, and pytest-xdist starts a new worker
        node.session.shouldstop = "a kernel fault ended the CUDA context"
