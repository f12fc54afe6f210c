"""With its experts in host memory, a model gives a resident one's bits. The CPU runs the same tables."""

import pytest
import torch

from minimoe import kernels
from minimoe.checkpoint.files import CheckpointError
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.models import fit, host_experts
from minimoe.models.host_experts import HostExperts
from minimoe.models.loader import load_model
from tests.checkpoints import FAMILIES, write_checkpoint
from tests.engine.drive import run
from tests.engine.speculating import always_draft, guessable_checkpoint
from tests.models.driver import IDS, load, logprobs
from tests.models.test_formats import write_case
from tests.parallel.test_shares import on_ranks

CPU = torch.device("cpu")
CUTS = (20, 22, 23, 24)  # a step that streams, and then some that fetch on demand


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(host_experts, "_SMALL_STEP", 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", num_hidden_layers=6)


def load_apart(folder, slots=2, communicator=None, **options):
    """With room for the overflows and for `slots` experts a layer."""
    host = HostExperts(CPU)
    decoder = load_model(folder, CPU, torch.float32, communicator, host=host, **options)
    host.allocate(host._pool_bytes([min(slots, layer.experts) for layer in host.layers]))
    return decoder


def score(decoder):
    return logprobs(decoder, IDS[:25], CUTS, padding=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_same_bits(family, tmp_path):
    folder = write_checkpoint(tmp_path, family)
    assert torch.equal(score(load_apart(folder)), score(load(folder)))


@pytest.mark.parametrize("case", ["awq", "nvidia-gemma", "fp8-static", "every-one-its-own"])
def test_every_format_gives_the_same_bits(case, tmp_path):
    folder = write_case(tmp_path, case)
    assert torch.equal(score(load_apart(folder)), score(load(folder)))


@pytest.mark.parametrize("slots", [0, 1, 5, 6])
def test_any_number_of_slots_gives_the_same_bits(folder, slots):
    decoder = load_apart(folder, slots)
    assert decoder.host.slots == [slots] * 6
    assert torch.equal(score(decoder), score(load(folder)))
    hits, misses = decoder.host.counts.tolist()
    assert (hits > 0, misses > 0) == (slots > 0, slots < 6)


def test_ranks_give_the_same_bits(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v2", n_routed_experts=3, n_shared_experts=3)
    resident = on_ranks(2, lambda link: score(load_model(folder, CPU, torch.float32, link.communicator)))
    apart = on_ranks(2, lambda link: score(load_apart(folder, 1, link.communicator)))
    assert all(map(torch.equal, apart, resident))


def test_a_pool_takes_what_it_is_given_and_no_more(folder):
    decoder = load_apart(folder, 0)
    host = decoder.host
    size = host.layers[0].size
    assert len(host.pool) == 2 * 6 * size and decoder.nbytes == load(folder).nbytes - 4 * 6 * size
    for room in range(12 * size, 38 * size, size // 2):
        host.allocate(room)
        assert min(room - size + 1, 36 * size) <= len(host.pool) <= room
        assert max(host.slots) - min(host.slots) <= 1


def test_a_large_step_fetches_each_layer_before_the_one_before_it_multiplies(folder, monkeypatch):
    events = []
    fetch, product = kernels.fetch_experts, kernels.grouped_mlp

    def fetching(*tensors, **sizes):
        events.append("ahead" if len(tensors) == 5 else "chosen")
        fetch(*tensors, **sizes)

    def multiplying(*args, **kwargs):
        events.append("product")
        return product(*args, **kwargs)

    monkeypatch.setattr(kernels, "fetch_experts", fetching)
    monkeypatch.setattr(kernels, "grouped_mlp", multiplying)
    logprobs(load_apart(folder), IDS[:17], [9])
    large = ["chosen", *["ahead", "product"] * 4, "product", "chosen", "product"]
    assert events == large + ["chosen", "product"] * 6


def test_the_engine_counts_hits_and_misses(folder):
    options = EngineOptions(device="cpu", dtype="float32", kv_cache_tokens=64, max_model_len=64)
    request = [([5], SamplingParams(temperature=0, max_tokens=10))]
    apart = Engine(str(folder), options, decoder=load_apart(folder, 3))
    resident = Engine(str(folder), options)
    assert run(apart, request) == run(resident, request)
    stats = apart.stats()
    assert stats.expert_hits + stats.expert_misses == 10 * 6 * 2 and min(
        stats.expert_hits, stats.expert_misses
    )
    assert resident.stats().expert_hits == resident.stats().expert_misses == 0


def test_a_next_token_layer_has_host_experts_too(tmp_path):
    folder = guessable_checkpoint(tmp_path, "qwen3_5_moe_text", True)
    options = EngineOptions(
        device="cpu", dtype="float32", kv_cache_tokens=256, speculative_config={"method": "mtp"}
    )
    request = [(IDS[:20], SamplingParams(temperature=0, max_tokens=12, logprobs=1))]
    decoder = load_apart(folder, predicts=True)
    assert len(decoder.host.layers) == len(decoder.layers) + 1
    apart = always_draft(Engine(str(folder), options, decoder=decoder))
    assert run(apart, request) == run(always_draft(Engine(str(folder), options)), request)


def test_too_little_host_memory_says_by_how_much(folder, monkeypatch):
    experts = load_apart(folder).host.nbytes
    ranks = 3 * 2**30 // experts
    monkeypatch.setattr(fit, "host_bytes", lambda: 2**30)
    with pytest.raises(
        CheckpointError, match=r"experts take 3.00 GiB, which is 2.00 GiB more than the host's 1"
    ):
        load_model(folder, CPU, torch.float32, host=HostExperts(CPU, ranks))
