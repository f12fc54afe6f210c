"""Takes a model's weights off its GPU, and puts them back. The tensors stay, at new addresses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimoe.kernels.types import PackedWeights
from minimoe.models.decoder import Decoder, tensors
from minimoe.models.parts import Linear

_CHUNK = 16 << 20
_THREADS = 8  # one cannot copy at the speed of PCIe


class Parked:
    """A model whose storages are empty. Those that are kept have a copy in pageable host memory.

    Pinning that much would take longer than the copies, and torch would never give it back.
    """

    def __init__(self, model: Decoder, keep_matrices: bool) -> None:
        storages = [x.untyped_storage() for x, _ in tensors(model) if x.device == model.device]
        self._sizes = {storage: storage.nbytes() for storage in storages}
        products = (x for x, owner in tensors(model.layers) if isinstance(owner, PackedWeights | Linear))
        ends = (x for x, _ in tensors([model.embedding, model.head]))
        self._matrices = {x.untyped_storage() for x in (*products, *ends)}
        self._copies = {
            storage: np.empty(size, np.uint8)
            for storage, size in self._sizes.items()
            if keep_matrices or storage not in self._matrices
        }
        self.nbytes = sum(self._sizes.values())
        _exchange(self._copies, to_host=True)
        for storage in self._sizes:
            storage.resize_(0)

    def drop_matrices(self) -> None:
        """Keep only what is small or is no weight, such as RoPE's table."""
        for storage in self._matrices:
            self._copies.pop(storage, None)

    def restore(self) -> None:
        """What was dropped comes back as zeros."""
        for storage, size in self._sizes.items():
            if storage.nbytes() != size:
                storage.resize_(size)
            if storage not in self._copies:
                _bytes(storage).zero_()
        _exchange(self._copies, to_host=False)


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _exchange(copies: dict[torch.UntypedStorage, NDArray], to_host: bool) -> None:
    """Each thread takes its chunks through a pinned buffer of its own."""
    chunks = [
        (_bytes(storage)[start : start + _CHUNK], copy[start : start + _CHUNK])
        for storage, copy in copies.items()
        for start in range(0, len(copy), _CHUNK)
    ]
    stream = torch.cuda.current_stream() if chunks[0][0].is_cuda else None

    def move(first: int) -> None:
        with torch.inference_mode(), torch.cuda.stream(stream):
            buffer = torch.empty(_CHUNK, dtype=torch.uint8, pin_memory=stream is not None)
            for on_device, on_host in chunks[first::_THREADS]:
                staged = buffer[: len(on_host)]
                if to_host:
                    np.copyto(on_host, staged.copy_(on_device).numpy())
                else:
                    np.copyto(staged.numpy(), on_host)
                    on_device.copy_(staged)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(move, range(_THREADS)))
