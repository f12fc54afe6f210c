"""A rank other than 0: it loads its share, runs the steps that it is sent, and ends with rank 0."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from minimoe.checkpoint.files import read_json, resolve
from minimoe.engine.device.choice import choose_device
from minimoe.engine.options import EngineOptions
from minimoe.engine.ranks.link import Link, launcher_store, open_store
from minimoe.engine.ranks.place import Place
from minimoe.engine.scheduling.step import Edits
from minimoe.engine.startup import Started, start
from minimoe.engine.training.share import Share
from minimoe.models.loader import check_config, check_split

_INTS = np.empty(0, np.int32)
_FLOATS = np.empty(0, np.float32)
_NO_EDITS = Edits(_INTS, _INTS, _FLOATS, _FLOATS, _INTS, _INTS, _INTS, 0)


def settings(folder: Path, device: torch.device, options: EngineOptions) -> dict[str, Any]:
    """What all ranks must agree on."""
    return asdict(options) | {"device": device.type, "config.json": read_json(folder / "config.json")}


def follow(model: str, options: EngineOptions, place: Place, port: int | None = None) -> NoReturn:
    """Work for the rank 0 whose store is on `port`, or else for torchrun's."""
    logging.getLogger("minimoe").setLevel(logging.ERROR)  # rank 0 gives the same notes
    if port is None:  # or this rank would wait for a rank 0 that has refused
        check_split(resolve(model, weights=False), place.size, overrides=options.hf_overrides)
    device = choose_device(options, place.local_rank)
    folder = resolve(model, check=partial(check_config, overrides=options.hf_overrides))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    link = Link(launcher_store() if port is None else open_store(port), place, device)
    watcher = _exit_after(lambda: link.await_end(0))
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and may finish its requests
            signal.signal(number, signal.SIG_IGN)
    try:
        theirs = link.receive()
        own = settings(folder, device, options)
        if different := [name for name in own if own[name] != theirs.get(name)]:
            raise ValueError(f"its {' and '.join(different)} must be the same as rank 0's")
        _repeat_steps(start(folder, device, options, link), link)
    except BaseException as error:
        if not isinstance(error, ValueError):
            watcher.join(1)  # if another rank's end is the cause, this process ends here, quietly
            traceback.print_exc()
        link.say_last_words(0, str(error) or repr(error))
        watcher.join(5)
    _exit(1)


def _repeat_steps(started: Started, link: Link) -> None:
    """Rank 0's tokens overwrite those sampled here, so its edits are not needed.

    Whether it has any is, as NCCL wants a collective to come from a graph on all ranks or on none.
    """
    runner = started.runner
    share = Share(runner, started.capacity)
    gc.freeze()
    link.barrier()
    while True:
        if callable(message := link.receive()):
            message(share)
        else:
            runner.forward(message)
            runner.sample(message, _NO_EDITS if link.receive() else None)


def _exit_after(wait: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        wait()
        _exit(0)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _exit(status: int) -> NoReturn:
    """At once, as the main thread may be waiting for a collective that will never end."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _await_orphaning(parent: int) -> None:
    """Rank 0 may die before it is connected, or leave its sockets open in a process that it forked."""
    while os.getppid() == parent:
        time.sleep(0.5)


if __name__ == "__main__":
    _exit_after(lambda: _await_orphaning(int(sys.argv[1])))
    follow(*pickle.load(sys.stdin.buffer))
