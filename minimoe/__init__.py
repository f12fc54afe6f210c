"""A minimal, fast inference engine for Mixture-of-Experts language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minimoe.engine.params import SamplingParams, StructuredOutputsParams
    from minimoe.llm import LLM
    from minimoe.llm.results import CompletionOutput, Logprob, RequestOutput

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]

_HOMES = {"LLM": "llm", "SamplingParams": "engine.params", "StructuredOutputsParams": "engine.params"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `minimoe --help` and `minimoe.kernels` load only what they need."""
    if name not in __all__:
        raise AttributeError(f"module 'minimoe' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"minimoe.{_HOMES.get(name, 'llm.results')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
