"""Finding the ranks' processes, and seeing them end."""

import time
from contextlib import suppress

import psutil


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def ranks_under(pid=None):
    """The ranks other than 0 that a process has started, itself or through a child, in order."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "minimoe.engine.ranks.follower" in child.cmdline():
                found.append(child)
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def listening(process):
    return {c.laddr for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
