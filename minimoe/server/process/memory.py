"""Memory that a large request took goes back to the system."""

import ctypes
import threading
import time

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_PERIOD_SECONDS = 2


def release_memory() -> None:
    """glibc keeps what is freed, in a pool for each thread, until it is told this."""
    if _trim:
        _trim(0)


def keep_releasing_memory() -> None:
    def release_for_ever() -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            release_memory()

    threading.Thread(target=release_for_ever, name="release-memory", daemon=True).start()
