"""`minimoe check` passes on sound operators, and names one that is made wrong."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.synth_checkpoint import CONFIGS
from minimoe import kernels
from minimoe.cli import main
from minimoe.kernels.runtime import cache, jit
from minimoe.kernels.runtime.dispatch import operator
from tests.checkpoints import small_config


@pytest.fixture
def check(tmp_path, capsys):
    """Check a model that has only a config: the status, the operators that were blamed, and the report."""

    def check(config, device="cpu"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status = main(["check", str(tmp_path), "--device", device, "--traceback"])
        report = capsys.readouterr().out
        print(report)
        return status, re.findall(r"^(\w+) .*WRONG", report, re.MULTILINE), report

    return check


@pytest.mark.parametrize(
    ("family", "fp8", "particular"),
    [
        ("gpt_oss", False, "layers 0, 1,"),
        ("deepseek_v3", True, "rope_and_store_latent"),
        ("qwen3_5_moe_text", False, "gated_delta"),
        ("gemma4_text", False, "join_branches"),
    ],
)
def test_the_cpus_operators_pass(check, family, fp8, particular):
    status, blamed, report = check(small_config(family, fp8=fp8))
    assert (status, blamed) == (0, [])
    assert all(word in report for word in (particular, "grouped_mlp", "sample", "mask_logits", "Passed"))


def one_value_off(result, *_, **__):
    result[-1, -1] += result[-1].abs().max()


def one_entry_misplaced(result, qkv, positions, cos_sin, pages, locations, **__):
    pages[locations[0] // kernels.PAGE_SIZE, 1, 0, locations[0] % kernels.PAGE_SIZE] *= -1


def wrong_experts_for_one_token(result, x, *_, **__):
    if len(x) == 1:
        order = result[3]
        experts = (torch.bucketize(order.rows, order.offsets, right=True) % (len(order.offsets) - 1)).int()
        for part, other in zip(order, kernels.order_rows(experts, len(order.offsets) - 1), strict=True):
            part.copy_(other)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("grouped_mlp", one_value_off),
        ("attention", lambda result, *_, **__: result.mul_(1.03)),
        ("rope_and_store", one_entry_misplaced),
        ("add_norm_route", wrong_experts_for_one_token),
    ],
)
def test_an_operator_that_is_made_wrong_is_blamed_alone(check, monkeypatch, name, spoil):
    sound = getattr(kernels, name)

    @functools.wraps(sound)
    def spoilt(*args, **kwargs):
        result = sound(*args, **kwargs)
        spoil(result, *args, **kwargs)
        return result

    monkeypatch.setattr(kernels, name, operator(spoilt))
    assert check(small_config("qwen3_moe"))[:2] == (1, [name])


@pytest.mark.parametrize(("skipped", "blamed"), [(True, []), (False, ["logprobs"])])
def test_only_the_logprobs_that_were_asked_for_count(check, monkeypatch, skipped, blamed):
    sound = kernels.logprobs

    @functools.wraps(sound)
    def spoilt(*args, counts=None):
        results = sound(*args, counts=counts)
        for result in results if counts is not None else ():
            result[(counts < 0) == skipped] = 77
        return results

    monkeypatch.setattr(kernels, "logprobs", operator(spoilt))
    assert check(small_config("qwen3_moe"))[1] == blamed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model", ["gpt-oss-20b", "deepseek-v2-lite", "qwen3.6-35b-a3b-fp8", "gemma-4-26b-a4b"]
)
def test_the_cards_kernels_pass(check, model):
    assert check(json.loads((CONFIGS / f"{model}.json").read_text()), "cuda")[:2] == (0, [])


@pytest.mark.gpu
def test_a_kernel_that_is_made_wrong_is_blamed(check, tmp_path, monkeypatch):
    sources = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels")
    file = sources / "attention/rope.cu"
    assert "a * cos - b * sin" in file.read_text()
    file.write_text(file.read_text().replace("a * cos - b * sin", "a * cos + b * sin"))
    monkeypatch.setattr(cache, "_SOURCES", sources)
    try:
        forget_kernels()
        assert check(small_config("qwen3_moe", gpu=True), "cuda")[:2] == (1, ["rope_and_store"])
    finally:
        forget_kernels()


def forget_kernels():
    cache._source_digest.cache_clear()
    jit._load.cache_clear()
    jit._starter.cache_clear()
