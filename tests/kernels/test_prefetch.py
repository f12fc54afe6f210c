"""The real models' launch sequences keep the promise of `prefetch`, whose breach only a GPU would show."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch

from minimoe import kernels
from minimoe.engine.device import warmup
from minimoe.engine.options import EngineOptions
from minimoe.engine.startup import load
from minimoe.kernels.runtime import dispatch, jit
from minimoe.models.communicator import Communicator
from minimoe.models.host_experts import HostExperts
from tests.kernels.meta_calls import OPERATORS

CONFIGS = sorted((Path(__file__).parents[2] / "benchmarks" / "configs").glob("*.json"))
LAYERS = 6  # enough for each kind of layer in every family
# What each operator reads only after its wait. It may read all its other inputs before. A cache is read early
# only where earlier steps wrote it.
AFTER_THE_WAIT = {
    "add_norm_route": {"x", "residual", "live", "wanted"},
    "add_rms_norm": {"x", "residual"},
    "attention": {"q", "gate", "cache"},
    "gated_delta": {"x", "qkvz"},
    "grouped_linear": {"x", "source", "out"},
    "head_linear": {"x", "out"},
    "join_branches": {"rows"},
    "linear": {"x"},
    "rms_norm": {"x"},
    "rope_and_store": {"qkv", "cache"},
    "rope_and_store_latent": {"q_latent", "q_rope", "kv", "cache", "out"},
    "unpermute_add_rms_norm": {"rows"},
}
IN_PLACE = ("out", "states", "pool", "places")


def storages(value):
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage()}
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return set().union(*map(storages, value)) if isinstance(value, list | tuple) else set()


class Watcher:
    """Notes each input that is read early, although its writer may still be running."""

    def __init__(self):
        self.unfinished, self.breaches, self.early_reads = set(), set(), 0

    def __call__(self, operator, *args, **kwargs):
        name, arguments = operator.__name__, inspect.signature(operator).bind(*args, **kwargs).arguments
        if name == "grouped_mlp":  # two launches, of which the second prefetches
            x, gate_up, down, offsets, source = args
            x = self(kernels.grouped_linear, x, gate_up, offsets, source)
            return self(kernels.grouped_linear, x, down, offsets, prefetch=True, **kwargs)
        if arguments.get("prefetch"):
            early = arguments.keys() - AFTER_THE_WAIT[name]
            self.early_reads += 1
            self.breaches |= {f"{name}: {key}" for key in early if storages(arguments[key]) & self.unfinished}
        else:
            self.unfinished = set()
        result = operator(*args, **kwargs)
        written = storages(result) - storages([*args, *kwargs.values()])
        self.unfinished |= written | storages([arguments.get(key) for key in IN_PLACE])
        return result


def watch(config, folder, ranks=1, tamper=lambda watcher: watcher, host=None):
    values = json.loads(config.read_text())
    text = values.get("text_config", values)
    text["num_hidden_layers"] = LAYERS
    if "layer_types" in text:
        del text["layer_types"][LAYERS:]
    (folder / "config.json").write_text(json.dumps(values))
    watcher, options = Watcher(), EngineOptions(max_num_seqs=1, max_num_batched_tokens=16)
    with jit.collecting("sm_90a"):
        communicator = Communicator(0, ranks) if ranks > 1 else None
        runner, _ = load(folder, torch.device("meta"), options, communicator, host=host)
        with dispatch.intercepting(tamper(watcher)):
            warmup.run_largest_graph_step(runner)
    return watcher


def test_every_operator_that_prefetches_is_described():
    prefetching = {
        name for name in OPERATORS if "prefetch" in inspect.signature(getattr(kernels, name)).parameters
    }
    assert prefetching == set(AFTER_THE_WAIT)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_no_input_is_read_before_it_is_written(config, ranks, tmp_path):
    watcher = watch(config, tmp_path, ranks)
    assert watcher.early_reads >= 5 * LAYERS and not watcher.breaches


@pytest.mark.parametrize("model", ["gpt-oss-120b", "gemma-4-26b-a4b"])
def test_host_experts_are_not_read_before_they_are_fetched(model, tmp_path):
    config = next(path for path in CONFIGS if path.stem == model)
    assert not watch(config, tmp_path, host=HostExperts(torch.device("meta"))).breaches


def test_experts_that_did_not_wait_for_the_router_would_be_a_breach(tmp_path):
    def tamper(watcher):
        def always_prefetching(operator, *args, **kwargs):
            if operator.__name__ != "grouped_mlp":
                return watcher(operator, *args, **kwargs)
            x, gate_up, down, offsets, source = args
            x = watcher(kernels.grouped_linear, x, gate_up, offsets, source, prefetch=True)
            return watcher(kernels.grouped_linear, x, down, offsets, prefetch=True)

        return always_prefetching

    config = next(path for path in CONFIGS if path.stem == "gpt-oss-20b")
    breaches = watch(config, tmp_path, tamper=tamper).breaches
    assert {"grouped_linear: offsets", "unpermute_add_rms_norm: weights"} <= breaches
