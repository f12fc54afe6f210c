"""A checkpoint that cannot run gets one message that names the cause, before any weight is read."""

import json

import pytest
import torch

from minimoe.checkpoint.files import CheckpointError, resolve
from minimoe.checkpoint.reader import Reader
from minimoe.cli import main
from minimoe.models import fit
from tests.checkpoints import FP8, write_checkpoint
from tests.models.driver import edit_config, edit_tensors, load, shard

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
LAST = "model.layers.1.mlp.experts.5.down_proj.weight"


@pytest.fixture(autouse=True)
def forbid_reading(monkeypatch):
    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("weights were read before the refusal"))


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", "qwen3_moe")


def assert_refused(model, *words):
    with pytest.raises(CheckpointError) as raised:
        load(resolve(str(model)))
    message = str(raised.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("olmoe", {"model_type": "llama"}, ["model_type", "llama", "gpt_oss", "qwen3_moe"]),
        ("olmoe", {"model_type": None}, ["model_type is missing"]),
        (
            "olmoe",
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            ["rope_scaling.type", "dynamic", "yarn"],
        ),
        ("olmoe", {"rope_scaling": {"factor": 2}}, ["rope_scaling.rope_type is missing"]),
        ("olmoe", {"rope_parameters": {"rope_type": "llama3"}}, ["rope_parameters.rope_type", "llama3"]),
        ("olmoe", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("olmoe", {"quantization_config": {"quant_method": "hqq"}}, ["quant_method", "hqq", "fp8", "mxfp4"]),
        ("olmoe", {"quantization_config": {"quant_method": "mxfp4"}}, ["quant_method", "only gpt_oss"]),
        ("olmoe", {"quantization_config": FP8 | {"fmt": "e5m2"}}, ["fmt", "e4m3"]),
        ("olmoe", {"hidden_act": "gelu"}, ["hidden_act", "gelu", "silu"]),
        ("olmoe", {"hidden_size": None}, ["hidden_size is missing"]),
        ("olmoe", {"hidden_size": "64"}, ['hidden_size is "64"', "whole number"]),
        ("olmoe", {"norm_topk_prob": "false"}, ["norm_topk_prob", "true or false"]),
        ("olmoe", {"num_key_value_heads": 3}, ["num_key_value_heads", "4 attention heads"]),
        ("olmoe", {"num_experts_per_tok": 7}, ["num_experts_per_tok", "only 6"]),
        ("olmoe", {"num_hidden_layers": 1}, ["unknown tensor model.layers.1."]),
        ("olmoe", {"num_hidden_layers": 3}, ["lacks the tensor model.layers.2."]),
        ("mixtral", {"sliding_window": 0}, ["sliding_window is 0"]),
        ("gpt_oss", {"layer_types": ["full_attention"]}, ["layer_types", "2 layers"]),
        ("gpt_oss", {"layer_types": ["full_attention", "linear_attention"]}, ["layer_types"]),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, ["topk_method", "group_limited_greedy"]),
        ("deepseek_v2", {"norm_topk_prob": True}, ["norm_topk_prob"]),
        ("deepseek_v3", {"scoring_func": "softmax"}, ["scoring_func", "sigmoid"]),
        ("deepseek_v3", {"n_group": 5}, ["n_group", "16 experts"]),
        ("deepseek_v3", {"topk_group": 5}, ["topk_group", "4 groups"]),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, ["mlp_layer_types", "3 layers"]),
        ("glm4_moe", {"partial_rotary_factor": 1.5}, ["partial_rotary_factor", "2 to 24 values"]),
        ("qwen3_5_moe_text", {"linear_num_value_heads": 6}, ["linear_num_value_heads", "4 key heads"]),
        ("qwen3_5_moe_text", {"layer_types": ["linear_attention"] * 3}, ["must have attention"]),
        ("qwen3_5_moe_text", {"attn_output_gate": False}, ["attn_output_gate"]),
        ("gemma4_text", {"enable_moe_block": False}, ["enable_moe_block"]),
        ("gemma4_text", {"num_kv_shared_layers": 1}, ["num_kv_shared_layers"]),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, ["hidden_size_per_layer_input"]),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, ["use_bidirectional_attention"]),
        ("gemma4_text", {"top_k_experts": 7}, ["top_k_experts", "only 6"]),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, ["per_layer_config", "head_dim"]),
        ("gemma4_text", {"rope_scaling": {"rope_type": "yarn"}}, ["rope_scaling.sliding_attention"]),
    ],
)
def test_config(tmp_path, family, changes, words):
    folder = write_checkpoint(tmp_path, family)
    edit_config(folder, **changes)
    assert_refused(folder, str(folder), *words)


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        (["generate", "dog"], "model_type", "llama4"),
        (["generate", "dog"], "vocab_size", "515"),
        (["chat"], "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        (["compile", "--arch", "sm_90a"], "model_type", "llama4"),
        (["serve", "--port", "0"], "model_type", "llama4"),
    ],
)
def test_commands_blame_the_config_before_the_tokenizer(folder, capfd, command, key, value):
    if "serve" in command:
        pytest.importorskip("fastapi")
    edit_config(folder, **{key: value})
    assert main([*command, "--model", str(folder)]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith(f"minimoe: error: {folder / 'config.json'}: {key}")


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (LAST, None, ["lacks"]),
        ("lm_head.weight", None, ["lacks"]),
        (LAST, torch.zeros(32, 64), ["[32, 64]", "[64, 32]", "model.safetensors"]),
        (LAST, torch.zeros(64, 32, dtype=torch.int8), ["I8", "BF16"]),
        ("model.layers.0.self_attn.o_proj.bias", torch.zeros(64), ["unknown", "model.safetensors"]),
    ],
)
def test_tensor(folder, name, tensor, words):
    with edit_tensors(folder) as tensors:
        tensors.pop(name, None)
        if tensor is not None:
            tensors[name] = tensor
    assert_refused(folder, name, *words)


