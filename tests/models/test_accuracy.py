"""End to end, through `LLM`, in float32 on the CPU: transformers' greedy tokens and its logprobs."""

import pytest
import torch

from minimoe import LLM, SamplingParams
from minimoe.checkpoint.files import CheckpointError, resolve
from tests.checkpoints import FAMILIES, GRANITE, load_reference, reference_logprobs, write_checkpoint
from tests.models.driver import IDS

TEXTS = [
    "The lighthouse keeper wrote in his log every night, although nobody had read it for years. One evening",
    'def merge(left, right):\n    """Merge sorted lists."""\n    result = []\n    while left and right:\n',
    "東京は日本の首都です。Москва — столица России. عاصمة مصر هي",
]


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=5, prompt_logprobs=5)


def assert_matches(result, reference):
    """One pass over prompt and answer gives what transformers would have chosen at each step."""
    prompt, answer = result.prompt_token_ids, result.outputs[0]
    expected = reference_logprobs(reference, [*prompt, *answer.token_ids[:-1]])
    assert list(answer.token_ids) == expected[len(prompt) - 1 :].argmax(-1).tolist()
    for row, entries in zip(expected, [*result.prompt_logprobs[1:], *answer.logprobs], strict=True):
        actual = torch.tensor([entry.logprob for entry in entries.values()])
        torch.testing.assert_close(actual, row[list(entries)], atol=1e-3, rtol=0)


def test_real_granite():
    try:
        folder = resolve(GRANITE)
    except CheckpointError as error:
        pytest.skip(str(error))
    llm = LLM(GRANITE, device="cpu", dtype="float32", kv_cache_tokens=1024)
    results = llm.generate(TEXTS, greedy(12), use_tqdm=False)
    del llm
    reference = load_reference(folder)
    for result in results:
        assert_matches(result, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_small_checkpoints_past_the_window(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    llm = LLM(str(folder), device="cpu", dtype="float32", skip_tokenizer_init=True, max_num_batched_tokens=48)
    prompts = [{"prompt_token_ids": ids} for ids in (IDS, IDS[::-1][:5])]
    reference = load_reference(folder)
    for result in llm.generate(prompts, greedy(40), use_tqdm=False):
        assert_matches(result, reference)


def test_gpt_oss_past_its_published_window(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", sliding_window=128, swiglu_limit=7.0)
    llm = LLM(str(folder), device="cpu", dtype="float32", skip_tokenizer_init=True)
    prompts = [{"prompt_token_ids": ids} for ids in (IDS * 4, (IDS * 2)[20:])]
    reference = load_reference(folder)
    for result in llm.generate(prompts, greedy(30), use_tqdm=False):
        assert_matches(result, reference)
