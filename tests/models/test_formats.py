"""Quantised checkpoints give what transformers gives on the matrices that they stand for."""

import json

import pytest
import torch

from benchmarks import synth_checkpoint
from minimoe import LLM, SamplingParams
from minimoe.checkpoint.files import CheckpointError, resolve
from minimoe.models.communicator import Communicator
from minimoe.models.loader import check_config, check_split, load_model
from tests.checkpoints import GRANITE, load_reference, reference_logprobs, small_config, write_checkpoint
from tests.models import quantize as q
from tests.models.driver import IDS, edit_config, edit_tensors, load, logprobs
from tests.parallel.test_shares import on_ranks

ALL = q.PROJECTIONS
ROUTED = r".*\.experts\.\d+\..*"
QWEN = "qwen3_5_moe_text"
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "head_dim": 32,
    "v_head_dim": 32,
    "q_lora_rank": 64,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "vocab_size": 520,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp*", "*self_attn*"]}
NVIDIA_MIX = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in ("lm_head", "mlp")},
        **{name: {"quant_algo": "FP8"} for name in ("linear_attn", "self_attn")},
    },
}
CASES = {  # the family, its changes, the packers, and the config unless it is compressed-tensors'
    "int4": (QWEN, {}, {f"lm_head|{ALL}": q.int4()}, None),
    "int4-zeros": ("deepseek_v3", {"n_shared_experts": 2}, {ALL: q.int4(symmetric=False)}, None),
    "int4-rows": ("deepseek_v2", {}, {ALL: q.int4(-1, symmetric=False)}, None),
    "int4-plain-shared": (QWEN, {}, {ROUTED: q.int4(64)}, None),
    "int4-gates-too": ("qwen3_next", {}, {f"{ALL}|.*(gate|in_proj_ba)": q.int4(symmetric=False)}, None),
    "nvfp4": ("qwen3_next", {}, {f"lm_head|{ALL}": q.nvfp4}, None),
    "nvfp4-granite": ("granitemoe", {}, {ROUTED: q.nvfp4}, None),
    "fp8-rows": ("glm4_moe", {}, {f"lm_head|{ALL}": q.fp8("channel")}, None),
    "fp8-blocks": ("qwen3_moe", {"gpu": True}, {ROUTED: q.fp8("block")}, None),
    "fp8-static": (
        "olmoe",
        {},
        {ALL: q.modelopt_fp8},
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "every-one-its-own": (
        QWEN,
        {},
        {
            ".*q_proj": q.int4(64),
            ".*k_proj|.*in_proj_z": q.fp8("tensor"),
            ".*in_proj_qkv|.*shared_expert.*_proj": q.fp8("channel"),
            ".*down_proj": q.int4(),
            f"lm_head|{ROUTED}": q.nvfp4,
        },
        None,
    ),
    "nvidia-qwen": (
        QWEN,
        {"wrapped": True},
        {r"lm_head|.*mlp\..*_proj": q.modelopt_nvfp4, ALL: q.modelopt_fp8},
        NVIDIA_MIX,
    ),
    "nvidia-gemma": ("gemma4_text", {"wrapped": True}, {ROUTED: q.modelopt_nvfp4}, MODELOPT),
    "awq": (QWEN, {}, {ALL: q.awq(32)}, AWQ),
    "awq-latent": ("deepseek_v2", {}, {ALL: q.awq(64)}, AWQ | {"group_size": 64, "version": "GEMM"}),
    "gptq": ("qwen3_next", {}, {f"lm_head|{ALL}": q.gptq(32)}, GPTQ | {"lm_head": True}),
    "gptq-ragged": ("qwen3_moe", {"moe_intermediate_size": 72}, {ALL: q.gptq(32)}, GPTQ),
    "gptq-v2-dynamic": (
        "glm4_moe_lite",
        {},
        {ROUTED: q.gptq(32, v2=True), ".*shared_experts.*": q.gptq(-1, v2=True)},
        GPTQ
        | {"checkpoint_format": "gptq_v2", "dynamic": {"-:.*attn": {}, "+:.*shared": {"group_size": -1}}},
    ),
}
SPLIT = {"int4", "int4-zeros", "int4-rows", "int4-plain-shared", "nvidia-qwen", "awq", "gptq"}


def write_case(root, case):
    family, changes, packers, config = CASES[case]
    sizes = {} if changes.get("gpu") else {key: WIDE[key] for key in WIDE if key in small_config(family)}
    source = write_checkpoint(root / "source", family, **sizes | changes)
    return q.quantize(source, root / "packed", packers, config, twin=root / "twin")


@pytest.mark.parametrize("case", CASES)
def test_float32_matches_transformers(tmp_path, case):
    folder = write_case(tmp_path, case)
    check_config(folder)
    expected = reference_logprobs(load_reference(tmp_path / "twin"), IDS)
    torch.testing.assert_close(logprobs(load(folder), cuts=(21, 68, 69)), expected, atol=2e-4, rtol=0)
    if case in SPLIT:
        check_split(folder, 2)
        cpu = torch.device("cpu")
        shares = [load_model(folder, cpu, torch.float32, Communicator(rank, 2)) for rank in range(2)]
        assert max(share.nbytes for share in shares) < load(folder).nbytes  # none fails while the other waits
        first, _ = on_ranks(
            2, lambda link: logprobs(load_model(folder, cpu, torch.float32, link.communicator))
        )
        torch.testing.assert_close(first, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model", ["qwen3.6-35b-a3b-nvfp4", "qwen3-30b-a3b-int4"])
def test_synthetic_checkpoints_are_right_and_stay_4_bit(tmp_path, model):
    config = synth_checkpoint.read_config(model, layers=2)
    small = {"hidden_size": 256, "vocab_size": 576, "num_experts": 9, "max_position_embeddings": 70}
    config.get("text_config", config).update(
        small, num_attention_heads=4, bos_token_id=None, eos_token_id=None
    )
    stored = synth_checkpoint.write(config, tmp_path)
    expected = reference_logprobs(load_reference(tmp_path), IDS)
    torch.testing.assert_close(logprobs(load(tmp_path)), expected, atol=2e-4, rtol=0)
    assert load(tmp_path, None).nbytes < 1.15 * stored  # scales are widened to float32


def test_older_modelopt_releases_keep_their_config_apart(tmp_path):
    folder = write_case(tmp_path, "nvidia-gemma")
    expected = logprobs(load(folder))
    edit_config(folder, quantization_config=None)
    scheme = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": MODELOPT["ignore"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    with edit_tensors(folder) as tensors:
        tensors["model.language_model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    assert torch.equal(logprobs(load(folder)), expected)


def weights(**changes):
    config = q.compressed_config({ALL: q.int4()})
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"; supported: "awq"'),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"weight_block_size .*\[128, 128\]"),
        (GPTQ | {"desc_act": True}, "desc_act is true; a g_idx that reorders"),
        (GPTQ | {"bits": 8}, "bits is 8; supported: 4"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 3}}}, "bits is 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"pattern '\(' is faulty"),
        (AWQ | {"version": "gemv"}, 'version is "gemv"'),
        (AWQ | {"group_size": 16}, "group_size is 16; it must be a multiple of 32"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        (NVIDIA_MIX | {"quantized_layers": {"mlp": {"quant_algo": "MXFP8"}}}, 'mlp.quant_algo is "MXFP8"'),
        (weights(num_bits=8), "weights.num_bits is 8"),
        (weights(actorder="group"), 'weights.actorder is "group"'),
        (weights(type="float"), "weights.group_size is 32; supported: 16"),
        (weights() | {"format": "marlin-24"}, 'format is "marlin-24"'),
        (weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (weights() | {"transform_config": {"config_groups": {"R1": {}}}}, "rotated weights"),
        (MODELOPT | {"ignore": []}, "72 columns, and its format needs a multiple of 16"),
    ],
)
def test_other_variants_are_refused_from_the_config_alone(tmp_path, scheme, message):
    config = small_config("qwen3_moe", moe_intermediate_size=72, quantization_config=scheme)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=message):
        check_config(tmp_path)


def test_a_reordering_that_the_config_hides_is_refused(tmp_path):
    folder = write_case(tmp_path, "gptq-ragged")
    name = "model.layers.1.mlp.experts.4.up_proj.g_idx"
    with edit_tensors(folder) as tensors:
        tensors[name] = tensors[name].flip(0)
    with pytest.raises(CheckpointError, match=f"{name} reorders the columns"):
        load(folder)


def test_real_granite_answers_in_4_bits(tmp_path):
    try:
        source = resolve(GRANITE)
    except CheckpointError as error:
        pytest.skip(str(error))

    def pack(matrix):  # the package would take minutes
        return {key: stack[0] for key, stack in synth_checkpoint.int4(matrix[None], 32).items()}, None

    folder = q.quantize(source, tmp_path / "packed", {ALL: pack}, weights())
    assert (folder / "model.safetensors").stat().st_size < 1.1e9  # of 2.7e9
    llm = LLM(str(folder), device="cpu", kv_cache_tokens=256, max_model_len=128)
    [result] = llm.generate(
        ["The capital of France is"], SamplingParams(temperature=0, max_tokens=3), use_tqdm=False
    )
    assert "Paris" in result.outputs[0].text
