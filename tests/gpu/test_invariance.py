"""With `batch_invariant`, a request's tokens and logprobs have the same bits however it is computed."""

import random
from dataclasses import replace

import pytest

from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.request import _choice_seed
from tests.engine.drive import run, start
from tests.engine.fake_runner import Drafts
from tests.engine.speculating import always_draft
from tests.gpu.test_accuracy import checkpoint

pytestmark = pytest.mark.gpu

LAYERS = {"gpt-oss-20b": 2, "qwen3.6-35b-a3b-fp8": 2, "gemma-4-26b-a4b": 2, "deepseek-v2-lite": 3}
LENGTHS = [9, 40, 130, 500, 1000, 2500]
NEW = 200
LARGE = {"kv_cache_tokens": 320_000, "max_num_seqs": 1024, "max_num_batched_tokens": 4096}


@pytest.fixture(scope="module", params=LAYERS)
def folder(request, tmp_path_factory):
    with checkpoint(tmp_path_factory.mktemp("model"), request.param, LAYERS[request.param]) as folder:
        yield folder


def requests(lengths, seed):
    """Greedy and sampled ones by turns."""
    draw = random.Random(seed)
    params = SamplingParams(max_tokens=NEW, ignore_eos=True, logprobs=2, top_p=0.95)
    return [
        (draw.choices(range(30_000), k=length), replace(params, temperature=float(i % 2), seed=i))
        for i, length in enumerate(lengths)
    ]


OWN = requests(LENGTHS, 0)


def bits(answers):
    assert all(len(answer.tokens) == NEW for answer in answers)
    return [answer.logprobs for answer in answers]


def assert_same_bits(got, want):
    """A failure names each request whose bits differ, with the first such token in both forms."""
    report = []
    for number, pair in enumerate(zip(got, want, strict=True)):
        if wrong := [(step, a, b) for step, (a, b) in enumerate(zip(*pair, strict=True)) if a != b]:
            report.append(f"request {number}: {len(wrong)} tokens, from {wrong[0]}")
    if report:
        pytest.fail("\n".join(report))


def alone(engine):
    return [run(engine, [request])[0] for request in OWN]


def among(engine, count, **arrival):
    engine.reset_prefix_cache()
    others = requests(random.Random(count).choices(range(1, 200), k=count), count)
    others = [(prompt, replace(params, logprobs=None)) for prompt, params in others]
    return run(engine, others[: count // 2] + OWN + others[count // 2 :], **arrival)[count // 2 :][: len(OWN)]


def foretell(engine, answers):
    """Draft these answers to `OWN`, a fifth of them wrongly. A lookup finds nothing in random text."""
    drafts = Drafts(on_device=False, spoilt=0.2, vocab=engine.limits.vocab_size)
    for (prompt, params), answer in zip(OWN, answers, strict=True):
        drafts.texts[_choice_seed(params.seed, 0)] = prompt + answer.tokens
    engine._scheduler.drafter = drafts.drafter
    return always_draft(engine)


def test_the_same_bits_in_any_batch(folder):
    engine = start(folder, device="cuda", batch_invariant=True, **LARGE)
    answers = alone(engine)
    want = bits(answers)

    engine.reset_prefix_cache()
    assert_same_bits(bits(alone(engine)), want)  # the same steps again: only a race can fail this
    hits = run(engine, OWN)
    assert hits[-1].cached > 2400
    assert_same_bits(bits(hits), want)
    assert_same_bits(bits(among(engine, 100, staggered=True)), want)
    assert_same_bits(bits(among(engine, 1000)), want)

    scoring = SamplingParams(max_tokens=0, prompt_logprobs=2)
    scored = run(engine, [(answer.prompt + answer.tokens, scoring) for answer in answers])
    assert_same_bits([answer.prompt_logprobs[-NEW:] for answer in scored], want)
    engine.close()

    small = {"kv_cache_tokens": 2800, "max_num_seqs": 8, "max_num_batched_tokens": 100}
    engine = start(folder, device="cuda", batch_invariant=True, **small)
    crowded = run(engine, OWN + OWN[::-1] + requests([200] * 8, 1))
    assert engine.stats().preemptions
    assert_same_bits(bits(crowded[:12]), want + want[::-1])
    engine.close()

    few = {"kv_cache_tokens": 2**15, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    drafting = {"method": "ngram"}
    engine = start(folder, device="cuda", batch_invariant=True, speculative_config=drafting, **few)
    assert_same_bits(bits(run(foretell(engine, answers), OWN)), want)
    assert NEW < engine.stats().accepted_tokens < engine.stats().draft_tokens
    engine.close()

    engine = start(folder, device="cuda", **few)
    assert bits(alone(engine)) != bits(run(engine, OWN)), "the option made no difference"
    engine.close()
