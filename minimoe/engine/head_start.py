"""Uses the seconds that torch's import takes, which are half of a warm start. It imports no torch."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from minimoe.checkpoint import ahead
from minimoe.engine.options import EngineOptions


@contextmanager
def head_start(folder: Path, options: EngineOptions) -> Iterator[Callable[[], None]]:
    """Within this, import the engine, call what it yields, and then start the engine."""
    stop = threading.Event()
    with ExitStack() as starting, ExitStack() as importing:
        if "torch" not in sys.modules:
            importing.enter_context(_no_collections())
            if options.device != "cpu" and options.tensor_parallel_size == 1:
                index = int(str(options.device).partition(":")[2] or 0)
                limited = options.gpu_memory_utilization or options.kv_cache_tokens  # to a part of the card
                thread = threading.Thread(
                    target=ahead.start_gpu, args=(index, None if limited else folder, stop)
                )
                thread.start()
                starting.callback(ahead.release)
                starting.callback(thread.join)
                starting.callback(stop.set)
                importing.push(lambda failed, *_: None if failed else thread.join())
        yield importing.close


@contextmanager
def _no_collections() -> Iterator[None]:
    """New modules are many objects and no garbage."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this moves them to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
