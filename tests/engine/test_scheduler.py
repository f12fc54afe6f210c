import random
from collections import defaultdict

import pytest

from minimoe.engine.outputs import Stats
from minimoe.engine.params import SamplingParams
from tests.engine.fake_runner import PAGE, VOCAB, Drafts, FakeEngine, expected

WINDOWS = [(None,), (6, None), (None, 1, 9), (8,)]


def play(seed, drafts=None):
    """Run random traffic through a tiny engine, check every request, and return the engine's totals."""
    draw = random.Random(seed)
    windows = draw.choice(WINDOWS)
    engine = FakeEngine(
        pages=draw.randint(4, draw.choice([16, 16, 60])) * len(windows),
        windows=windows,
        spans=draw.choices([1, 1, 1, 2], k=3),
        states=(states := draw.choice([0, 0, 0, 2, 6, 40])),
        small=draw.choice([2, 8, 64]),
        budget=(budget := draw.choice([1, 3, 8, 21, 64])),
        slots=min(budget, draw.choice([1, 3, 8])),
        caching=draw.random() < 0.8,
        overlap=draw.random() < 0.8,
        drafts=drafts,
    )
    limit = min(engine.limits.max_model_len, 70)
    texts = [draw.choices(range(VOCAB), k=limit) for _ in range(2)]
    rate, recurrent = draw.choice([0.3, 0.3, 0.9]), bool(states)
    wanted, outputs, aborted = {}, defaultdict(list), set()
    for _ in range(20_000):
        while len(wanted) < 20 and draw.random() < rate:
            length = draw.randint(1, draw.choice([limit // 4, limit - 1]))
            prompt = (draw.choice(texts)[: draw.randint(0, length)] + draw.choices(range(VOCAB), k=length))[
                :length
            ]
            params = SamplingParams(
                max_tokens=draw.choice([0, 1, draw.randint(1, limit - length), limit - length]),
                stop_token_ids=draw.choice([[], [0, 1]]),
                prompt_logprobs=draw.choice([None, None, 0]),
                seed=len(wanted),
            )
            request = engine.add(len(wanted), prompt, params, client=draw.randrange(3))
            tokens, states = expected(prompt, params.max_tokens, windows, request.seed, recurrent)
            stop = next((i + 1 for i, token in enumerate(tokens) if token in params.stop_token_ids), None)
            wanted[request.id] = prompt, params, tokens[:stop], "stop" if stop else "length", states
            if drafts:
                drafts.texts[request.seed] = prompt + tokens
            texts.append((prompt + tokens + texts[0])[:limit])
        if wanted and draw.random() < 0.04:
            aborted.add(victim := draw.choice(list(wanted)))
            engine.scheduler.abort(victim)
        for output in engine.step():
            assert output.request_id not in aborted
            outputs[output.request_id].append(output)
        if len(wanted) == 20 and not engine.scheduler.busy:
            break

    for request_id, (prompt, params, tokens, reason, states) in wanted.items():
        own = outputs[request_id]
        got = [token for output in own for token in output.token_ids]
        if request_id in aborted:
            assert got == tokens[: len(got)]
            continue
        assert got == tokens
        assert [output.finish_reason for output in own] == [None] * (len(own) - 1) + [reason]
        assert all(output.prompt_logprobs is None for output in own[1:])
        if params.prompt_logprobs is not None:
            first, *rest = own[0].prompt_logprobs
            assert first is None
            assert [entry[:2] for entry in rest] == list(zip(prompt[1:], states, strict=False))
    assert all(0 < sum(step.counts) <= budget for step in engine.runner.steps)
    stats = engine.scheduler.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)
    for pool in engine.cache._pools:
        assert pool.free == pool.total and not any(pool.holders)
    return stats, recurrent


def test_under_random_traffic_each_request_gets_its_own_tokens_and_every_page_comes_back():
    totals = [play(seed) for seed in range(250)]
    for kind in (False, True):
        assert sum(stats.preemptions for stats, recurrent in totals if recurrent == kind) > 30
        assert sum(stats.cached_tokens for stats, recurrent in totals if recurrent == kind) > (
            500 if kind else 1000
        )


@pytest.mark.parametrize("on_device", [False, True])
def test_the_same_holds_with_drafts_that_are_often_right_and_often_wrong(on_device):
    totals = [play(seed, Drafts(on_device, 0.3, seed)) for seed in range(on_device, 60, 2)]
    assert sum(stats.preemptions for stats, _ in totals) > 10
    for kind in (False, True):
        sums = Stats(
            *map(sum, zip(*(stats for stats, recurrent in totals if recurrent == kind), strict=True))
        )
        assert 0.3 < sums.accepted_tokens / sums.draft_tokens < 0.7 and sums.draft_tokens > 500
        assert sums.cached_tokens


def test_prefill_chunks_share_steps_with_decoding():
    engine = FakeEngine(budget=8)
    engine.add(0, [1, 2], SamplingParams(max_tokens=4))
    engine.add(1, list(range(22)), SamplingParams(max_tokens=2))
    engine.drain()
    assert [step.counts for step in engine.runner.steps] == [[2, 6], [1, 7], [1, 7], [1, 2], [1]]


@pytest.mark.parametrize(("max_tokens", "steps"), [(0, 1), (1, 1), (5, 5)])
def test_no_step_runs_past_max_tokens(max_tokens, steps):
    engine = FakeEngine()
    engine.add(0, [1, 2, 3], SamplingParams(max_tokens=max_tokens))
    engine.drain()
    assert len(engine.runner.steps) == steps


def test_without_max_tokens_a_request_fills_the_context():
    engine = FakeEngine(pages=5)
    engine.add(0, [1, 2, 3], SamplingParams(max_tokens=None))
    assert len(engine.drain()) == 5 * PAGE - 3


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize(("shared", "cached"), [(3, 0), (39, 36), (40, 40), (48, 44)])
def test_a_hit_reaches_the_last_shared_page_but_never_the_last_token(windows, shared, cached):
    engine, prompt = FakeEngine(windows=windows), list(range(48))
    engine.add(0, prompt, SamplingParams(max_tokens=1))
    engine.drain()
    engine.add(1, prompt[:shared] + [49] * (48 - shared), SamplingParams(max_tokens=1))
    assert engine.drain()[0].num_cached_tokens == cached


def test_pages_behind_a_window_are_freed():
    engine = FakeEngine(pages=60, windows=(None, 8))
    assert engine.limits.max_model_len == 200  # 50 pages in one table, and a few in the other
    engine.add(0, [1] * 100, SamplingParams(max_tokens=100))
    assert len(engine.drain()) == 100


def test_eviction_takes_a_continuation_before_its_prefix():
    engine, prompt = FakeEngine(pages=10), list(range(33))
    for request_id, tokens in enumerate([prompt, [7] * 20, prompt]):
        engine.add(request_id, tokens, SamplingParams(max_tokens=1))
        (output,) = engine.drain()
    assert output.num_cached_tokens == 5 * PAGE


class Failing:
    finished = False

    def __init__(self, method):
        self.fill_mask = self.advance = lambda _: False
        setattr(self, method, lambda _: 1 / 0)


@pytest.mark.parametrize("method", ["fill_mask", "advance"])
def test_a_failing_constraint_ends_its_own_request_only(method):
    engine = FakeEngine()
    engine.add(0, [1], SamplingParams(max_tokens=3), Failing(method))
    engine.add(1, [1], SamplingParams(max_tokens=3))
    failed, *others = engine.drain()
    assert (failed.request_id, failed.finish_reason) == (0, "error") and "division" in failed.error
    assert [output.request_id for output in others] == [1, 1, 1]


def test_an_interrupted_step_fails_its_requests_and_leaves_the_engine_usable(monkeypatch):
    engine, prompt = FakeEngine(), list(range(12))
    engine.add(0, prompt, SamplingParams())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "forward", lambda step: 1 / 0)
        engine.step()
    assert [output.finish_reason for output in engine.drain()] == ["error"]
    request = engine.add(1, prompt, SamplingParams(max_tokens=3))
    assert [output.token_ids[0] for output in engine.drain()] == expected(prompt, 3, [None], request.seed)[0]


def test_a_request_id_in_use_is_refused():
    engine = FakeEngine()
    engine.add(0, [1], SamplingParams())
    with pytest.raises(ValueError, match="in use"):
        engine.add(0, [1], SamplingParams())


@pytest.mark.parametrize("states", [0, 8])
def test_nan_fails_its_own_request_and_its_pages_are_forgotten(states):
    engine, prompt = FakeEngine(windows=(None, 8), states=states, budget=64), [*range(24), 49]
    engine.runner.poison = 49
    engine.add(0, prompt, SamplingParams(max_tokens=3))
    other = engine.add(1, [30] * 20, SamplingParams(max_tokens=3, seed=1))
    failed, *others = engine.drain()
    assert (failed.request_id, failed.finish_reason) == (0, "error") and "NaN" in failed.error
    assert [o.token_ids[0] for o in others] == expected([30] * 20, 3, (None, 8), other.seed, bool(states))[0]
    engine.runner.poison = None
    assert [engine.ask(tokens).num_cached_tokens for tokens in (prompt, [30] * 20)] == [
        0,
        8 if states else 16,
    ]


def test_sequences_share_their_prompt_and_rules_until_they_run():
    engine, prompt, params = FakeEngine(), [1, 2, 3], SamplingParams(logit_bias={4: 1.0}, max_tokens=2)
    first, second = (engine.add(number, prompt, params) for number in range(2))
    assert first.tokens is second.tokens and first.rules is second.rules and first.penalties is None
    prompt.append(4)
    assert list(engine.add(2, prompt, params).tokens) == [1, 2, 3, 4]
    outputs = engine.drain()
    assert len(first.tokens) == len(second.tokens) == 5
    assert [output.queue_seconds > 0 for output in outputs] == [True] * 3 + [False] * 3
