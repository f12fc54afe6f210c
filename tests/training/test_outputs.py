"""Routed experts and processed logprobs, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from minimoe import LLM, SamplingParams
from tests.checkpoints import load_reference, reference_logprobs, write_checkpoint
from tests.engine.drive import runner_of
from tests.talking_model import write_talking_model

SHARED = list(range(100, 172))
PROMPTS = [SHARED + list(range(n, 2 * n)) for n in (9, 20, 30)] + [[1], [2], [3]]
TIGHT = {"kv_cache_tokens": 160, "max_num_batched_tokens": 32, "max_num_seqs": 4}


def reference_experts(model, ids):
    """[tokens, expert layers, k], each token's sorted."""
    found = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1].sort().values))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    reference_logprobs(model, ids)
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).numpy()


def recording(folder, place="cpu", **options):
    llm = LLM(folder, device=place, enable_return_routed_experts=True, **options)
    llm._session._engine._loop.overlap = True  # as on a GPU
    runner_of(llm._session._engine).sizes.padded = True
    return llm


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mixtral", {"sliding_window": 20}), ("deepseek_v3", {}), ("qwen3_5_moe_text", {}), ("gemma4_text", {})],
)
def test_routed_experts_through_chunks_hits_and_preemption(family, changes, place, tmp_path):
    on_gpu = place == "cuda"
    folder = write_checkpoint(tmp_path, family, gpu=on_gpu, **changes)
    llm = recording(folder, place, dtype=None if on_gpu else "float32", skip_tokenizer_init=True, **TIGHT)
    params = [SamplingParams(max_tokens=3, n=2, seed=0)] * 3 + [SamplingParams(max_tokens=56, seed=0)] * 3
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    results += llm.generate(PROMPTS[:1] * 2 + [[7]], SamplingParams(max_tokens=0), use_tqdm=False)
    assert any(result.num_cached_tokens for result in results)
    assert llm._session._engine.stats().preemptions or family in ("mixtral", "gemma4_text")  # windows
    reference = load_reference(folder)
    agreeing = []
    for result in results:
        for choice in result.outputs:
            wanted = reference_experts(reference, result.prompt_token_ids + choice.token_ids)[:-1]
            assert (choice.routed_experts.shape, choice.routed_experts.dtype) == (wanted.shape, np.uint8)
            agreeing += (np.sort(choice.routed_experts) == wanted).all(2).flatten().tolist()
    assert np.mean(agreeing) > 0.85 if on_gpu else all(agreeing)  # bf16 decides near ties otherwise


def test_routed_experts_end_with_a_stop_string_and_a_stream(tmp_path):
    folder = write_talking_model(tmp_path)
    llm = recording(folder, dtype="float32")
    [letter] = llm._session.jobs.tokenizer.encode("a", add_special_tokens=False)
    params = SamplingParams(stop="aaa", logit_bias={letter: 100})
    [result] = llm.generate([SHARED], params, use_tqdm=False)
    [choice] = result.outputs
    wanted = reference_experts(load_reference(folder), SHARED + choice.token_ids)[:-1]
    assert choice.stop_reason == "aaa" and (np.sort(choice.routed_experts) == wanted).all()
    *pieces, last = llm.stream(SHARED, replace(params, routed_experts_prompt_start=70))
    assert all(piece.routed_experts is None for piece in pieces)
    assert np.array_equal(last.routed_experts, choice.routed_experts[70:])


def test_processed_logprobs_are_those_that_tokens_are_drawn_with(place, tmp_path):
    on_gpu = place == "cuda"
    folder = write_checkpoint(tmp_path, "mixtral", gpu=on_gpu, sliding_window=20)
    options = {"dtype": None if on_gpu else "float32", "skip_tokenizer_init": True} | TIGHT
    llm = LLM(folder, device=place, logprobs_mode="processed_logprobs", **options)
    settings = [{}, {"top_k": 3}, {"logit_bias": {5: 3.0}}, {"temperature": 0.0}]
    params = [SamplingParams(max_tokens=1)] + [
        SamplingParams(**{"temperature": 0.7} | own, max_tokens=1, logprobs=5, prompt_logprobs=0)
        for own in settings
    ]
    _, *results = llm.generate([[4, 2]] * 5, params, use_tqdm=False)
    scored, raw = reference_logprobs(load_reference(folder), [4, 2])
    cut = raw.masked_fill(raw < raw.topk(3).values[-1], -torch.inf)
    biased = raw + 3 * (torch.arange(len(raw)) == 5)
    close = {"abs": 0.2 if on_gpu else 1e-4}
    for result, logits in zip(results, (raw / 0.7, cut / 0.7, biased / 0.7, raw), strict=True):
        best = sorted((entry.logprob for entry in result.outputs[0].logprobs[0].values()), reverse=True)
        assert best[:5] == pytest.approx(logits.log_softmax(0).topk(5).values.tolist(), **close)
        assert result.prompt_logprobs[1][2].logprob == pytest.approx(float(scored[2]), **close)
    with pytest.raises(ValueError, match="logprobs_mode must be"):
        LLM(folder, logprobs_mode="raw_logits")


def test_drafts_change_no_route_and_survive_a_sleep(tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", sliding_window=20)
    options = {"dtype": "float32", "skip_tokenizer_init": True}
    drafting = recording(folder, speculative_config={"method": "ngram"}, **options)
    drafting.sleep()
    drafting.wake_up()
    params = SamplingParams(max_tokens=60, temperature=0, logit_bias={1: 30, 2: 30})
    [own], [plain] = (
        llm.generate([[1, 2, 2, 1, 1] * 4], params, use_tqdm=False)[0].outputs
        for llm in (drafting, recording(folder, **options))
    )
    stats = drafting._session._engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert own == plain and np.array_equal(own.routed_experts, plain.routed_experts)
