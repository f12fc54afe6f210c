"""New weights and sleep, for a model whose experts are in host memory."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.models.host_experts import HostExperts
from minimoe.models.loader import load_model
from tests.checkpoints import write_checkpoint
from tests.engine.drive import run

REQUESTS = [(list(range(5, 25)), SamplingParams(max_tokens=4, seed=0, logprobs=1))]


@pytest.mark.parametrize("scheme", [{"quant_method": "mxfp4"}, None], ids=["MXFP4", "plain"])
def test_no_stale_expert_is_served_after_new_weights_or_sleep(tmp_path, place, scheme):
    on_gpu = place == "cuda"
    sizes = {"gpu": on_gpu, "num_hidden_layers": 4, "quantization_config": scheme}
    old, new = (write_checkpoint(tmp_path / str(seed), "gpt_oss", seed=seed, **sizes) for seed in range(2))
    dtype = "bfloat16" if on_gpu else "float32"
    options = EngineOptions(
        device=place, dtype=dtype, kv_cache_tokens=512, max_num_seqs=2, max_num_batched_tokens=16
    )
    with closing(Engine(str(new), options)) as fresh:
        expected = run(fresh, REQUESTS)

    host = HostExperts(fresh.device)
    decoder = load_model(old, fresh.device, getattr(torch, dtype), host=host)
    host.allocate(host._pool_bytes([3] * 4))
    with closing(Engine(str(old), options, decoder=decoder)) as engine:
        assert run(engine, REQUESTS) != expected
        engine.training.load_weights(load_file(new / "model.safetensors"))
        assert run(engine, REQUESTS) == expected
        engine.training.sleep(1)
        assert host.pool.untyped_storage().nbytes() == 0
        engine.training.wake_up(None)
        assert run(engine, REQUESTS) == expected and host.slots == [3] * 4
