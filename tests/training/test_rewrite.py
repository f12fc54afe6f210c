"""A model that has taken new tensors has the bytes of one that was loaded from them."""

import copy
import random
import shutil
from dataclasses import is_dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import synth_checkpoint
from minimoe.engine.training.names import Names
from minimoe.engine.training.rewrite import rewrite
from minimoe.engine.training.sleep import Parked
from minimoe.models.communicator import Communicator
from minimoe.models.decoder import tensors
from minimoe.models.loader import load_model
from tests.checkpoints import FAMILIES, load_reference, write_checkpoint
from tests.models import quantize as q
from tests.models.driver import edit_tensors, logprobs

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def read(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def update(model, named):
    names = Names(model.blueprint)
    return [rewrite(model, model.blueprint, names, batch) for batch in names.batches(named.items())] == [True]


def contents(part):
    if isinstance(part, torch.Tensor):
        return part.to_dense().contiguous().view(-1).view(torch.uint8).cpu().numpy().tobytes()
    if is_dataclass(part):
        return {name: contents(field) for name, field in vars(part).items() if name != "blueprint"}
    return list(map(contents, part)) if isinstance(part, list | tuple) else part


def check_in_two_halves(old, new, place, **options):
    """Give a random half of the modules, and then the rest. Compare with a fresh model after each."""
    device = torch.device(place)
    model = load_model(old, device, **options)
    addresses = [x.data_ptr() for x, _ in tensors(model) if x.is_cuda]
    given = read(new)
    modules = sorted({name.rpartition(".")[0] for name in given})
    chosen = set(random.Random(0).sample(modules, len(modules) // 2))
    first = {name: t for name, t in given.items() if name.rpartition(".")[0] in chosen}
    mixed = shutil.copytree(old, old.with_name("mixed"))
    save_file(read(old) | first, mixed / "model.safetensors")
    (mixed / "model.safetensors.index.json").unlink(missing_ok=True)
    for named, folder in (first, mixed), ({n: t.to(device) for n, t in given.items() if n not in first}, new):
        update(model, named)
        is_fresh = contents(model) == contents(load_model(folder, device, **options))
        assert is_fresh
    assert [x.data_ptr() for x, _ in tensors(model) if x.is_cuda] == addresses


def two_checkpoints(root, family, **changes):
    return [write_checkpoint(root / str(seed), family, seed=seed, **changes) for seed in range(2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_some_tensors_and_then_the_rest(family, place, tmp_path):
    check_in_two_halves(*two_checkpoints(tmp_path, family, gpu=place == "cuda"), place)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("deepseek_v3", {"fp8": True, "gpu": True, "num_hidden_layers": 1, "first_k_dense_replace": 0}, {}),
        ("gemma4_text", {"wrapped": True}, {"invariant": True}),
        ("gpt_oss", {"quantization_config": None}, {"invariant": True}),
        ("qwen3_5_moe_text", {"mtp": True}, {"predicts": True}),
        ("glm4_moe", {"mtp": True}, {"predicts": True}),
        ("qwen3_next", {}, {"communicator": Communicator(1, 2)}),
        ("granitemoe", {"tie_word_embeddings": True}, {"communicator": Communicator(1, 2)}),
        (
            "olmoe",
            {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1},
            {},
        ),  # oneDNN's layout
    ],
)
def test_other_layouts(family, changes, options, place, tmp_path):
    folders = two_checkpoints(tmp_path, family, **{"gpu": place == "cuda"} | changes)
    check_in_two_halves(*folders, place, **options)


@pytest.mark.parametrize("model", ["qwen3.6-35b-a3b-nvfp4", "qwen3-30b-a3b-int4"])
def test_published_formats(model, place, tmp_path):
    config = synth_checkpoint.read_config(model, layers=2)
    small = {"hidden_size": 128, "vocab_size": 520, "num_experts": 8, "max_position_embeddings": 70}
    config.get("text_config", config).update(small, num_attention_heads=4, moe_intermediate_size=128)
    for seed in range(2):
        torch.manual_seed(seed)
        synth_checkpoint.write(config, tmp_path / str(seed))
    check_in_two_halves(tmp_path / "0", tmp_path / "1", place)


@pytest.mark.parametrize(("packer", "scheme"), [(q.awq(32), AWQ), (q.gptq(32), GPTQ)])
def test_formats_with_zero_points(packer, scheme, place, tmp_path):
    folders = two_checkpoints(tmp_path, "qwen3_moe")
    packed = [q.quantize(x, x.with_suffix(".q"), {q.PROJECTIONS: packer}, scheme) for x in folders]
    check_in_two_halves(*packed, place)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "deepseek_v3", "gemma4_text"])
def test_a_transformers_models_float32_is_not_rounded(family, tmp_path):
    folder = write_checkpoint(tmp_path / "old", family, wrapped=family == "gemma4_text")
    model = load_model(folder, torch.device("cpu"), torch.float32)
    trained = load_reference(folder)
    for parameter in trained.parameters():
        parameter.data *= 1 + torch.randn_like(parameter) / 8
    update(model, trained.state_dict())
    trained.save_pretrained(tmp_path / "new")
    assert torch.equal(logprobs(model), logprobs(load_model(tmp_path / "new", model.device, torch.float32)))


def test_experts_one_by_one_go_into_a_fused_stack(tmp_path):
    old, new = two_checkpoints(tmp_path, "qwen3_5_moe_text")
    model = load_model(old, torch.device("cpu"))
    update(model, dict(q._one_by_one(read(new))))
    assert contents(model) == contents(load_model(new, model.device))


def test_numbers_that_graphs_hold_are_updated_and_reported(place, tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", gpu=place == "cuda")
    model = load_model(folder, torch.device(place))
    assert not update(model, read(folder))
    with edit_tensors(folder) as stored:
        stored["model.layers.1.mlp.experts.down_proj_scales"][0, 0, 0] = 135
    assert update(model, read(folder)) == (place == "cuda")  # only the GPU's layout has a factor
    with edit_tensors(folder) as stored:
        stored["model.layers.0.self_attn.k_scale"] = torch.tensor(0.5)
    assert update(model, read(folder))
    assert not update(model, {"model.layers.0.input_layernorm.weight": stored["model.norm.weight"]})
    assert model.layers[0].mixer.cache_scales == (0.5, 1.0)
    assert contents(model.layers[1]) == contents(load_model(folder, model.device).layers[1])


@pytest.mark.parametrize("keep_matrices", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "deepseek_v3"])
def test_parking_empties_every_storage(family, keep_matrices, place, tmp_path):
    folder = write_checkpoint(tmp_path, family, gpu=place == "cuda")
    fresh = load_model(folder, torch.device(place))
    model = replace(copy.deepcopy(fresh), blueprint=fresh.blueprint)  # NumPy's memory cannot be resized
    parked = Parked(model, keep_matrices)
    assert not any(x.untyped_storage().nbytes() for x, _ in tensors(model))
    parked.restore()
    if not keep_matrices:
        assert not model.embedding.any()
        buffers = "e_score_correction_bias", "layer_scalar"
        update(model, {name: t for name, t in read(folder).items() if not name.endswith(buffers)})
    is_fresh = contents(model) == contents(fresh)
    assert is_fresh
