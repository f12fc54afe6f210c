"""Computes a common prefix once: a request is held back while another computes its next pages.

It then finds them as a plain hit. They cannot be shared within a step, since the kernels read a row's
earlier pages before they wait for the step's writes.
"""

from collections.abc import Iterable

from minimoe.engine.scheduling.cache import Cache
from minimoe.engine.scheduling.request import Request


class Sharing:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.held: dict[int, tuple[Request, Request]] = {}  # by id: a request, and the one that it waits for
        self.computing: dict[bytes, Request] = {}  # by the hash of a prefix that the request will reach

    def begin_step(self, prompting: Iterable[Request]) -> list[Request]:
        """Note the requests that are within their prompts. Return those that have waited long enough."""
        self.computing = {}
        for request in prompting:
            self.note(request, request.lease.start)
            self.note(request, request.computed)
        ready = [request for request, other in self.held.values() if _end_wait(request, other)]
        for request in ready:
            del self.held[request.id]
        return ready

    def note(self, request: Request, start: int) -> None:
        """This request computes its tokens from `start` on."""
        if digest := self._next_digest(request, start):
            self.computing[digest] = request

    def hold(self, request: Request, hit: int) -> bool:
        """Hold a request back, if that will lengthen its hit."""
        if not self.computing or request.started or hit < request.awaited:  # its last wait was in vain
            return False
        other = self.computing.get(self._next_digest(request, hit))
        if other is None or other.slot < 0:
            return False
        common = min(request.lease.common_length(other.lease), other.prompt_length)
        if request.lacks_scores:  # it takes the other's, and a token's score depends on the next token
            length = self._cache.paging.align(common - 1)
            useful = (
                other.params.prompt_logprobs == request.params.prompt_logprobs and length > request.scored
            )
        else:
            length = self._cache.paging.align(min(common, request.reusable))
            useful = length > max(hit, other.lease.published)
        if useful:
            other.lease.mark(length)
            request.awaited = length
            self.held[request.id] = request, other
        return useful

    def _next_digest(self, request: Request, start: int) -> bytes:
        end = self._cache.paging.align(start) + self._cache.paging.hit_size
        return request.lease.digest(end) if self._cache.prefix_caching and end <= len(request.tokens) else b""


def _end_wait(request: Request, other: Request) -> bool:
    """True once `other` has given what the request waits for, or has stopped short of it."""
    if not request.lacks_scores:
        if other.computed >= request.awaited:
            return True
    elif len(other.scores) > request.awaited:
        request.scores = other.scores.prefix(request.awaited + 1)
        request.scored = request.awaited
        return True
    elif other.scored >= request.awaited and not other.done:  # the scores are on their way
        return False
    if other.slot < 0:
        request.awaited = 0
    return other.slot < 0
