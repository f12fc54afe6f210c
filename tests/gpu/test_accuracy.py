"""Real layer shapes, through the kernels and graphs, against transformers. Run with -s for the figures."""

import json
import shutil

import pytest
import torch

from benchmarks import synth_checkpoint
from tests.engine.accuracy import check_accuracy

pytestmark = pytest.mark.gpu

LAYERS = {
    "gpt-oss-20b": 2,
    "granite-3.1-1b-a400m": 4,
    "qwen3-30b-a3b": 2,
    "deepseek-v2-lite": 3,
    "qwen3-30b-a3b-fp8": 2,
    "moonlight-16b-a3b": 3,
    "mixtral-8x7b": 1,
    "olmoe-1b-7b": 2,
}


@pytest.mark.parametrize("model", LAYERS)
def test_logprobs_are_within_the_bf16_bound(model, tmp_path):
    config = json.loads((synth_checkpoint.CONFIGS / f"{model}.json").read_text())
    config["num_hidden_layers"] = LAYERS[model]
    if "layer_types" in config:
        del config["layer_types"][LAYERS[model] :]
    print(f"\n{model}")
    try:
        synth_checkpoint.write(config, tmp_path)
        check_accuracy(tmp_path, "cuda", long=2100)  # longer than any graph
    finally:
        shutil.rmtree(tmp_path)
        torch.cuda.empty_cache()
