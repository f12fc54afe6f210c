"""Models with recurrent states or unequal pages: hits, chunks and preemption change no token."""

import random

import pytest

from minimoe.engine.params import SamplingParams
from tests.checkpoints import write_checkpoint
from tests.engine.drive import assert_same, run, start

MODELS = {
    "states": ("qwen3_5_moe_text", {}),
    "unequal pages": ("gemma4_text", {"head_dim": 24, "global_head_dim": 20}),  # 2.4 of one in the other
}


@pytest.fixture(scope="module", params=MODELS)
def alone(request, tmp_path_factory):
    """A checkpoint, an agent's turns among other requests, and what each gets with no cache of prefixes."""
    family, changes = MODELS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), family, **changes)
    engine = start(folder, dtype="float32", kv_cache_tokens=1024, enable_prefix_caching=False)
    draw, requests, answers = random.Random(0), [], []

    def ask(prefix, new, max_tokens, **params):
        prompt = prefix + draw.choices(range(500), k=new)
        requests.append(
            (prompt, SamplingParams(max_tokens=max_tokens, seed=new, logprobs=1, ignore_eos=True, **params))
        )
        answers.extend(run(engine, requests[-1:]))
        return prompt, answers[-1].tokens

    first, reply = ask([], 115, 20)
    second, _ = ask(first + reply, 70, 4)  # the next turn, after the whole reply
    ask(second[:-3], 10, 4)  # and one that rewrites the last reply
    ask(first[:70], 50, 20, prompt_logprobs=1)
    ask(first[:70], 51, 20, prompt_logprobs=1)
    ask(first[:65], 0, 3)  # only its last token is not cached
    ask([], 5, 45)
    return folder, requests, answers


def test_turns_hit_and_get_what_they_get_alone(alone):
    folder, requests, expected = alone
    engine = start(folder, dtype="float32", kv_cache_tokens=2048)
    answers = [run(engine, [request])[0] for request in requests]
    assert_same(answers, expected)
    assert [answer.cached for answer in answers] == [0, 128, 192, 0, 0, 64, 0]


def test_requests_that_arrive_together_share_and_get_what_they_get_alone(alone):
    folder, requests, expected = alone
    answers = run(start(folder, dtype="float32", kv_cache_tokens=2048), requests[3:] + requests[:3])
    assert_same(answers, expected[3:] + expected[:3])
    assert answers[0].cached == 0 and all(
        answer.cached >= 64 for answer in answers[1:] if len(answer.prompt) > 64
    )


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_get_what_they_get_alone(alone, caching):
    folder, requests, expected = alone
    engine = start(
        folder,
        dtype="float32",
        kv_cache_tokens=272,
        max_num_batched_tokens=150,
        enable_prefix_caching=caching,
    )
    assert_same(run(engine, requests[-1:] * 7 + requests[:3]), expected[-1:] * 7 + expected[:3])
    assert engine.stats().preemptions > 0 and engine.stats().pages_used == 0
