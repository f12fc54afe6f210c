"""The whole engine on the CPU, with the padding and the overlap that it has on a GPU."""

import json
import logging
import random
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from minimoe.engine.device import choice, sampler
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling import rules
from tests.checkpoints import load_reference, reference_logprobs, write_checkpoint
from tests.engine.accuracy import check_accuracy
from tests.engine.drive import assert_same, check_nan, run, start

EXACT = {"dtype": "float32", "kv_cache_tokens": 2048}
MODELS = {
    "windows": ("gpt_oss", {"num_hidden_layers": 4, "quantization_config": None}),
    "uneven groups": ("gpt_oss", {"num_hidden_layers": 3, "quantization_config": None}),
    "latent": ("deepseek_v2", {}),
}
PROMPT = list(range(40, 75))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss")


@pytest.fixture(scope="module")
def engine(folder):
    return start(folder, **EXACT)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module", params=MODELS)
def alone(request, tmp_path_factory):
    """A checkpoint, requests of every kind, and what each gets from an engine that has nothing else."""
    family, changes = MODELS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), family, **changes)
    draw = random.Random(0)
    shared = draw.choices(range(500), k=48)
    kinds = [
        {"temperature": 0.0},
        {"top_p": 0.9, "logprobs": 3},
        {"top_k": 20, "min_p": 0.02, "prompt_logprobs": 2},
        {"temperature": 0.5, "repetition_penalty": 1.5, "frequency_penalty": 1.0, "logprobs": 0},
    ]
    prompts = [shared[:cut] + draw.choices(range(500), k=n) for cut in (0, 48) for n in (1, 16, 9, 30)]
    requests = [(p, SamplingParams(max_tokens=26 - i, seed=i, **kinds[i % 4])) for i, p in enumerate(prompts)]
    requests.append((shared, SamplingParams(max_tokens=5, seed=0)))  # fills its pages exactly
    engine = Engine(str(folder), EngineOptions(device="cpu", enable_prefix_caching=False, **EXACT))
    return folder, requests, [run(engine, [request])[0] for request in requests]


def test_batched_and_then_cached_requests_get_what_they_get_alone(alone):
    folder, requests, expected = alone
    engine = start(folder, **EXACT)
    assert_same(run(engine, requests), expected)
    again = run(engine, requests)
    assert_same(again, expected)
    assert [answer.cached for answer in again] == [0, 0, 0, 16, 48, 48, 0, 64, 32]


def test_chunked_requests_get_what_they_get_alone(alone):
    folder, requests, expected = alone
    engine = start(folder, max_num_batched_tokens=13, max_num_seqs=5, **EXACT)
    assert_same(run(engine, requests, staggered=True), expected)


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_get_what_they_get_alone(alone, caching):
    folder, requests, expected = alone
    engine = start(folder, dtype="float32", kv_cache_tokens=112, enable_prefix_caching=caching)
    assert_same(run(engine, requests), expected)
    assert engine.stats().preemptions > 0 and engine.stats().pages_used == 0


def test_logits_in_slices_change_nothing(alone, monkeypatch):
    folder, requests, expected = alone
    monkeypatch.setattr(sampler, "SLICE", 3)
    assert_same(run(start(folder, **EXACT), requests), expected)


def test_bf16_is_within_the_bound_that_holds_on_the_gpu(folder):
    check_accuracy(folder, "cpu", long=600)


def test_logprobs_are_those_of_transformers_whatever_the_sampling(engine, reference):
    params = SamplingParams(
        temperature=2.0, presence_penalty=2, logit_bias={7: 9}, logprobs=4, prompt_logprobs=4
    )
    (answer,) = run(engine, [(PROMPT, replace(params, seed=0))])
    ids = PROMPT + answer.tokens
    expected = reference_logprobs(reference, ids)[:-1]
    assert answer.prompt_logprobs[0] is None
    for entry, token, row in zip(
        answer.prompt_logprobs[1:] + answer.logprobs, ids[1:], expected, strict=True
    ):
        assert (entry.token_id, entry.rank) == (token, 1 + (row > row[token]).sum())
        assert entry.top_ids == row.topk(4).indices.tolist()
        assert [entry.logprob, *entry.top_logprobs] == pytest.approx(row[[token, *entry.top_ids]], abs=1e-4)


