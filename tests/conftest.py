import gc
import os
import signal

import pytest

# A shell's background job ignores SIGINT, and so would its children, which the tests of Ctrl-C cannot have.
signal.signal(signal.SIGINT, signal.default_int_handler)
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # Torch's threads spin while they wait, so more of them than cores make small models many times slower.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some fifty child processes compiles the package


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries are millions of objects that stay, and each full collection would take a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    import torch

    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
