"""Speculation in graphs. With `batch_invariant` the bits must be those of plain decoding."""

import random

import pytest

from minimoe.engine.params import SamplingParams
from tests.engine.drive import run, start
from tests.engine.speculating import always_draft, guessable_checkpoint

pytestmark = pytest.mark.gpu

CASES = {
    "qwen-mtp": ("qwen3_5_moe_text", "mtp", {"fp8": True}),
    "deepseek-mtp": ("deepseek_v3", "mtp", {}),
    "gpt_oss-ngram": ("gpt_oss", "ngram", {"vocab_size": 8}),
}
SMALL = {"device": "cuda", "kv_cache_tokens": 4096, "max_num_seqs": 8, "max_num_batched_tokens": 64}
NEW = 150


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    family, method, changes = CASES[request.param]
    return guessable_checkpoint(tmp_path, family, method == "mtp", gpu=True, **changes), {"method": method}


def requests(count, **common):
    kinds = [{"temperature": 0}, {"top_p": 0.9, "temperature": 2.0}, {"top_k": 5}, {"temperature": 3.0}]
    draw = random.Random(count)
    return [
        (
            draw.choices(range(8), k=(300, 7, 70)[i % 3]),
            SamplingParams(max_tokens=NEW, seed=i, **kinds[i % 4], **common),
        )
        for i in range(count)
    ]


def assert_often_right_and_wrong(engine):
    stats = engine.stats()
    assert stats.draft_tokens > 500 and 0.1 < stats.accepted_tokens / stats.draft_tokens < 0.9, stats


def test_the_bits_are_those_of_plain_decoding(case):
    folder, config = case

    def answers(engine):
        got = run(engine, requests(1)) + run(engine, requests(11), staggered=True)
        got += run(engine, requests(3, logprobs=2, presence_penalty=0.5, frequency_penalty=0.02))
        turns = [(a.prompt + a.tokens, SamplingParams(max_tokens=9, seed=0, logprobs=1)) for a in got[-3:]]
        return [(a.tokens, a.logprobs, a.cached) for a in got + run(engine, turns)]

    plain = start(folder, batch_invariant=True, **SMALL)
    engine = always_draft(start(folder, batch_invariant=True, speculative_config=config, **SMALL))
    got, want = answers(engine), answers(plain)
    assert [answer[:2] for answer in got] == [answer[:2] for answer in want]
    assert [answer[2] for answer in got[-3:]] == [answer[2] for answer in want[-3:]] and got[-3][2] >= 448
    assert_often_right_and_wrong(engine)


def test_verified_tokens_are_scored_as_closely_as_decoded_ones(case):
    """Without `batch_invariant`, sums differ with a step's size. Both are compared with a prompt's scores."""
    folder, config = case

    def error(engine):
        answers = run(engine, requests(1, logprobs=0)) + run(engine, requests(6, logprobs=0))
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        scored = run(engine, [(answer.prompt + answer.tokens, scoring) for answer in answers])
        pairs = (
            zip(a.logprobs, s.prompt_logprobs[-NEW:], strict=True)
            for a, s in zip(answers, scored, strict=True)
        )
        return sum(abs(a.logprob - s.logprob) for pair in pairs for a, s in pair) / (7 * NEW)

    engine = always_draft(start(folder, speculative_config=config, **SMALL))
    assert error(engine) < 2 * error(start(folder, **SMALL)) + 0.005
    assert_often_right_and_wrong(engine)
