"""How real models' caches divide an H100's memory."""

import logging
import math

import pytest
import torch

from minimoe.engine.capacity import divide
from minimoe.engine.device.layout import CacheLayout
from minimoe.engine.options import EngineOptions
from minimoe.engine.scheduling.cache.paging import Paging
from minimoe.models.batch import CacheSpec, StateSpec

QWEN = ([StateSpec(548_864)] * 3 + [CacheSpec((2, 2, 16, 256), None)]) * 10
GEMMA = ([CacheSpec((2, 8, 16, 256), 1024)] * 5 + [CacheSpec((2, 2, 16, 512), None)]) * 5


def fit(specs, gigabytes, **options):
    layout = CacheLayout(specs, torch.bfloat16, "meta")
    paging, room = Paging(layout.tables, 16384, 64 if layout.state_bytes else None), int(gigabytes * 1e9)
    options = EngineOptions(**options)
    capacity = divide(
        room, paging, layout.page_bytes, layout.state_bytes, 1792, options.max_model_len or 262_144, options
    )
    caches = layout.allocate(capacity.pages, capacity.states)
    assert all(cache.is_contiguous() for cache in caches)
    taken = sum({cache.untyped_storage(): cache.untyped_storage().nbytes() for cache in caches}.values())
    assert taken <= room and (options.kv_cache_tokens or taken > 0.999 * room)
    return capacity, paging, layout


def test_qwen_in_fp8_runs_256_requests_and_its_whole_context(caplog):
    with caplog.at_level(logging.INFO, "minimoe"):
        capacity, paging, _ = fit(QWEN, 32)
    assert 256 <= capacity.slots < capacity.states and capacity.length == 262_144
    assert capacity.pages >= 256 * paging.needed(512)
    assert "Recurrent states: 18.1" in caplog.text and f"{capacity.slots} of 512 tokens" in caplog.text


def test_in_little_room_the_context_gives_way_unless_it_was_asked_for():
    capacity, *_ = fit(QWEN, 3)
    assert capacity.slots > 16 and 65_536 < capacity.length < 262_144
    capacity, *_ = fit(QWEN, 3, max_model_len=131_072)
    assert (capacity.slots, capacity.length) == (3, 131_072)
    with pytest.raises(ValueError, match="max_model_len is 200000"):
        fit(QWEN, 3, max_model_len=200_000)
    with pytest.raises(ValueError, match="at most 0 tokens"):
        fit(QWEN, 0.1)


def test_a_cache_that_is_given_in_tokens_brings_the_states_that_fit():
    assert [fit(QWEN, room, kv_cache_tokens=65_536)[0].states for room in (32, 2)] == [129, 9]
    with pytest.raises(ValueError, match="kv_cache_tokens"):
        fit(QWEN, 1, kv_cache_tokens=65_536)


@pytest.mark.parametrize("length", [512, 32_768])
def test_gemmas_unequal_pages_waste_nothing(length):
    capacity, paging, layout = fit(GEMMA, 24)
    exact = (25 * 128 * min(length, 1024 + 16) + 5 * 64 * length) * 1024 // 16
    assert paging.needed(length, chunk=1) * layout.page_bytes == pytest.approx(exact, rel=0.01)
    assert capacity.length == 262_144


def test_pages_of_any_two_sizes_stay_within_their_own_bytes():
    for sizes in ((a, b) for a in range(1, 14) for b in range(1, a)):
        layout = CacheLayout([CacheSpec((size,), None) for size in sizes], torch.uint8, "meta")
        for size, table, stride, cache in zip(
            sizes, layout.tables, layout.strides, layout.allocate(20, 0), strict=True
        ):
            for page in range(20):
                end = math.ceil(page * stride) + table.page_size // 16
                assert table.page_size and end <= len(cache) and end * size <= (page + 1) * layout.page_bytes
