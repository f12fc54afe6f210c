"""How an engine is set up."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from minimoe.engine.params import check_integer, check_number
from minimoe.engine.speculative_config import parse_speculation


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None lets the engine choose. A bad value raises `ValueError`."""

    device: str | None = None  # "cuda", "cuda:N" or "cpu"; by default the GPU if there is one
    dtype: str | None = None  # of activations and cache: "bfloat16", or on the CPU "float32"
    max_model_len: int | None = None  # prompt and answer together
    max_num_seqs: int | None = None  # requests that run at once
    max_num_batched_tokens: int | None = None  # tokens in one step
    gpu_memory_utilization: float | None = None  # the share of the card's memory that this engine may take
    kv_cache_tokens: int | None = None  # room for this many tokens in every layer
    kv_cache_dtype: str = "auto"  # "fp8" halves the cache; "auto" is `dtype`
    enable_prefix_caching: bool = True
    enable_host_experts: bool = True  # if the weights do not fit the GPU, the experts stay in host memory
    tensor_parallel_size: int = 1  # processes that the model is split over, each with a GPU of its own
    fp8_activations: bool = False  # large products with FP8 weights round their input to FP8 too
    batch_invariant: bool = False  # a request gets the same bits whatever shares its steps
    enforce_eager: bool = False  # launch every kernel directly, with no CUDA graphs
    seed: int | None = None  # of the requests that have none, so that a program's runs repeat
    hf_overrides: Mapping[str, Any] | None = None  # laid over config.json
    speculative_config: Mapping[str, Any] | None = None  # such as {"method": "ngram"}; off by default
    logprobs_mode: str = "raw_logprobs"  # "processed_logprobs": of the distribution that is sampled from
    enable_return_routed_experts: bool = False  # outputs say which experts each token took

    def __post_init__(self) -> None:
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(self.device)):
            raise ValueError(f'device must be "cuda", "cuda:N" or "cpu", not {self.device!r}')
        if self.dtype not in (None, "auto", "bfloat16", "float32"):
            raise ValueError(f'dtype must be "auto", "bfloat16" or "float32", not {self.dtype!r}')
        if self.kv_cache_dtype not in ("auto", "fp8"):
            raise ValueError(f'kv_cache_dtype must be "auto" or "fp8" (E4M3), not {self.kv_cache_dtype!r}')
        if self.logprobs_mode not in ("raw_logprobs", "processed_logprobs"):
            raise ValueError(
                f'logprobs_mode must be "raw_logprobs" or "processed_logprobs", not {self.logprobs_mode!r}'
            )
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1)
        check_integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        if self.gpu_memory_utilization is not None:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        parse_speculation(self.speculative_config)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.hf_overrides, Mapping | None):
            raise ValueError(f"hf_overrides must be a dict of config.json's keys, not {self.hf_overrides!r}")
        for field in fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise ValueError(f"{field.name} must be a bool, not {value!r}")
        if self.batch_invariant and self.fp8_activations:
            raise ValueError(
                "batch_invariant excludes fp8_activations, which rounds tokens in large steps only"
            )
        if self.batch_invariant and self.tensor_parallel_size > 1:
            raise ValueError("batch_invariant needs one rank: the order of NCCL's sums depends on their size")
