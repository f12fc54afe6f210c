"""`kv_cache_dtype="fp8"` on small models."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from minimoe.engine.params import SamplingParams
from tests.checkpoints import write_checkpoint
from tests.engine.drive import run, runner_of, start

PROMPT = [7 + 13 * i % 200 for i in range(90)]
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)


def score(folder, **options):
    """The prompt's logprobs, and the bytes of the cache."""
    engine = start(folder, dtype="float32", kv_cache_tokens=256, **options)
    [answer] = run(engine, [(PROMPT, SCORED)])
    return torch.tensor([entry.logprob for entry in answer.prompt_logprobs[1:]]), runner_of(engine).caches[
        0
    ].nbytes


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_an_entry_takes_one_byte_and_is_rounded_once(tmp_path, family):
    write_checkpoint(tmp_path, family)
    (exact, wide), (rounded, narrow) = score(tmp_path), score(tmp_path, kv_cache_dtype="fp8")
    assert 4 * narrow == wide
    assert 1e-4 < (rounded - exact).abs().mean() < 0.1
    chunked, _ = score(tmp_path, kv_cache_dtype="fp8", max_num_batched_tokens=17)
    assert (chunked - rounded).abs().mean() < 0.1 * (rounded - exact).abs().mean()


@pytest.mark.parametrize("key", ["v_scale", "v_proj.v_scale"])
def test_the_checkpoints_scale_keeps_large_values_from_saturating(tmp_path, key):
    write_checkpoint(tmp_path, "qwen3_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    attention = "model.layers.0.self_attn"
    tensors[f"{attention}.v_proj.weight"] *= 2**14
    tensors[f"{attention}.o_proj.weight"] /= 2**14
    save_file(tensors, tmp_path / "model.safetensors")
    exact, _ = score(tmp_path)
    saturated, _ = score(tmp_path, kv_cache_dtype="fp8")
    save_file(tensors | {f"{attention}.{key}": torch.tensor(2.0**14)}, tmp_path / "model.safetensors")
    scaled, _ = score(tmp_path, kv_cache_dtype="fp8")
    assert (scaled - exact).abs().mean() < 0.3 * (saturated - exact).abs().mean()
    assert torch.equal(score(tmp_path)[0], exact)
