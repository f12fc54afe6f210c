"""Real layer shapes, through the kernels and graphs, against transformers. Run with -s for the figures."""

import contextlib
import shutil

import pytest
import torch

from benchmarks import synth_checkpoint
from tests.engine.accuracy import check_accuracy, check_long_prompt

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
    "qwen3.6-35b-a3b": 2,
    "qwen3.6-35b-a3b-fp8": 2,
    "gemma-4-26b-a4b": 2,
    "glm-4.7-flash": 3,
    "qwen3-next-80b-a3b": 2,
    "glm-4.5-air": 2,
    "qwen3.6-35b-a3b-nvfp4": 2,
    "qwen3-30b-a3b-int4": 2,
}
# The reference takes its time over each gigabyte, and other cases have vocabularies of full size.
SMALL_VOCABULARY = {"vocab_size": 32768, "bos_token_id": None, "eos_token_id": None}


@contextlib.contextmanager
def checkpoint(folder, model, layers, **changes):
    config = synth_checkpoint.read_config(model, layers)
    config.get("text_config", config).update(changes)
    print(f"\n{model}")
    try:
        synth_checkpoint.write(config, folder)
        yield folder
    finally:
        shutil.rmtree(folder)
        torch.cuda.empty_cache()


@pytest.mark.parametrize("model", LAYERS)
def test_logprobs_are_within_the_bf16_bound(model, tmp_path):
    changes = SMALL_VOCABULARY if model in ("qwen3-next-80b-a3b", "glm-4.5-air") else {}
    with checkpoint(tmp_path, model, LAYERS[model], **changes) as folder:
        check_accuracy(folder, "cuda", long=2100)  # longer than any graph


def test_deltanet_does_not_drift_over_a_long_prompt(tmp_path):
    with checkpoint(tmp_path, "qwen3.6-35b-a3b", 4, num_experts=16, **SMALL_VOCABULARY) as folder:
        check_long_prompt(folder, "cuda", 8300)
