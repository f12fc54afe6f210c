import json
import random

import pytest
import torch

from benchmarks.synth_checkpoint import CONFIGS
from minimoe.engine import warmup
from minimoe.engine.options import EngineOptions
from minimoe.engine.precompile import compile_model
from minimoe.engine.startup import load
from minimoe.engine.step import Score
from minimoe.kernels import jit


@pytest.mark.parametrize("model", ["gpt-oss-20b", "deepseek-v2-lite"])
def test_a_config_alone_names_the_kernels_of_any_step(model, tmp_path, monkeypatch):
    config = json.loads((CONFIGS / f"{model}.json").read_text()) | {"num_hidden_layers": 2}
    if "layer_types" in config:
        del config["layer_types"][2:]
    (tmp_path / "config.json").write_text(json.dumps(config))
    built = set()
    monkeypatch.setattr(jit, "build", lambda kernels, arch: built.update(kernels))
    compile_model(str(tmp_path), "sm_90a")

    draw = random.Random(0)
    with jit.collecting("sm_90a") as used:
        runner, _ = load(tmp_path, torch.device("meta"), EngineOptions())
        for _ in range(40):
            tokens = round(2 ** draw.uniform(0, 14))
            rows = draw.randint(1, min(tokens, runner.shapes.slots))
            hidden = runner.run_model(runner.shapes.of(tokens, rows))
            runner.sampler.score(hidden, Score(0, [0] * min(tokens, 700), draw.randint(0, 128)))
        warmup.run_largest_step(runner, 128)
    assert len(used) > 15 and not used - built
