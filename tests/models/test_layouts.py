"""Checkpoints as people have them give the same result as a clean one."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import synth_checkpoint
from minimoe.checkpoint import reader
from minimoe.checkpoint.files import resolve
from minimoe.models.loader import load_model
from tests.checkpoints import FAMILIES, YARN, load_reference, small_config, write_checkpoint
from tests.models.driver import edit_config, edit_tensors, load, logprobs, shard


def result(folder):
    return logprobs(load(resolve(str(folder))))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.fixture
def qwen(tmp_path):
    """A clean checkpoint and its result."""
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", rope_scaling=YARN, rope_theta=5e4)
    return folder, result(folder)


def test_shards_follow_the_index_and_ignore_strays(qwen):
    folder, expected = qwen
    wrong = {name: torch.zeros_like(t) for name, t in load_file(folder / "model.safetensors").items()}
    first, *_ = shard(folder)
    save_file(wrong | load_file(first), first)  # tensors that the index finds elsewhere
    save_file(wrong, folder / "model.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"not even safetensors")
    assert_same(result(folder), expected)


def test_one_file_ignores_strays_and_a_stale_index(qwen):
    folder, expected = qwen
    save_file({"lora": torch.zeros(1)}, folder / "adapter_model.safetensors")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(result(folder), expected)


@pytest.mark.parametrize("original", [True, False], ids=["published-names", "fused-names"])
@pytest.mark.parametrize("family", FAMILIES)
def test_as_transformers_saves_it(tmp_path, family, original):
    clean = write_checkpoint(tmp_path / "clean", family)
    saved = tmp_path / "saved"
    load_reference(clean).save_pretrained(saved, save_original_format=original, max_shard_size="300KB")
    assert_same(result(saved), result(clean))


def test_fused_fp8_experts(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", fp8=True, gpu=True)
    expected = result(folder)
    with edit_tensors(folder) as tensors:
        for name in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for fused, parts in ("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]):
                for suffix in "", "_scale_inv":
                    experts = [
                        [tensors.pop(f"{name}.{e}.{p}.weight{suffix}") for p in parts] for e in range(6)
                    ]
                    tensors[f"{name}.{fused}{suffix}"] = torch.stack([torch.cat(pair) for pair in experts])
    assert_same(result(folder), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": None, "rope_theta": None, "rope_parameters": YARN | {"rope_theta": 5e4}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}},
        {"torch_dtype": None, "dtype": "bfloat16", "num_experts": None, "num_local_experts": 6},
    ],
    ids=["rope_parameters", "yarn-pasted-beside-them", "type", "dtype"],
)
def test_config_spellings(qwen, changes):
    folder, expected = qwen
    edit_config(folder, **changes)
    assert_same(result(folder), expected)


@pytest.mark.parametrize("stored", ["embedding", "head", "both"])
def test_tied_equals_untied_with_a_copy(qwen, stored):
    folder, _ = qwen
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    expected = result(folder)
    edit_config(folder, tie_word_embeddings=True)
    with edit_tensors(folder) as tensors:
        tensors.pop({"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(stored), None)
    assert_same(result(folder), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "types", [[torch.float16], [torch.float32], [torch.float32, torch.bfloat16, torch.float16]]
)
def test_tensor_types(qwen, types, dtype):
    folder, _ = qwen
    with edit_tensors(folder) as tensors:  # keep only values that all three types hold exactly
        tensors.update({name: t.half().bfloat16() for name, t in tensors.items()})
    expected = logprobs(load(folder, dtype))
    with edit_tensors(folder) as tensors:
        tensors.update({name: t.to(types[i % len(types)]) for i, (name, t) in enumerate(tensors.items())})
    assert_same(logprobs(load(folder, dtype)), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_json_in_a_folder_with_spaces_and_accents(qwen, encoding):
    folder, expected = qwen
    shard(folder)
    edit_config(folder, _name_or_path="C:\\Modèles")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert_same(result(shutil.move(folder, folder.with_name("mes modèles [été] 2"))), expected)


def test_known_spares_are_skipped(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    expected = result(folder)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4, dtype=torch.float64)
        tensors["model.layers.3.eh_proj.weight"] = torch.ones(64, 128)
    assert_same(result(folder), expected)


@pytest.mark.parametrize(
    ("family", "spares"),
    [
        ("qwen3_5_moe_text", ["model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight"]),
        ("gemma4_text", ["model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight"]),
    ],
)
def test_a_wrapper_changes_nothing_and_its_tower_is_never_read(tmp_path, monkeypatch, family, spares):
    expected = result(write_checkpoint(tmp_path / "text", family))
    folder = write_checkpoint(tmp_path / "wrapped", family, wrapped=True)
    with edit_tensors(folder) as tensors:
        needed = sum(tensor.nbytes for tensor in tensors.values())
        tensors.update({name: torch.ones(64, 64) for name in spares})
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(n := preadv(*arguments)) or n)
    assert_same(result(folder), expected)
    assert sum(counts) == needed


@pytest.mark.parametrize("nested", [True, False])
def test_overrides_equal_an_edited_config(tmp_path, nested):
    family, yarn = "qwen3_5_moe_text", YARN | {"factor": 8.0}
    expected = result(write_checkpoint(tmp_path / "edited", family, rope_parameters=yarn))
    folder = write_checkpoint(tmp_path / "model", family, wrapped=True, rope_scaling={"rope_type": "default"})
    overrides = {"text_config": {"rope_parameters": yarn}} if nested else {"rope_parameters": yarn}
    decoder = load_model(folder, torch.device("cpu"), torch.float32, overrides=overrides)
    assert decoder.max_positions == 8192
    assert_same(logprobs(decoder), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reads_that_span_chunks(tmp_path, monkeypatch, device):
    folder = write_checkpoint(tmp_path, "olmoe", gpu=True)
    expected = logprobs(load(folder, None, device))
    monkeypatch.setattr(reader, "_CHUNK", 9_999)
    assert torch.equal(logprobs(load(folder, None, device)), expected)


def test_synthetic_shards_are_valid_safetensors(tmp_path):
    config = small_config("deepseek_v3", fp8=True, gpu=True)
    size = synth_checkpoint.write(config, tmp_path)
    torch.manual_seed(0)
    expected = {name: t.cpu() for tensors in synth_checkpoint.shards(config) for name, t in tensors.items()}
    written = {name: t for path in tmp_path.glob("*.safetensors") for name, t in load_file(path).items()}
    assert size == sum(t.nbytes for t in written.values())
    assert all(torch.equal(written[name].float(), t.float()) for name, t in expected.items())
    assert all(t.itemsize == 1 for name, t in written.items() if re.search(r"_proj\w*\.weight$", name))
    assert result(tmp_path).isfinite().all()