def test_fp8_without_its_scales_or_its_config(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", fp8=True)
    with edit_tensors(folder) as tensors:
        del tensors[f"{LAST}_scale_inv"]
    assert_refused(folder, f"{LAST}_scale_inv")
    edit_config(folder, quantization_config=None)
    assert_refused(folder, "q_proj.weight is FP8", "quantization_config")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], ["cut off"]),
        (lambda data: data[:100], ["cut off at 100 bytes"]),
        (lambda data: b"", ["cut off at 0 bytes"]),
        (lambda data: data[:20] + bytes(20) + data[40:], ["damaged header"]),
        (lambda data: LFS_POINTER, ["Git LFS pointer"]),
        (lambda data: b"GGUF" + data, ["GGUF"]),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", ["not a safetensors file"]),
    ],
)
def test_weight_file(folder, damage, words):
    path = shard(folder)[-1]
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, str(path), *words)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"model_type": "olmoe",\n}', ["not valid JSON", "line"]),
        ('{"name": "modèle"}'.encode("cp1252"), ["UTF-8"]),
        (b"[]", ["JSON object"]),
        (LFS_POINTER, ["Git LFS pointer"]),
    ],
)
def test_config_file(folder, content, words):
    (folder / "config.json").write_bytes(content)
    assert_refused(folder, "config.json", *words)


def test_index_and_shards_that_disagree(folder):
    first, second, _ = shard(folder)
    second.write_bytes(first.read_bytes())
    assert_refused(folder, str(second), "lacks the tensor")
    second.unlink()
    assert_refused(folder, str(second), "is missing")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {LAST: "../other.safetensors"}}))
    assert_refused(folder, str(index), "../other.safetensors")
    index.unlink()
    assert_refused(folder, index.name)


def test_things_that_are_not_checkpoints(folder):
    assert_refused(folder / "model.safetensors", "give the folder")
    assert_refused(folder / "nowhere", "neither a folder nor a Hub name")
    assert_refused("", "neither a folder nor a Hub name")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "only safetensors")
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json")
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    assert_refused(folder, "model-Q4_K_M.gguf is a GGUF file")
    assert_refused(folder / "model-Q4_K_M.gguf", "is a GGUF file")


def test_a_model_that_does_not_fit_says_by_how_much(folder, monkeypatch):
    edit_config(folder, max_position_embeddings=3 << 23)  # a RoPE table of 3 GiB
    monkeypatch.setattr(fit, "host_bytes", lambda: 1 << 30)
    assert_refused(folder, "take 3.00 GiB", "2.00 GiB more than the 1.00 GiB free on cpu")