def test_penalties_and_bias_follow_their_formulas(engine, reference):
    bias = {3: 12.0, 41: 14.0, 5: -100.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
    (answer,) = run(
        engine, [(PROMPT, SamplingParams(temperature=0, max_tokens=40, logit_bias=bias, **penalties))]
    )
    with torch.inference_mode():
        rows = reference(torch.tensor([PROMPT + answer.tokens])).logits[0, len(PROMPT) - 1 :].numpy()
    for done, token in enumerate(answer.tokens):
        logits, counts = rows[done], Counter(answer.tokens[:done])
        for seen in {*PROMPT, *counts}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
        for seen, count in counts.items():
            logits[seen] -= 0.7 + 0.4 * count
        logits[list(bias)] += list(bias.values())
        assert token == logits.argmax()
    assert 1 < answer.tokens.count(41) < 30


@pytest.mark.parametrize("tiny", [{"temperature": 1e-30}, {"top_p": 1e-60}, {"top_k": 1}, {"min_p": 1.0}])
def test_the_narrowest_sampling_is_greedy(engine, tiny):
    greedy, narrow = run(engine, [(PROMPT, SamplingParams(**p)) for p in ({"temperature": 0}, tiny)])
    assert narrow.tokens == greedy.tokens


def test_a_seed_repeats_and_choices_differ(engine):
    def tokens(seed, choice):
        params = SamplingParams(seed=seed, temperature=2.0, top_k=2**40)
        return tuple(run(engine, [(PROMPT, params)], choice=choice)[0].tokens)

    assert tokens(-1, 1) == tokens(-1, 1)
    assert len({tokens(-1, 0), tokens(-1, 1), tokens(0, 0), tokens(None, 0), tokens(None, 0)}) == 5


def test_any_end_token_stops_unless_ignored_or_too_early(tmp_path):
    write_checkpoint(tmp_path, "gpt_oss", eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    cases = [{"logit_bias": {end: 100}} for end in (7, 8, 9)]
    cases += [cases[0] | more for more in ({"ignore_eos": True}, {"min_tokens": 3})]
    cases.append({"logit_bias": {4: 100}, "stop_token_ids": [4], "ignore_eos": True})
    answers = run(
        start(tmp_path, **EXACT), [(PROMPT, SamplingParams(max_tokens=5, **case)) for case in cases]
    )
    assert [(len(answer.tokens), answer.tokens[-1], answer.finish_reason) for answer in answers] == [
        (1, 7, "stop"),
        (1, 8, "stop"),
        (1, 9, "stop"),
        (5, 7, "length"),
        (4, 7, "stop"),
        (1, 4, "stop"),
    ]


class Script:
    """Forces its tokens one by one, where None leaves the choice free."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def fill_mask(self, out):
        if self.tokens[0] is not None:
            out[:] = np.packbits(np.arange(32 * len(out)) == self.tokens[0], bitorder="little").view(np.int32)
        return self.tokens[0] is not None

    def advance(self, token):
        del self.tokens[0]

    @property
    def finished(self):
        return not self.tokens


def test_a_constraint_masks_its_own_row_and_ends_its_request(engine):
    scripts, tokens = [Script([None] * 6), Script([31, 514, None, 0]), None], [[], [], []]
    for number, script in enumerate(scripts):
        engine.add(number, PROMPT, SamplingParams(temperature=0, max_tokens=6), constraint=script)
    while engine.busy:
        for output in engine.step():
            tokens[output.request_id] += output.token_ids
    assert tokens[0] == tokens[2]
    assert tokens[1] == [31, 514, tokens[1][2], 0]


@pytest.mark.parametrize("min_tokens", [0, 3])
def test_a_long_bias_gives_what_a_short_one_gives(engine, min_tokens, monkeypatch):
    bias = {token: -100.0 for token in range(100, 500)} | {7: 50.0, 41: 5.0}
    params = SamplingParams(
        seed=0, logit_bias=bias, stop_token_ids=[7], min_tokens=min_tokens, presence_penalty=1
    )
    plain = SamplingParams(seed=0)
    long = run(engine, [(PROMPT, params), (PROMPT, plain), (PROMPT[1:], params)])
    monkeypatch.setattr(rules, "_OWN_ENTRIES", 1000)
    short = run(engine, [(PROMPT, replace(params)), (PROMPT, plain), (PROMPT[1:], replace(params))])
    assert [answer.tokens for answer in long] == [answer.tokens for answer in short]
    assert long[0].tokens.index(7) == min_tokens


def test_allowed_tokens_and_bad_words_combine_with_each_other_and_a_constraint(engine):
    params = SamplingParams(
        max_tokens=6,
        temperature=0,
        logit_bias={31: 90, 63: 60, 5: 30, 9: 100},
        allowed_token_ids=[5, 9, 31, 63],
        bad_words_token_ids=[[9], [31, 31], [31, 63, 31], [31, 63, 63]],
    )
    assert run(engine, [(PROMPT, params)])[0].tokens == [31, 63, 5] * 2
    assert run(engine, [(PROMPT, params)], constraint=Script([5, None, 5]))[0].tokens == [5, 31, 5]
    assert run(engine, [(PROMPT, params)], constraint=Script([6]))[0].finish_reason == "error"


def test_the_engines_seed_repeats_a_run(folder):
    def tokens(seed):
        answers = run(start(folder, seed=seed, **EXACT), [(PROMPT, SamplingParams(max_tokens=8))] * 2)
        return [answer.tokens for answer in answers]

    first = tokens(1)
    assert first == tokens(1) != tokens(2) and first[0] != first[1]


def test_nan_logits_fail_their_request_alone(folder):
    check_nan(start(folder, **EXACT))


def test_a_card_that_torch_cannot_use_is_explained(monkeypatch, caplog):
    monkeypatch.setattr(choice, "_has_card", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choice.choose_device(EngineOptions()).type == "cpu" and "built without CUDA" in caplog.text

    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    with pytest.raises(ValueError, match=r"CUDA 13\.0.*too old"):
        choice.choose_device(EngineOptions(device="cuda"))


def test_overrides_reach_the_model_and_the_end_tokens(folder):
    engine = start(folder, hf_overrides={"eos_token_id": 77, "sliding_window": 24}, **EXACT)
    assert 77 in engine.limits.eos_token_ids and engine._scheduler.cache.paging.tables[0].window == 24


def test_the_first_step_on_the_cpu_returns_the_first_token(folder):
    engine = Engine(str(folder), EngineOptions(device="cpu", kv_cache_tokens=64))
    engine.add(0, PROMPT, SamplingParams())
    assert len(engine.step()) == 1


def test_a_small_cache_lowers_the_context_limit_to_what_runs(folder, caplog):
    with caplog.at_level(logging.INFO, "minimoe"):
        engine = start(folder, kv_cache_tokens=128, max_num_batched_tokens=16)
    assert engine.limits.max_model_len == 192  # the window's layers need only 4 of their 8 pages
    assert "from 4,096 to 192" in caplog.text
    (answer,) = run(engine, [([1] * 170, SamplingParams(max_tokens=None))])
    assert len(answer.tokens) == 22


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 5000}, "4096 positions"),
        ({"max_model_len": 100, "kv_cache_tokens": 64}, "at most 64 tokens"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(folder, options, message):
    with pytest.raises(ValueError, match=message):
        start(folder, **options)


def test_closing_or_dropping_an_engine_frees_its_cache(folder):
    closed, dropped = start(folder, **EXACT), start(folder, **EXACT)
    caches = [weakref.ref(engine._loop.runner.caches[0]) for engine in (closed, dropped)]
    closed.close()
    closed.close()
    del dropped
    assert [cache() for cache in caches] == [None, None]
    with pytest.raises(RuntimeError, match="closed"):
        closed.add(0, PROMPT, SamplingParams())
