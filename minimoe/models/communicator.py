"""The collectives of a model that is split over several ranks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed import distributed_c10d as c10d


@dataclass(frozen=True)
class Communicator:
    """One rank's end of a torch.distributed back end. NCCL's calls go onto the current stream.

    With no back end nothing is exchanged, which is enough to size a share and to name its kernels.
    """

    rank: int
    size: int
    backend: Any = None

    def sum(self, x: Tensor) -> Tensor:
        """The sum of all ranks' `x`, which may overwrite it."""
        x = x.contiguous()
        self._run("allreduce", c10d.AllreduceOptions(), [x])
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """All ranks' `[rows, columns]`, side by side."""
        stacked = x.new_empty(self.size * len(x), x.shape[1])
        self._run("_allgather_base", c10d.AllgatherOptions(), stacked, x.contiguous())
        return stacked.view(self.size, *x.shape).transpose(0, 1).flatten(1)

    def broadcast(self, x: Tensor) -> None:
        """Overwrite the contiguous `x` with rank 0's."""
        self._run("broadcast", c10d.BroadcastOptions(), [x])

    def _run(self, collective: str, options: Any, *tensors: Tensor | list[Tensor]) -> None:
        if self.backend is not None:
            options.asyncOp = False
            if (work := getattr(self.backend, collective)(*tensors, options)) is not None:
                work.wait()
