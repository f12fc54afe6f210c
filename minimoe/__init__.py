"""A minimal, fast inference engine for Mixture-of-Experts language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minimoe.compat.requests import SamplingParams, TextPrompt, TokensPrompt
    from minimoe.engine.params import StructuredOutputsParams
    from minimoe.llm import LLM
    from minimoe.llm.async_engine import AsyncEngineArgs, AsyncLLMEngine
    from minimoe.llm.results import CompletionOutput, Logprob, RequestOutput

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_HOMES = {
    "compat.requests": ("SamplingParams", "TextPrompt", "TokensPrompt"),
    "engine.params": ("StructuredOutputsParams",),
    "llm": ("LLM",),
    "llm.async_engine": ("AsyncEngineArgs", "AsyncLLMEngine"),
    "llm.results": ("CompletionOutput", "Logprob", "RequestOutput"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `minimoe --help` and `minimoe.kernels` load only what they need."""
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"minimoe.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'minimoe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
