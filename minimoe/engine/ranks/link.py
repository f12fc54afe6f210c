"""How the ranks find each other, and what passes between their hosts, over torch.distributed."""

import os
import pickle
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from minimoe.engine.ranks.place import Place
from minimoe.engine.startup import Ranks
from minimoe.models.communicator import Communicator

_LOOPBACK = "127.0.0.1"
_ARRIVAL_SECONDS = 1800
_CONNECTING = timedelta(seconds=60)
_FOR_EVER = timedelta(days=3650)  # an engine may be idle for any time
_BLOCK = 4096  # bytes that are sent before the length is known: enough for a few hundred rows
_LAST_WORDS = 1  # the tag of the one message that ends a rank's part


def open_store(port: int | None = None) -> dist.TCPStore:
    """Start a store on a free port of the loopback interface, or join the one on `port`."""
    if port is not None:
        return dist.TCPStore(_LOOPBACK, port, timeout=_CONNECTING)
    listener = socket.create_server((_LOOPBACK, 0))  # by itself, the store would listen on every interface
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


def launcher_store() -> dist.Store:
    """The store that torchrun's environment names. It outlives a restart of the ranks."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"minimoe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Link(Ranks):
    """One rank's connections: Gloo between the hosts, and `communicator` between the devices.

    Neither is torch's default group, so a process may hold several engines, and groups of its own.
    `waiting` is called until all ranks have arrived, and may raise.
    """

    def __init__(
        self,
        store: dist.Store,
        place: Place,
        device: torch.device,
        waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self.place = place
        rank = place.rank
        size = place.size
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        keys = [f"card/{other}" for other in range(size)]
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        store.set(keys[rank], card or "cpu")
        while not store.check(keys):
            waiting()
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all {size} ranks have started after {_ARRIVAL_SECONDS} seconds")
            time.sleep(0.05)
        self.first_on_machine = place.local_rank == 0
        self.on_machine = place.local_size
        self.shares_card = bool(card) and len({store.get(key) for key in keys}) < size
        self._hosts = _gloo(store, place)
        self._nccl = _nccl(store, place) if card and not self.shares_card else None  # it refuses to share
        self.communicator = Communicator(rank, size, self._nccl or self._hosts)
        self._host_communicator = Communicator(rank, size, self._hosts)

    def send(self, message: object) -> None:
        """From rank 0 to all others, in one broadcast unless the message is long.

        `dist.broadcast_object_list` takes two for every step, and a group that is registered with torch.
        """
        data = pickle.dumps(message)
        framed = bytearray(len(data).to_bytes(8, "little") + data).ljust(_BLOCK)
        for part in torch.frombuffer(framed, dtype=torch.uint8).tensor_split([_BLOCK]):
            if len(part):
                self._host_communicator.broadcast(part)

    def receive(self) -> Any:
        first = self._receive_bytes(_BLOCK)
        missing = 8 + int.from_bytes(first[:8], "little") - _BLOCK
        return pickle.loads(first[8:] + (self._receive_bytes(missing) if missing > 0 else b""))

    def least(self, number: int) -> int:
        """The least of all ranks' numbers."""
        return int(self._host_communicator.join_columns(torch.tensor([[number]], device="cpu")).min())

    def say_last_words(self, rank: int, words: str) -> None:
        """Make that rank's `await_end` return, if it is still there."""
        data = bytearray(words.encode(errors="replace")[:_BLOCK]).ljust(_BLOCK)
        try:
            work = self._hosts.send([torch.frombuffer(data, dtype=torch.uint8)], rank, _LAST_WORDS)
            work.wait(timedelta(seconds=2))
        except RuntimeError:
            pass

    def await_end(self, rank: int) -> str | None:
        """Wait for a rank's last words, or return None once its connection has closed without any."""
        data = bytearray(_BLOCK)
        try:
            self._hosts.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, _LAST_WORDS).wait(_FOR_EVER)
        except RuntimeError:
            return None
        return data.decode(errors="replace").rstrip()

    def abort(self) -> None:
        """Release GPU kernels that wait for another rank. It returns once no graph holds a collective."""
        if self._nccl is not None:
            self._nccl.abort()

    def _receive_bytes(self, count: int) -> bytearray:
        data = bytearray(count)
        self._host_communicator.broadcast(torch.frombuffer(data, dtype=torch.uint8))
        return data


def _gloo(store: dist.Store, place: Place) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    setup = _CONNECTING
    if place.local_size == place.size:
        setup = gloo._Options()
        setup._devices = [gloo.create_device(hostname=_LOOPBACK)]
        setup._timeout = _CONNECTING
    backend = gloo(dist.PrefixStore("gloo", store), place.rank, place.size, setup)
    backend.set_timeout(_FOR_EVER)
    return backend


def _nccl(store: dist.Store, place: Place) -> Any:
    if not dist.is_nccl_available():
        raise ValueError("tensor_parallel_size needs NCCL on GPUs, and this build of torch has none")
    if place.local_size == place.size:  # NCCL takes these from the environment alone
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # its status service listens on a fixed port
    nccl: Any = dist.ProcessGroupNCCL
    return nccl(dist.PrefixStore("nccl", store), place.rank, place.size, nccl.Options())
