"""Experts in host memory, through the kernels, the graphs and the start-up that chooses them."""

import logging
import random
from contextlib import closing

import pytest
import torch

from benchmarks import synth_checkpoint
from minimoe.engine.device.memory import reclaim
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.models.host_experts import HostDecoder, HostExperts
from minimoe.models.loader import load_model
from tests.checkpoints import load_reference, reference_logprobs, write_checkpoint
from tests.engine.drive import run, runner_of
from tests.models.driver import IDS, logprobs

pytestmark = pytest.mark.gpu

CARD = torch.device("cuda", 0)
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 2304, "enable_prefix_caching": False}
INT4 = synth_checkpoint.read_config("qwen3-30b-a3b-int4")["quantization_config"]
NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "ignore": ["lm_head", "*attn*", "*shared*", "*gate"],
}
MODELS = {
    "plain": ("gemma4_text", {}),
    "FP8, shared experts among the others": ("deepseek_v3", {"fp8": True}),
    "INT4": ("qwen3_moe", {"quantization_config": INT4, "num_hidden_layers": 4}),
    "NVFP4, a plain shared expert apart": (
        "glm4_moe",
        {"quantization_config": NVFP4, "num_hidden_layers": 4},
    ),
}


def load_apart(folder, slots):
    host = HostExperts(CARD)
    decoder = load_model(folder, CARD, host=host)
    host.allocate(host._pool_bytes([slots] * len(host.layers)))
    torch.cuda.synchronize()
    return decoder


@pytest.mark.parametrize("model", MODELS)
def test_a_model_gives_a_resident_ones_bits(model, tmp_path, monkeypatch):
    monkeypatch.setattr("minimoe.models.host_experts._SMALL_STEP", 8)
    family, changes = MODELS[model]
    folder = write_checkpoint(tmp_path, family, gpu=True, **changes)
    expected = logprobs(load_model(folder, CARD), cuts=range(64, 70))
    assert expected.isfinite().all()
    for slots in 0, 3:
        assert torch.equal(logprobs(load_apart(folder, slots), cuts=range(64, 70)), expected)


def test_shared_experts_in_another_format_are_within_the_bf16_bound(tmp_path):
    family, changes = MODELS["NVFP4, a plain shared expert apart"]
    folder = write_checkpoint(tmp_path, family, gpu=True, **changes)
    decoder = load_model(folder, CARD)
    experts = decoder.layers[-1].feed_forward
    assert (experts.stack.down.format, experts.apart.down.format) == ("nvfp4", "plain")
    exact = reference_logprobs(load_reference(folder), IDS)
    bound = 1.5 * (reference_logprobs(load_reference(folder, torch.bfloat16), IDS) - exact).abs().mean()
    assert (logprobs(decoder, cuts=range(64, 70)) - exact).abs().mean() <= bound


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts take 1.6 GiB, and little else takes anything."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_local_experts": 128, "num_hidden_layers": 8}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", gpu=True, **sizes)


def answers(engine):
    """A step that streams, then mixed and decoding graphs, and a scored prompt."""
    draw = random.Random(0)
    params = SamplingParams(max_tokens=20, logprobs=1, seed=0, ignore_eos=True)
    batch = [(draw.choices(range(500), k=length), params) for length in (2900, 1, 40, 300)]
    scored = batch[0][0][:2200], SamplingParams(max_tokens=1, prompt_logprobs=1, seed=0)
    results = run(engine, batch, staggered=True) + run(engine, [scored])
    assert not any(answer.error for answer in results)
    return [(answer.tokens, answer.logprobs, list(answer.prompt_logprobs or [])) for answer in results]


@pytest.fixture(scope="module")
def resident(folder):
    """What a model that fits answers, and the bytes of its weights."""
    with closing(Engine(str(folder), EngineOptions(kv_cache_tokens=8192, **SMALL))) as engine:
        assert not isinstance(runner_of(engine).model, HostDecoder)
        return answers(engine), runner_of(engine).model.nbytes


@pytest.fixture
def small_card(monkeypatch):
    """Makes the card look as if it had so many bytes, and no other user. Returns what has been taken."""

    def shrink(nbytes):
        reclaim()
        before = torch.cuda.memory_reserved()

        def taken():
            return torch.cuda.memory_reserved() - before

        total = torch.cuda.get_device_properties(CARD).total_memory
        torch.cuda.set_per_process_memory_fraction((before + nbytes) / total, CARD)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (nbytes - taken(), nbytes))
        return taken

    yield shrink
    torch.cuda.set_per_process_memory_fraction(1.0, CARD)


@pytest.mark.parametrize(
    ("card", "options", "reason"),  # the card in units of the weights
    [
        (2, {"gpu_memory_utilization": 0.4}, "the weights take 1.6 GiB"),
        (2, {"gpu_memory_utilization": 0.55, "kv_cache_tokens": 8192}, "too little for steps and the cache"),
        (1.01, {"kv_cache_tokens": 8192}, "cannot hold the weights and the largest step"),
    ],
)
def test_weights_that_do_not_fit_go_to_the_host(folder, resident, small_card, caplog, card, options, reason):
    expected, weights = resident
    taken = small_card(int(card * weights))
    share = options.get("gpu_memory_utilization", 0.92) * card * weights
    with caplog.at_level(logging.INFO, "minimoe"):
        engine = Engine(str(folder), EngineOptions(**options, **SMALL))
    with closing(engine):
        assert "Keeping the experts in host memory" in caplog.text and reason in caplog.text
        assert "Experts: 1.6 GiB in host memory" in caplog.text
        assert runner_of(engine).graphs and engine.stats().expert_misses == 0
        assert answers(engine) == expected
        assert engine.stats().expert_hits > 0 and engine.stats().expert_misses > 0
        assert share - 2**29 < taken() <= share
    reclaim()
    assert taken() < share / 8


def test_smaller_steps_come_before_host_experts(folder, resident, small_card, caplog):
    small_card(resident[1] + 2**30)
    with caplog.at_level(logging.INFO, "minimoe"), closing(Engine(str(folder), EngineOptions())) as engine:
        assert "Trying steps of at most 256 requests and 4,096 tokens" in caplog.text
        assert not isinstance(runner_of(engine).model, HostDecoder) and answers(engine)


@pytest.mark.parametrize(
    ("card", "options", "message"),
    [
        (0.8, {"enable_host_experts": False}, "its weights take 1.6"),
        (0.2, {}, "even with its experts in host"),
    ],
)
def test_what_cannot_fit_is_refused(folder, resident, small_card, card, options, message):
    small_card(int(card * resident[1]))
    with pytest.raises(ValueError, match=f"does not fit: {message}"):
        Engine(str(folder), EngineOptions(**options, **SMALL))
