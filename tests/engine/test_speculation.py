"""Drafts change no answer. The small models' drafts are often right and often wrong."""

import itertools
import random
from array import array
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from minimoe import LLM
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.engine.speculation.drafters import Lookup
from minimoe.engine.speculation.payoff import Costs
from minimoe.engine.speculative_config import parse_speculation
from tests.checkpoints import write_checkpoint
from tests.engine.drive import assert_same, check_nan, run, runner_of, start
from tests.engine.fake_runner import Drafts, FakeEngine, expected
from tests.engine.speculating import always_draft, guessable_checkpoint

CASES = {
    "mtp, states": ("qwen3_5_moe_text", "mtp", {}),
    "mtp, latent, fp8": ("deepseek_v3", "mtp", {"fp8": True}),
    "ngram, windows, mxfp4": ("gpt_oss", "ngram", {"vocab_size": 8}),
}


def requests():
    draw = random.Random(0)
    prompt = draw.choices(range(8), k=50)
    few = {"logit_bias": dict.fromkeys(range(3), 9.0)}  # so that the text repeats itself
    settings = [
        {"temperature": 0, "logprobs": 2, "max_tokens": 30},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "logprobs": 1, "prompt_logprobs": 1},
        {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logprobs": 1} | few,
        {"min_tokens": 9, "stop_token_ids": [1], "temperature": 2.0} | few,
        {"allowed_token_ids": [3, 4, 5], "bad_words_token_ids": [[3, 3]], "max_tokens": 6},
        {"temperature": 3.0, "max_tokens": 3},
    ]
    return [
        (prompt[: 50 - 7 * number], SamplingParams(**{"max_tokens": 22, "seed": number} | own))
        for number, own in enumerate(settings)
    ]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """What starts an engine that speculates, and what plain decoding answers: to each, and to a next turn."""
    family, method, changes = CASES[request.param]
    folder = guessable_checkpoint(tmp_path_factory.mktemp("model"), family, method == "mtp", **changes)
    plain = start(folder, dtype="float32", kv_cache_tokens=1024)
    answers = run(plain, requests())
    turn = [(answers[0].prompt + answers[0].tokens + [7], SamplingParams(max_tokens=4, seed=9, logprobs=1))]

    def speculating(**options):
        return always_draft(start(folder, dtype="float32", speculative_config={"method": method}, **options))

    return speculating, answers, turn, run(plain, turn)


def test_tokens_logprobs_stops_and_hits_are_those_of_plain_decoding(case):
    speculating, answers, turn, turn_answers = case
    engine = speculating(kv_cache_tokens=1024)
    got = run(engine, requests()) + run(engine, turn)
    assert_same(got, answers + turn_answers)
    assert [(a.finish_reason, a.cached) for a in got] == [
        (a.finish_reason, a.cached) for a in answers + turn_answers
    ]
    stats = engine.stats()
    assert stats.accepted_tokens > 10 and stats.draft_tokens - stats.accepted_tokens > 10
    assert stats.generated_tokens == sum(len(answer.tokens) for answer in got) and got[-1].cached >= 64


def test_chunks_preemption_and_the_end_of_the_context_change_nothing(case, request):
    speculating, answers, _, _ = case
    tight = 96 if "latent" in request.node.name else 112  # enough to admit a second request, and not to grow
    engine = speculating(kv_cache_tokens=tight, max_num_batched_tokens=24, max_model_len=80)
    assert_same(run(engine, requests()[:4], staggered=True), answers[:4])
    stats = engine.stats()
    assert stats.preemptions and stats.accepted_tokens and not stats.pages_used


def test_the_next_token_layer_drafts_under_its_requests_penalties_and_no_others(tmp_path):
    folder = guessable_checkpoint(tmp_path, "glm4_moe", True)
    engine = always_draft(start(folder, kv_cache_tokens=256, speculative_config={"method": "mtp"}))
    forced = [([1], SamplingParams(max_tokens=13, logit_bias={token: 100.0})) for token in (5, 6)]
    for requests in forced, forced[1:], [([1], SamplingParams(max_tokens=13, seed=0))]:
        before = engine.stats().accepted_tokens
        run(engine, requests)
        assert (engine.stats().accepted_tokens - before == 9 * len(requests)) == (requests[0] in forced)
    assert not runner_of(engine)._penalized


def test_drafts_follow_new_weights_and_sleep_and_keep_the_routed_experts(tmp_path):
    old, new = (guessable_checkpoint(tmp_path / str(n), "glm4_moe", True, seed=n) for n in (0, 1))
    options = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 256, "skip_tokenizer_init": True}
    options |= {"enable_return_routed_experts": True}
    drafting = [LLM(folder, speculative_config={"method": "mtp"}, **options) for folder in (old, new)]
    drafting[0].sleep()
    drafting[0].wake_up()
    drafting[0].load_weights(load_file(new / "model.safetensors").items())
    engines = [always_draft(llm._session._engine) for llm in drafting]
    params = SamplingParams(max_tokens=24, seed=0, temperature=2.0)
    *got, want = (
        llm.generate([1, 2, 3] * 4, params, use_tqdm=False)[0].outputs[0]
        for llm in (*drafting, LLM(new, **options))
    )
    for answer in got:
        assert answer.token_ids == want.token_ids and (answer.routed_experts == want.routed_experts).all()
    assert engines[0].stats().accepted_tokens == engines[1].stats().accepted_tokens > 3


