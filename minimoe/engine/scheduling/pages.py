"""The KV cache's bookkeeping: who holds which page, and which pages hold known prefixes."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256


@dataclass(frozen=True)
class Paging:
    """How many pages a request takes. The context limit and admission both come from `needed`."""

    page_size: int
    windows: Sequence[int | None]  # one for each table of layers
    budget: int  # the most tokens in one step

    def needed(self, length: int) -> int:
        """The most pages that one request holds on its way to `length` tokens."""
        size = self.page_size
        whole, chunk = -(-length // size), max(self.budget, size)
        return sum(whole if w is None else min(whole, -(-(w - 1 + chunk) // size) + 1) for w in self.windows)

    def longest(self, pages: int, limit: int) -> int:
        """The longest request, up to `limit` tokens, that fits `pages`."""
        return bisect_right(range(1, limit + 1), pages, key=self.needed)

    def first_seen(self, table: int, position: int) -> int:
        """The first page that a token at `position` attends to."""
        window = self.windows[table]
        return 0 if window is None else max(0, position - window + 1) // self.page_size


@dataclass(slots=True)
class Lease:
    """One request's pages. In table g it holds `pages[g]`, which cover its pages up to `end`."""

    pages: list[list[int]] = field(default_factory=list)
    end: int = 0
    published: int = 0  # pages before this one have been offered to the prefix index
    hashes: list[bytes] = field(default_factory=list)  # of the tokens up to each page's end


class PagePool:
    """Equal pages, shared by reference count. A free page stays findable until it is used again."""

    def __init__(self, total: int, paging: Paging, prefix_caching: bool) -> None:
        self.total, self.paging, self._caching = total, paging, prefix_caching
        self._tags = [table.to_bytes(2) for table in range(len(paging.windows))]
        self.clear()

    def clear(self) -> None:
        """Forget every lease and prefix."""
        self._holders = [0] * self.total
        self._blank = list(range(self.total - 1, -1, -1))  # free, and holding nothing of use
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and findable, oldest first
        self._index: dict[bytes, int] = {}
        self._keys: list[bytes] = [b""] * self.total

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def open(self, lease: Lease, tokens: "array[int]", reusable: int, spare: int) -> bool:
        """Start a lease on the longest cached prefix within the first `reusable` tokens.

        Fails, and takes nothing, unless all of `tokens` would then fit with `spare` pages left.
        """
        end = self._longest_hit(lease, tokens, reusable // self.paging.page_size) if self._caching else 0
        hits = [
            [self._index[digest + tag] for digest in lease.hashes[self._first(table, end) : end]]
            for table, tag in enumerate(self._tags)
        ]
        holders = self._holders
        shared = sum(holders[page] > 0 for pages in hits for page in pages)
        if self.paging.needed(len(tokens)) - shared + spare > self.free:
            return False
        for pages in hits:
            for page in pages:
                if not holders[page]:
                    del self._idle[page]
                holders[page] += 1
        lease.pages, lease.end, lease.published = hits, end, end
        return True

    def grow(self, lease: Lease, count: int) -> bool:
        """Add `count` pages to every table, or fail and take nothing."""
        if count * len(lease.pages) > self.free:
            return False
        blank, holders = self._blank, self._holders
        for pages in lease.pages:
            for _ in range(count):
                page = blank.pop() if blank else self._evict()
                holders[page] = 1
                pages.append(page)
        lease.end += count
        return True

    def advance(self, lease: Lease, tokens: "array[int]", computed: int) -> None:
        """Make the pages that `computed` tokens fill findable, and free those behind a window."""
        full = computed // self.paging.page_size
        if self._caching and full > lease.published:
            self._hash(lease, tokens, full)
            for pages, tag in zip(lease.pages, self._tags, strict=True):
                for number in range(lease.published, full):
                    key, page = lease.hashes[number] + tag, pages[number - lease.end]
                    if self._index.setdefault(key, page) == page:
                        self._keys[page] = key
            lease.published = full
        for table, pages in enumerate(lease.pages):
            if behind := len(pages) - (lease.end - self.paging.first_seen(table, computed)):
                self._drop(pages[:behind])
                del pages[:behind]

    def close(self, lease: Lease) -> None:
        for pages in reversed(lease.pages):
            self._drop(pages[::-1])  # so that a prefix outlives its continuation
        lease.pages, lease.end = [], 0

    def _longest_hit(self, lease: Lease, tokens: "array[int]", limit: int) -> int:
        """The last page boundary up to `limit` at which each table still has what its window needs."""
        index, hashes, end = self._index, lease.hashes, limit
        for tag, window in zip(self._tags, self.paging.windows, strict=True):
            if window is not None:
                continue
            for number in range(end):
                if number == len(hashes):  # in growing batches, so that a miss costs one hash
                    self._hash(lease, tokens, min(end, 2 * number + 1))
                if hashes[number] + tag not in index:
                    end = number
                    break
        self._hash(lease, tokens, end)
        while gaps := [
            number
            for table, tag in enumerate(self._tags)
            if self.paging.windows[table] is not None
            for number in range(self._first(table, end), end)
            if hashes[number] + tag not in index
        ]:
            end = min(gaps)
        return end

    def _first(self, table: int, end: int) -> int:
        return self.paging.first_seen(table, end * self.paging.page_size)

    def _hash(self, lease: Lease, tokens: "array[int]", end: int) -> None:
        size, hashes = self.paging.page_size, lease.hashes
        digest = hashes[-1] if hashes else b""
        for start in range(len(hashes) * size, end * size, size):
            digest = sha256(digest + tokens[start : start + size].tobytes()).digest()
            hashes.append(digest)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._index[self._keys[page]]
        self._keys[page] = b""
        return page

    def _drop(self, pages: list[int]) -> None:
        holders = self._holders
        for page in pages:
            holders[page] -= 1
            if holders[page]:
                continue
            if self._keys[page]:
                self._idle[page] = None
            else:
                self._blank.append(page)
