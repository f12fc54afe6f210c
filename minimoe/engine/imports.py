"""Shortens the wait for torch's import, which is a third of a warm start. This module imports no torch."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from minimoe.engine.options import EngineOptions


@contextmanager
def importing_torch(options: EngineOptions) -> Iterator[None]:
    """Around torch's first import: start the GPU meanwhile, and do not search new modules for garbage."""
    if "torch" in sys.modules:
        yield
        return
    if options.device != "cpu" and options.tensor_parallel_size == 1:
        threading.Thread(target=_start_gpu, args=[int(str(options.device).partition(":")[2] or 0)]).start()
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this moves the new objects to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


def _start_gpu(index: int) -> None:
    """Make the context that torch will use. If that fails, `choose_device` says why."""
    with suppress(ImportError, RuntimeError):
        from cuda.bindings import driver

        driver.cuInit(0)
        failed, device = driver.cuDeviceGet(index)
        if not failed:
            driver.cuDevicePrimaryCtxRetain(device)
