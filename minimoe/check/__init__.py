"""`minimoe check`: a model's kernels against their twins, on this card and with this compiler.

One layer of each kind gets random weights and runs in the real engine. Each operator is compared on the
inputs that it really got, so a fault is blamed on the operator that made it, and not on those after it.
"""

import platform
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from minimoe import __version__
from minimoe.check.compare import Comparison
from minimoe.check.made_up import made_up_model
from minimoe.engine.device.choice import choose_device
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.kernels.runtime import jit, nvrtc
from minimoe.kernels.runtime.dispatch import intercepting

# Requests at once, and tokens in each prompt. The GPU's reach the tiles of small, middling and large steps.
_LOADS = {
    "cpu": ((1, 5), (3, 60), (10, 2)),
    "cuda": ((1, 5), (1, 100), (3, 80), (12, 40), (48, 20), (100, 3), (200, 40), (24, 700), (1, 2100)),
}
_ANSWER_TOKENS = 6
_OWN_TOKENS = 40  # before these, prompts that run together are alike, and so share pages
_CONTEXT = 4096
_STEP_TOKENS = 8192
_DRAWN = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True)
_SETTINGS = (
    replace(_DRAWN, temperature=0),
    replace(_DRAWN, top_k=40, top_p=0.9, min_p=0.01, logprobs=5),
    replace(_DRAWN, repetition_penalty=1.2, presence_penalty=0.5, allowed_token_ids=range(1, 100)),
)


def check_model(name: str, folder: Path, options: EngineOptions) -> bool:
    """Print a report, and return whether every operator agreed with its twin."""
    if options.tensor_parallel_size > 1:
        raise ValueError("check runs whole layers on one card: leave tensor_parallel_size out")
    device = choose_device(options)
    print(f"minimoe {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    print(f"Device: {_describe(device)}", flush=True)  # first, in case a kernel brings the process down
    comparison = Comparison()
    with intercepting(comparison):
        decoder, layers = made_up_model(folder, device, options)
        print(f"Model: {name}, layers {', '.join(map(str, layers))}, with random weights", flush=True)
        options = replace(
            options,
            enforce_eager=True,  # a graph's replay calls no operator
            seed=0,
            max_model_len=min(decoder.max_positions, _CONTEXT),
            max_num_seqs=max(requests for requests, _ in _LOADS[device.type]),
            max_num_batched_tokens=_STEP_TOKENS,
            kv_cache_tokens=_CONTEXT * (4 if device.type == "cuda" else 1),
        )
        with closing(Engine(str(folder), options, decoder=decoder)) as engine:
            comparison.started = True
            for requests, length in _LOADS[device.type]:
                for error in _run(engine, requests, length):  # such as NaN, on which twins would agree
                    comparison.scores["the whole model"].fail(error)
    print(*comparison.report(), sep="\n")
    return comparison.passed


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()}), so no CUDA kernel is checked"
    from cuda.bindings import driver

    card = f"{torch.cuda.get_device_name(device)} as {jit.target(device).arch}"
    return f"{card}, driver for CUDA {driver.cuDriverGetVersion()[1]}, {nvrtc.versions()}"


def _run(engine: Engine, requests: int, length: int) -> Iterator[str]:
    """Yield the error of each request that fails."""
    draw = random.Random(requests * length)
    length = min(length, engine.limits.max_model_len - _ANSWER_TOKENS)
    vocabulary = range(engine.limits.vocab_size)
    shared = draw.choices(vocabulary, k=max(length - _OWN_TOKENS, 0))
    for index in range(requests):
        prompt = shared + draw.choices(vocabulary, k=length - len(shared))
        engine.add(index, prompt, _SETTINGS[index % len(_SETTINGS)])
    while engine.busy:
        yield from (output.error for output in engine.step() if output.error)
