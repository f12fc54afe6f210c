"""Divides the cache's bytes between pages and recurrent states, and says what then fits."""

import logging
from typing import NamedTuple

from minimoe.engine.options import EngineOptions
from minimoe.engine.scheduling.cache.paging import Paging

GIB = 2**30
_log = logging.getLogger("minimoe")

_TYPICAL_LENGTH = 2048  # with requests of this many tokens, pages and states run out together
_TOKENS_A_STATE = 512  # `kv_cache_tokens` comes with a state for each so many
_FEW_STATES = 16  # and with at least these
_STATES_A_SLOT = 3  # a request's own, and a snapshot at the end of its prompt and of its answer
_LEAST_STATES = 2  # a request's own, and the snapshot that it starts from


class Capacity(NamedTuple):
    pages: int
    states: int
    slots: int  # requests that can ever run at once
    length: int  # of the longest
    shortcut: int = 0  # bytes that go to a coarse copy of the output matrix instead


def least_bytes(paging: Paging, page_bytes: int, state_bytes: int, length: int, tokens: int | None) -> int:
    """The least room that holds the `tokens` that were asked for, or else one request of `length`."""
    pages = sum(table.pages(tokens) for table in paging.tables) if tokens else paging.needed(length)
    return pages * page_bytes + _LEAST_STATES * state_bytes


def divide(
    room: int | None,
    paging: Paging,
    page_bytes: int,
    state_bytes: int,
    slots: int,
    length: int,
    options: EngineOptions,
) -> Capacity:
    """Fit `slots` requests of `length` tokens into `room` bytes, as far as they go. None is no limit."""

    def pages_for(tokens: int) -> int:
        return sum(table.pages(tokens) for table in paging.tables)

    states = _STATES_A_SLOT * slots + _FEW_STATES if state_bytes else 0  # more would be of little use
    least = _LEAST_STATES * state_bytes
    if tokens := options.kv_cache_tokens:
        pages = pages_for(tokens)
        states = min(states, max(_FEW_STATES, tokens // _TOKENS_A_STATE + 1))
        if room is not None:
            if pages * page_bytes + least > room:
                most = max(room - least, 0) // (pages_for(paging.hit_size) * page_bytes) * paging.hit_size
                raise ValueError(f"kv_cache_tokens is {tokens}, and the GPU has room for {most}")
            states = min(states, (room - pages * page_bytes) // (state_bytes or 1))
    else:
        assert room is not None
        if state_bytes:
            typical = state_bytes + paging.needed(min(length, _TYPICAL_LENGTH)) * page_bytes
            context = paging.needed(length) * page_bytes
            if options.max_model_len is None:
                context = min(context, room // 2)  # past this, the context limit gives way
            states = max(_LEAST_STATES, min(states, room // typical, (room - context) // state_bytes))
        pages = min(max(room - states * state_bytes, 0) // page_bytes, slots * pages_for(length))

    longest = paging.longest(pages, length)
    if longest < (options.max_model_len or 1):
        wanted = f"max_model_len is {length}, and " if options.max_model_len else ""
        raise ValueError(
            f"{wanted}the KV cache holds a request of at most {longest} tokens: "
            "give it more with kv_cache_tokens or gpu_memory_utilization"
        )
    slots = min(slots, pages // len(paging.tables), states - 1 if states else slots)

    held = pages * paging.hit_size // pages_for(paging.hit_size)
    _log.info(f"KV cache: {pages * page_bytes / GIB:.2f} GiB, for {held:,} tokens in every layer")
    if states:
        _log.info(
            f"Recurrent states: {states * state_bytes / GIB:.2f} GiB, for {states:,} requests or snapshots"
        )
    if longest < length:
        _log.info(f"Lowered the context limit from {length:,} to {longest:,} tokens, to fit the cache")
    lengths = sorted({min(tokens, longest) for tokens in (_TOKENS_A_STATE, 4 * _TYPICAL_LENGTH, longest)})
    fits = [f"{min(slots, pages // paging.needed(n, chunk=1)):,} of {n:,} tokens" for n in lengths]
    _log.info(f"Requests that fit at once: {', or '.join(fits)}")
    return Capacity(pages, states, slots, longest)
