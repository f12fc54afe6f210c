"""One request's part of the cache, and the hashes by which others can find it."""

from array import array
from bisect import insort
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

_KEY_HASHES = (16, 64, 256, 1024, 4096)  # a prefix of fewer pages is hardly worth reading once


@dataclass(slots=True)
class Lease:
    tokens: "array[int]"
    salt: bytes
    hash_size: int
    hashes: list[bytes] = field(default_factory=list)  # of the tokens up to each multiple of `hash_size`
    landmarks: list[int] = field(default_factory=list)  # lengths at which a later hit is likely, ascending

    pages: list[list[int]] = field(default_factory=list)  # in each table
    first: list[int] = field(default_factory=list)  # in each table, the pages before this one are let go
    start: int = 0  # tokens that it found in the cache
    published: int = 0  # tokens that it has offered to others

    state: int = -1  # its own recurrent state
    source: int = -1  # what its next step starts from: `state`, or the snapshot of a hit
    saving: list[tuple[int, int]] = field(default_factory=list)  # this step's snapshots: length and state
    latest: bytes = b""  # the hash of its last snapshot that is at no landmark

    def digest(self, length: int) -> bytes:
        """The hash of the first `length` tokens, a positive multiple of `hash_size`."""
        size = self.hash_size
        hashes = self.hashes
        digest = hashes[-1] if hashes else self.salt
        new = self.tokens[len(hashes) * size : length].tobytes()
        run = size * self.tokens.itemsize
        for start in range(0, len(new), run):
            digest = sha256(digest + new[start : start + run]).digest()
            hashes.append(digest)
        return hashes[length // size - 1]

    def digests(self, page_size: int, first: int, end: int) -> list[bytes]:
        """The hash up to the end of each of these pages."""
        if end * page_size > len(self.hashes) * self.hash_size:
            self.digest(end * page_size)
        span = page_size // self.hash_size
        return self.hashes[(first + 1) * span - 1 : end * span : span]

    def borrow_hashes(self, other: "Lease") -> None:
        """Take the hashes of a common prefix: comparing tokens is far cheaper than hashing them."""
        if len(other.hashes) > max(len(self.hashes), 1) and other.hashes[0] == self.digest(self.hash_size):
            self.hashes += other.hashes[len(self.hashes) : self.common_length(other) // self.hash_size]

    def common_length(self, other: "Lease") -> int:
        length = min(len(self.tokens), len(other.tokens))
        differs = np.frombuffer(self.tokens, np.uint32, length) != np.frombuffer(
            other.tokens, np.uint32, length
        )
        return int(differs.argmax()) if differs.any() else length

    def prefix_key(self) -> bytes:
        """Sorting by this puts leases with a long common prefix side by side."""
        return b"".join(self.hashes[count - 1][:4] for count in _KEY_HASHES if count <= len(self.hashes))

    def mark(self, length: int) -> None:
        if length and length not in self.landmarks:
            insort(self.landmarks, length)