def test_nan_ends_its_own_request_only(tmp_path):
    folder = write_checkpoint(tmp_path, "glm4_moe", mtp=True)
    check_nan(always_draft(start(folder, kv_cache_tokens=512, speculative_config={"method": "mtp"})))


@pytest.mark.parametrize("on_device", [False, True])
def test_drafts_follow_their_acceptance_down_to_none_and_back(on_device):
    drafts = Drafts(on_device, spoilt=0.0)
    engine = FakeEngine(drafts=drafts)
    engine.scheduler.costs = Costs([0.75 + 0.25 * tokens for tokens in range(17)], 0.1)
    request = engine.add(0, [1], SamplingParams(max_tokens=199, seed=0))
    drafts.texts[request.seed] = [1, *expected([1], 199, [None], request.seed)[0]]

    def drafts_a_step(spoilt, until):
        drafts.spoilt, first = spoilt, len(engine.runner.steps)
        while len(request.tokens) < until:
            engine.step()
        counts = [step.counts[0] - 1 for step in engine.runner.steps[first:]]
        return sum(counts) / len(counts)

    drafts_a_step(1.0, 10)
    assert drafts_a_step(1.0, 100) < 0.1
    drafts_a_step(0.0, 160)
    assert drafts_a_step(0.0, 190) == 3


def test_a_larger_batch_gets_fewer_drafts_and_the_likeliest_first():
    costs = Costs([1 + 0.05 * tokens for tokens in range(513)], 0.05)
    assert [costs.depth([(0.7, 3)] * rows) for rows in (1, 16, 128)] == [3, 1, 0]
    assert [sum(costs.counts([(0.7, 3)] * rows)) / rows for rows in (1, 16, 128)] == [3, 1, 0]
    assert costs.counts([(0.02, 3), (0.9, 3), (0.9, 1), (0.0, 0)]) == [0, 3, 1, 0]


def look_up(lookup, text, pending=None):
    """With `pending` drafts, a step is in flight."""
    request = SimpleNamespace(tokens=array("I", text), computed=len(text) + (pending is not None))
    guess = lookup.guess(request, pending or [], 3)
    return guess and guess.tokens


@pytest.mark.parametrize("indexed", ["at once", "token by token"])
@pytest.mark.parametrize(
    ("text", "pending", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 7, 1, 2, 3], None, [4, 5, 6]),  # the longest match, not the latest
        ([1, 2, 3, 4, 1, 2, 5, 6, 7, 1, 2], None, [5, 6, 7]),  # the latest of equals
        ([1, 2, 3, 4, 2], None, None),
        ([5, 1, 2, 1, 2], None, [1, 2, 1]),
        ([*range(20), 0, 1], [], [3, 4, 5]),
        ([*range(20), 0, 1], [2, 3, 99], [5, 6, 7]),
        ([7], None, None),
    ],
)
def test_the_lookup_drafts_what_followed_the_longest_match(indexed, text, pending, drafts):
    lookup = Lookup(range(2, 6))
    for length in range(1, len(text)) if indexed == "token by token" else ():
        look_up(lookup, text[:length])
    assert look_up(lookup, text, pending) == drafts


def test_a_lookup_reads_as_little_of_a_long_text_as_of_a_short_one():
    class Counting(array):
        reads = 0

        def __getitem__(self, index):
            Counting.reads += 1
            return super().__getitem__(index)

    def reads(length):
        text = Counting("I", random.Random(0).choices(range(50_000), k=length))
        lookup, request = Lookup(range(2, 6)), SimpleNamespace(tokens=text)
        quoted, right, Counting.reads = list(text[40:140]), 0, 0
        for token, following in itertools.pairwise(quoted):
            text.append(token)
            request.computed = len(text)
            right += (guess := lookup.guess(request, [], 1)) is not None and guess.tokens == [following]
        assert right > 95
        return Counting.reads

    assert reads(100_000) < 1.1 * reads(200)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "eagle3"}, 'must be "mtp" or "ngram", not \'eagle3\''),
        ({"model": "some/drafter"}, "method must be"),
        ({"method": "mtp", "prompt_lookup_max": 3}, "no 'prompt_lookup_max'"),
        ({"method": "ngram", "num_speculative_tokens": 8}, "from 1 to 7, not 8"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above its prompt_lookup_max"),
        ("ngram", "must be a dict"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        EngineOptions(speculative_config=config)


def test_vllms_configs_are_understood():
    assert parse_speculation({"method": "qwen3_next_mtp", "num_speculative_tokens": 2})[:2] == ("mtp", 2)
    assert parse_speculation({"method": "ngram", "prompt_lookup_max": 1, "model": None}) == ("ngram", 3, 1, 1)
    assert parse_speculation({"method": "ngram", "prompt_lookup_min": 7}) == ("ngram", 3, 7, 7)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next", "deepseek_v3"])
def test_mtp_is_refused_without_its_layer(family, tmp_path):
    with pytest.raises(ValueError, match="this checkpoint has none"):
        start(write_checkpoint(tmp_path, family), speculative_config={"method": "mtp"})
