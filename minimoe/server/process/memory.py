"""Memory that a large request took goes back to the system."""

import ctypes
import threading
import time

_PERIOD_SECONDS = 2


def keep_releasing_memory() -> None:
    """glibc keeps what is freed, in a pool for each thread, until it is told to trim them."""

    def trim_for_ever() -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            libc.malloc_trim(0)  # other threads run meanwhile

    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        threading.Thread(target=trim_for_ever, name="release-memory", daemon=True).start()
