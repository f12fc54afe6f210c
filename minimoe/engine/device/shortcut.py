"""When few rows are sampled through a coarse copy of the output matrix: the same tokens, sooner."""

from torch import Tensor

from minimoe.kernels.types import CoarseWeights
from minimoe.models.decoder import Decoder

_LEAST_HEAD = 2**28  # bytes; a smaller matrix is read in less time than the shortcut's launches take
_SPARE_SHARE = 8  # the copy may take one part in so many of the memory that nothing needs


def shortcut_bytes(model: Decoder) -> int:
    """The size of the copy, or 0 for a model that has no use for one."""
    head = model.head
    if not isinstance(head, Tensor) or model.communicator or head.is_cpu:
        return 0
    return head.nbytes * 3 // 8 if head.nbytes >= _LEAST_HEAD and CoarseWeights.takes(head.shape[1]) else 0


def affordable(model: Decoder, spare: int) -> int:
    """The same, or 0 unless the `spare` bytes, beyond the cache that was asked for, hold it with ease."""
    nbytes = shortcut_bytes(model)
    return nbytes if nbytes * _SPARE_SHARE <= spare else 0
