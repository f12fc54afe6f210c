"""Where each tensor of a checkpoint lies, from the headers of its safetensors files.

The safetensors library does not tell a tensor's offset, which `Reader` needs to read a rank's part of it
on several threads, and it does not say whether a file that it refuses is cut off or something else.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from minimoe.checkpoint.files import CheckpointError, check_content, require_weights, weight_files

_MAX_HEADER = 100_000_000  # the format's own limit


class Stored(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    dtype: str  # the format's name for it, such as "BF16"
    shape: tuple[int, ...]


def _read_header(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(32)
        check_content(path, start)
        length = int.from_bytes(start[:8], "little")
        if len(start) > 8 and (length > _MAX_HEADER or start[8:9] != b"{"):
            raise CheckpointError(f"{path} is not a safetensors file")
        if size < 9 or size < 8 + length:
            raise CheckpointError(f"{path} is cut off at {size:,} bytes, in its header: download it again")
        file.seek(8)
        text = file.read(length)

    def locate(entry: dict[str, Any]) -> Stored:
        begin, end = map(int, entry["data_offsets"])
        if not 0 <= begin <= end:
            raise ValueError(entry)
        return Stored(
            path, 8 + length + begin, end - begin, str(entry["dtype"]), (*map(int, entry["shape"]),)
        )

    try:
        tensors = {name: locate(entry) for name, entry in json.loads(text).items() if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise CheckpointError(f"{path} has a damaged header: download it again") from None
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if size < needed:
        raise CheckpointError(f"{path} is cut off at {size:,} of {needed:,} bytes: download it again")
    return tensors


def read_headers(folder: Path) -> dict[str, Stored]:
    """Locate every tensor that the index lists or, with no index, that the one file holds."""
    require_weights(folder)
    tensors = {}
    for file, names in weight_files(folder).items():
        try:
            held = _read_header(folder / file)
        except OSError as error:
            raise CheckpointError(f"cannot read {folder / file}: {error.strerror}") from None
        for name in names or held:
            if name not in held:
                raise CheckpointError(f"{folder / file} lacks the tensor {name}, which the index puts there")
            tensors[name] = held[name]
    return tensors
