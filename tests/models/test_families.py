"""Every family, with every config switch, against transformers."""

import pytest
import torch

from tests.checkpoints import FAMILIES, YARN, load_reference, reference_logprobs, write_checkpoint
from tests.models.driver import IDS, load, logprobs

GROUPED = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
EVEN = {"mscale": 1.0, "mscale_all_dim": 1.0}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [1, 1, 1]}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 3e3,
        "partial_rotary_factor": 0.35,
        "factor": 2.0,
    },
}
SWITCHES = {
    **{family: (family, {}) for family in FAMILIES},
    "granite-tied": ("granitemoe", {"tie_word_embeddings": True}),
    "granite-bias": ("granitemoe", {"attention_bias": True}),
    "gpt_oss-unquantized": ("gpt_oss", {"quantization_config": None}),
    "gpt_oss-tied": ("gpt_oss", {"tie_word_embeddings": True}),
    "gpt_oss-layer-types": ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    "gpt_oss-implied-yarn": ("gpt_oss", {"rope_scaling": None, "max_position_embeddings": 131072}),
    "qwen3-unnormalized": ("qwen3_moe", {"norm_topk_prob": False}),
    "qwen3-dense-list": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen3-sparse-step": ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 3}),
    "qwen3-yarn": ("qwen3_moe", {"rope_scaling": YARN}),
    "qwen3-yarn-tuned": ("qwen3_moe", {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 8.0}}),
    "qwen3-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 20}),
    "qwen3-window-off": ("qwen3_moe", {"use_sliding_window": False, "sliding_window": 20}),
    "qwen3-fp8": ("qwen3_moe", {"fp8": True, "gpu": True, "mlp_only_layers": [0], "attention_bias": True}),
    "qwen3-fp8-ragged": ("qwen3_moe", {"fp8": True, "hidden_size": 160, "moe_intermediate_size": 136}),
    "mixtral-window": ("mixtral", {"sliding_window": 17}),
    "mixtral-head-dim": ("mixtral", {"head_dim": 24}),
    "mixtral-fp8": ("mixtral", {"fp8": True}),
    "olmoe-clip": ("olmoe", {"clip_qkv": 0.8}),
    "olmoe-normalized": ("olmoe", {"norm_topk_prob": True}),
    "v2-low-rank-query": ("deepseek_v2", {"q_lora_rank": 40}),
    "v2-groups": ("deepseek_v2", GROUPED | {"routed_scaling_factor": 4.0}),
    "v2-no-dense": ("deepseek_v2", {"first_k_dense_replace": 0, "rope_scaling": None}),
    "v2-bias": ("deepseek_v2", {"attention_bias": True}),
    "v2-fp8": ("deepseek_v2", {"fp8": True, "gpu": True}),
    "v3-moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    ),
    "v3-yarn": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}}),
    "v3-halves": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    "v3-bias": ("deepseek_v3", {"attention_bias": True}),
    "v3-fp8": ("deepseek_v3", {"fp8": True, "gpu": True}),
    "v3-fp8-rotary-across-blocks": (
        "deepseek_v3",
        {"fp8": True, "qk_nope_head_dim": 52, "n_shared_experts": 2},
    ),
    "kimi": (
        "deepseek_v3",
        {"model_type": "kimi_k2", "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, **EVEN}},
    ),
    "lite-halves": ("glm4_moe_lite", {"rope_interleave": False, "q_lora_rank": None}),
    "lite-layer-types": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    "lite-fp8": ("glm4_moe_lite", {"fp8": True, "gpu": True, "qk_nope_head_dim": 192, "v_head_dim": 256}),
    "glm-normed": ("glm4_moe", {"use_qk_norm": True, "attention_bias": False, "routed_scaling_factor": 2.5}),
    "glm-groups": (
        "glm4_moe",
        {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "rope_scaling": YARN},
    ),
    "qwen3.5-wrapped": ("qwen3_5_moe_text", {"wrapped": True, "rope_parameters": MROPE}),
    "qwen3.5-fp8": ("qwen3_5_moe_text", {"wrapped": True, "fp8": True, "gpu": True}),
    "qwen3.5-yarn": ("qwen3_5_moe_text", {"rope_parameters": MROPE | YARN, "tie_word_embeddings": True}),
    "qwen3.5-interval": ("qwen3_5_moe_text", {"layer_types": None, "full_attention_interval": 3}),
    "qwen3.5-wide-shared": (
        "qwen3_5_moe_text",
        {"shared_expert_intermediate_size": 56, "attention_bias": True},
    ),
    "qwen3.5-heads": ("qwen3_5_moe_text", {"linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}),
    "next-unnormalized": ("qwen3_next", {"norm_topk_prob": False, "linear_num_value_heads": 12}),
    "next-dense": ("qwen3_next", {"mlp_only_layers": [1], "partial_rotary_factor": 1.0}),
    "next-fp8": ("qwen3_next", {"fp8": True, "gpu": True}),
    "gemma-wrapped": ("gemma4_text", {"wrapped": True, "use_bidirectional_attention": "vision"}),
    "gemma-values": ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True}),
    "gemma-uncapped": ("gemma4_text", {"final_logit_softcapping": None, "tie_word_embeddings": False}),
    "gemma-ropes": ("gemma4_text", {"rope_parameters": GEMMA_ROPES}),
    "gemma-fp8": ("gemma4_text", {"fp8": True}),
}


@pytest.mark.parametrize("case", SWITCHES)
def test_float32_matches_transformers(tmp_path, case):
    family, changes = SWITCHES[case]
    folder = write_checkpoint(tmp_path, family, **changes)
    expected = reference_logprobs(load_reference(folder), IDS)
    decoder = load(folder)
    steps = {"prefill": (), "decode": range(62, len(IDS)), "chunks": (1, 16, 21, 55)}
    for name, cuts in steps.items():
        actual = logprobs(decoder, cuts=cuts, padding=3 if name == "chunks" else 0)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", [*FAMILIES, "gpt_oss-unquantized", "qwen3-fp8", "v3-fp8", "qwen3.5-fp8"])
def test_bf16_is_as_accurate_as_transformers(tmp_path, case, device):
    family, changes = SWITCHES[case]
    folder = write_checkpoint(tmp_path, family, **changes | {"gpu": device == "cuda" or "fp8" in changes})
    ids = torch.randint(0, 515, (400,), generator=torch.Generator().manual_seed(1)).tolist()
    exact = reference_logprobs(load_reference(folder, device=device), ids)
    theirs = reference_logprobs(load_reference(folder, torch.bfloat16, device), ids)
    ours = logprobs(load(folder, None, device), ids, cuts=(300, 390, 391, 392), padding=1)
    assert (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["gpt_oss", "granite-tied", "qwen3-fp8"])
def test_weights_stay_as_small_as_they_are_stored(tmp_path, case, device):
    family, changes = SWITCHES[case]
    small_table = {"gpu": True, "max_position_embeddings": 16, "rope_scaling": {"rope_type": "default"}}
    folder = write_checkpoint(tmp_path, family, **changes | small_table | {"vocab_size": 512})
    stored = (folder / "model.safetensors").stat().st_size
    assert 0.98 * stored < load(folder, None, device).nbytes < 1.05 * stored


def test_latent_attention_caches_only_the_latent(tmp_path):
    decoder = load(write_checkpoint(tmp_path, "deepseek_v2", gpu=True))
    assert {spec.page_shape for spec in decoder.cache_specs} == {(16, 576)}


def test_yarn_extends_the_context(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", max_position_embeddings=1280, rope_scaling=YARN)
    assert load(folder).max_positions == 4096
