"""No client stalls another, and a client alone has whole steps."""

import random

import pytest

from minimoe.engine.params import SamplingParams
from tests.engine.fake_runner import VOCAB, FakeEngine

ONE = SamplingParams(max_tokens=1)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def start(**more):
    return FakeEngine(**{"pages": 400, "budget": 64, "small": 8, "overlap": False} | more)


def steps_until(engine, request_id):
    return next(n for n in range(1, 500) if any(o.request_id == request_id for o in engine.step()))


@pytest.mark.parametrize(("client", "largest"), [("stream", 64), ("other", 8)])
def test_chunks_are_small_only_beside_another_clients_stream(client, largest):
    engine = start()
    engine.add(0, [1], SamplingParams(max_tokens=40), client="stream")
    engine.step()
    engine.add(1, text(0, 150), ONE, client=client)
    engine.drain()
    assert max(sum(step.counts) for step in engine.runner.steps) == largest


def test_a_short_request_passes_a_long_prompt():
    engine = start()
    engine.add(0, text(0, 190), ONE, client="long")
    engine.step()
    engine.add(1, text(1, 5), ONE, client="short")
    assert steps_until(engine, 1) == 1


def test_a_long_prompt_that_is_cached_counts_as_short():
    engine = start()
    engine.ask(text(1, 180))
    engine.add(0, text(0, 170), ONE, client="long")
    engine.step()
    engine.add(1, text(1, 185), ONE, client="agent")
    assert steps_until(engine, 1) == 1


@pytest.mark.parametrize("length", [5, 50])
def test_a_request_passes_another_clients_list(length):
    engine = start(slots=4)
    for number in range(200):
        engine.add(number, text(number, 20), SamplingParams(max_tokens=3), client="list")
    for _ in range(30):
        engine.step()
    engine.add(-1, text(-1, length), ONE, client="short")
    assert steps_until(engine, -1) <= 4 + length // 2


@pytest.mark.parametrize("limit", [{"slots": 8}, {"slots": 64, "pages": 60}])
def test_a_list_that_fills_the_engine_makes_room_for_another_client(limit):
    engine = start(**limit)
    for number in range(100):
        engine.add(number, text(number, 10), SamplingParams(max_tokens=60), client="list")
    for _ in range(5):
        engine.step()
    engine.add(-1, text(-1, 14), ONE, client="short")
    assert steps_until(engine, -1) <= 20  # none of the list ends within 50


def test_a_flood_of_short_requests_does_not_starve_a_long_one():
    engine = start(slots=64)
    long = engine.add(-1, text(-1, 150), ONE, client="long")
    for number in range(1500):
        engine.add(number, text(number, 8), ONE, client=number)
        if number % 8 == 7:  # they alone would fill every step
            engine.step()
    assert long.done
