"""Each rank's share of a model. The ranks are threads here, which start in no time, over the real Gloo."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from benchmarks.synth_checkpoint import CONFIGS
from minimoe import LLM, SamplingParams
from minimoe.checkpoint.headers import read_headers
from minimoe.engine.options import EngineOptions
from minimoe.engine.precompile import compile_model
from minimoe.engine.ranks.link import Link
from minimoe.engine.ranks.place import Place
from minimoe.kernels.runtime import jit
from minimoe.models.communicator import Communicator
from minimoe.models.loader import check_split, load_model
from tests.checkpoints import FAMILIES, small_config, write_checkpoint
from tests.engine.drive import run, start
from tests.models.driver import edit_tensors, load, logprobs

CPU = torch.device("cpu")
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
SPLITS = {
    **{f"{family}, a head each": (4, family, {}) for family in FAMILIES},
    "MXFP4 experts, unevenly": (3, "gpt_oss", SIX_HEADS | {"num_local_experts": 5}),
    "plain stacked experts": (2, "gpt_oss", {"quantization_config": None, "num_local_experts": 3}),
    "tied": (3, "granitemoe", SIX_HEADS | {"tie_word_embeddings": True}),
    "ranks past the vocabulary": (4, "mixtral", {"vocab_size": 100}),
    "clipped and biased": (2, "olmoe", {"clip_qkv": 0.5, "attention_bias": True}),
    "FP8": (4, "qwen3_moe", {"gpu": True, "fp8": True}),
    "FP8, ragged dense layer": (2, "qwen3_moe", {"gpu": True, "fp8": True, "mlp_only_layers": [0]}),
    "FP8, heads within a block": (4, "qwen3_moe", {"fp8": True, "head_dim": 64, "mlp_only_layers": [1]}),
    "FP8 latent": (2, "deepseek_v3", {"gpu": True, "fp8": True, "num_attention_heads": 2}),
    "FP8 DeltaNet": (2, "qwen3_5_moe_text", {"gpu": True, "fp8": True, "wrapped": True}),
    "a wide shared expert": (2, "qwen3_next", {"shared_expert_intermediate_size": 56}),
    "biased latent": (2, "deepseek_v2", {"attention_bias": True}),
    "shared experts on two ranks": (4, "deepseek_v2", {"n_routed_experts": 3, "n_shared_experts": 3}),
    "only an FP8 shared expert": (
        4,
        "deepseek_v2",
        {"gpu": True, "fp8": True, "num_attention_heads": 4, "n_routed_experts": 2, "intermediate_size": 512},
    ),
}


def on_ranks(size, work):
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        links = list(pool.map(lambda rank: Link(store, Place(rank, size, rank, size), CPU), range(size)))
        return list(pool.map(work, links))


@pytest.mark.parametrize("split", SPLITS)
def test_shares_add_up_to_the_model(split, tmp_path):
    size, family, changes = SPLITS[split]
    folder = write_checkpoint(tmp_path, family, **changes)
    check_split(folder, size)
    shares = [load_model(folder, CPU, torch.float32, Communicator(rank, size)) for rank in range(size)]
    assert max(share.nbytes for share in shares) < load(folder).nbytes  # and none fails while others wait

    def score(decoder):
        return logprobs(decoder, [(37 * i) % decoder.vocab_size for i in range(40)], cuts=[30, 31], padding=2)

    first, *others = on_ranks(
        size, lambda link: score(load_model(folder, CPU, torch.float32, link.communicator))
    )
    torch.testing.assert_close(first, score(load(folder)), atol=2e-4, rtol=0)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_what_every_rank_needs_is_read_twice(family, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, family, q_lora_rank=48, num_global_key_value_heads=2)
    counts, preadv = torch.zeros((folder / "model.safetensors").stat().st_size), os.preadv

    def counted(descriptor, buffers, offset):
        counts[offset : offset + (size := preadv(descriptor, buffers, offset))] += 1
        return size

    monkeypatch.setattr(os, "preadv", counted)
    for rank in range(2):
        load_model(folder, CPU, communicator=Communicator(rank, 2))
    repeated = ("embed_tokens", "layernorm", "model.norm", ".gate.", ".router.", "_a_proj")
    repeated += ("linear_attn.norm", "shared_expert_gate", "layer_scalar")
    repeated += ("q_norm", "k_norm") if family != "olmoe" else ()
    for name, tensor in read_headers(folder).items():
        times = counts[tensor.offset : tensor.offset + tensor.nbytes].unique().tolist()
        assert times == [2 if any(part in name for part in repeated) else 1], name


def test_one_rank_calls_no_collective_unless_it_is_asked_to(tmp_path, monkeypatch):
    calls, original = [], Communicator._run
    monkeypatch.setattr(
        Communicator, "_run", lambda *arguments: (calls.append(arguments[1]), original(*arguments))
    )
    folder, request = write_checkpoint(tmp_path, "olmoe"), ([1, 2, 3], SamplingParams(max_tokens=4, seed=0))
    alone = run(start(folder, dtype="float32", tensor_parallel_size=1), [request])
    assert not calls
    engine = start(folder, dtype="float32", as_rank=True)
    assert run(engine, [request]) == alone
    engine.close()
    assert calls.count("allreduce") == 4 * 2 * 3  # steps, layers, and sums in a layer


def test_a_rank_checks_the_tensors_of_the_others_too(tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral")
    with edit_tensors(folder) as tensors:
        del tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    with pytest.raises(ValueError, match=r"lacks the tensor .*experts\.3\.w2"):
        load_model(folder, CPU, communicator=Communicator(0, 2))


def test_messages_of_any_length_arrive_in_order():
    messages = [None, *(b"x" * length for length in (*range(4060, 4100), 10**6)), True]

    def work(link):
        received = [link.receive() if link.place.rank else link.send(m) or m for m in messages]
        return received, link.least(2**40 - link.place.rank)

    assert on_ranks(3, work) == [(messages, 2**40 - 2)] * 3


@pytest.mark.parametrize(
    ("family", "changes", "size", "reason", "sizes"),
    [
        ("gpt_oss", {}, 3, "4 attention heads", "1, 2, 4"),
        ("gpt_oss", {}, 8, "4 attention heads", "1, 2, 4"),
        ("qwen3_moe", SIX_HEADS, 2, "3 KV heads", "1, 3, 6"),
        ("qwen3_next", {"linear_num_key_heads": 2}, 4, "2 DeltaNet key heads", "1, 2"),
        ("mixtral", {"num_local_experts": 3}, 4, "3 experts", "1, 2"),
        ("deepseek_v3", {"gpu": True, "fp8": True}, 4, "320 columns of a dense layer", "1, 2"),
        (
            "qwen3_moe",
            SIX_HEADS | {"fp8": True, "head_dim": 96, "num_key_value_heads": 6},
            2,
            "block of 128",
            "1",
        ),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_can(
    family, changes, size, reason, sizes, tmp_path
):
    folder = write_checkpoint(tmp_path, family, **changes)
    with pytest.raises(
        ValueError, match=f"tensor_parallel_size is {size}, but .*{reason}.*that work: {sizes}$"
    ):
        LLM(folder, tensor_parallel_size=size, device="cpu", skip_tokenizer_init=True)


def test_more_ranks_than_cards_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small_config("gpt_oss")))
    with pytest.raises(ValueError, match=r"3 CUDA devices; sizes that work: 1, 2$"):
        check_split(tmp_path, 4, cards=3)


@pytest.mark.parametrize(("size", "room_for", "sizes"), [(1, 2, "2, 4"), (2, 4, "4")])
def test_a_share_too_large_for_its_card_names_the_sizes_that_fit(
    size, room_for, sizes, tmp_path, monkeypatch
):
    folder = write_checkpoint(tmp_path, "mixtral")
    free = load_model(folder, CPU, communicator=Communicator(0, room_for)).nbytes
    monkeypatch.setattr("minimoe.models.fit._gpu_bytes", lambda device: free)
    with pytest.raises(ValueError, match=f"does not fit.*tensor_parallel_size of {sizes}$"):
        load_model(folder, torch.device("cuda"), communicator=Communicator(0, size) if size > 1 else None)


@pytest.mark.parametrize("size", [0, -1, 1.5, "2", True])
def test_a_size_must_be_a_whole_number(size, tmp_path):
    with pytest.raises(ValueError, match="tensor_parallel_size"):
        LLM(tmp_path, tensor_parallel_size=size)


def test_compiling_ahead_covers_every_rank(tmp_path, monkeypatch):
    config = json.loads((CONFIGS / "deepseek-v2-lite.json").read_text()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = set()
    monkeypatch.setattr(jit, "build", lambda kernels, arch: names.update(kernel.name for kernel in kernels))
    compile_model(str(tmp_path), "sm_90a", EngineOptions(tensor_parallel_size=4))
    assert {name for name in names if name.startswith("order_rows")} == {"order_rows<17>", "order_rows<16>"}
    assert "rope_and_store_latent<4, bf16>" in names
