"""Rank 0: it starts the other ranks, sends them each step, and ends them all if one fails."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from minimoe.checkpoint.files import resolve
from minimoe.engine.device.runner import Runner
from minimoe.engine.options import EngineOptions
from minimoe.engine.ranks.follower import settings
from minimoe.engine.ranks.link import Link, launcher_store, open_store
from minimoe.engine.ranks.place import Place, launched_place
from minimoe.engine.scheduling.step import Edits, Result, Step
from minimoe.engine.startup import Started, start
from minimoe.models.loader import check_split

_PATIENCE = 10  # seconds, for threads that end as soon as the other ranks have


class Leader:
    """A `StepRunner` for all ranks. After any failure they are out of step, so it stops for good."""

    _launched_before = False

    def __init__(self, model: str, device: torch.device, options: EngineOptions) -> None:
        """Refuse a split that cannot work, from the model's config alone."""
        self._place = launched_place(options)
        needs_cards = device.type == "cuda" and options.device in (None, "cuda") and not self._place
        cards = torch.cuda.device_count() if needs_cards else None
        check_split(resolve(model, weights=False), options.tensor_parallel_size, cards, options.hf_overrides)
        self.local: Runner  # this rank's own
        self._link: Link | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        self._torch_threads: int | None = None
        self._reason: str | None = None
        self._stopping = threading.Lock()
        self._stopped = threading.Event()

    def start(self, folder: Path, device: torch.device, options: EngineOptions) -> Started:
        size = int(options.tensor_parallel_size)
        place = self._place
        try:
            with self._guarded():
                if place:
                    link = self._join_launched(place, device)
                else:
                    link = self._launch(folder, device, options, size)
                self._link = link
                for rank in range(1, size):
                    self._in_thread(self._watch, link, rank)
                link.send(settings(folder, device, options))
                started = start(folder, device, options, link)
                self.local = started.runner
                link.barrier()
        except BaseException:
            self.close()
            raise
        return started

    def forward(self, step: Step) -> None:
        with self.announcing(step):
            self.local.forward(step)

    def sample(self, step: Step, edits: Edits | None) -> Callable[[], Result]:
        with self.announcing(edits is not None):
            wait = self.local.sample(step, edits)

        def checked_wait() -> Result:
            with self._guarded():
                result = wait()
            self.check()  # an aborted collective ends, with garbage
            return result

        return checked_wait

    @contextmanager
    def announcing(self, message: object) -> Iterator[None]:
        """Tell the other ranks what to do, and do this rank's part within."""
        with self._guarded():
            self.check()
            assert self._link
            self._link.send(message)
            yield

    def check(self) -> None:
        if self._reason:
            raise ChildProcessError(self._reason)

    def stop(self, reason: str) -> None:
        """End the other ranks. Any thread may call this, and the first reason stands."""
        if not self._stopping.acquire(blocking=False):
            return
        self._reason = reason
        for child in self._children:
            child.kill()
        if self._link:
            self._in_thread(self._link.abort)
            for rank in () if self._children else range(1, self._link.place.size):
                self._link.say_last_words(rank, reason)
        for child in self._children:
            child.wait()
        self._stopped.set()

    def close(self) -> None:
        try:
            if hasattr(self, "local"):
                self.local.close()  # first, as it waits for steps that need the other ranks
        finally:
            self.stop("the engine is closed")
            self._stopped.wait(_PATIENCE)
            for thread in set(self._threads) - {threading.current_thread()}:
                thread.join(_PATIENCE)
            self._link = None
            if self._torch_threads:
                torch.set_num_threads(self._torch_threads)

    def _launch(self, folder: Path, device: torch.device, options: EngineOptions, size: int) -> Link:
        store = open_store()
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if device.type == "cpu":  # threads that outnumber the cores spin while they wait for each other
            self._torch_threads = torch.get_num_threads()
            torch.set_num_threads(max(1, self._torch_threads // size))
            env["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", "minimoe.engine.ranks.follower", str(os.getpid())]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0)  # past Ctrl-C
            self._children.append(child)
            assert child.stdin
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump((str(folder), options, Place(rank, size, rank, size), store.port), child.stdin)
        return Link(store, Place(0, size, 0, size), device, self._check_children)

    def _join_launched(self, place: Place, device: torch.device) -> Link:
        if Leader._launched_before:
            raise ValueError("torchrun's other ranks end with the first engine, so there can be no second")
        Leader._launched_before = True
        return Link(launcher_store(), place, device)

    def _check_children(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if child.poll() is not None:
                raise ChildProcessError(f"rank {rank} ended during start-up, with status {child.returncode}")

    def _watch(self, link: Link, rank: int) -> None:
        words = link.await_end(rank)
        self.stop(f"rank {rank} failed: {words}" if words else f"rank {rank} has died")

    def _in_thread(self, function: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=function, args=arguments, name="minimoe-ranks", daemon=True)
        thread.start()
        self._threads.append(thread)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A broken collective does not say which rank broke it, but that rank's watcher will.
            if isinstance(error, RuntimeError) and (self._reason or self._stopped.wait(1)):
                raise ChildProcessError(self._reason) from error
            self.stop(f"rank 0 was cut short by {error!r}")
            raise
