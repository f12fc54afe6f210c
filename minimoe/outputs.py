"""vLLM's import path for these names."""

from minimoe.llm.results import CompletionOutput, Logprob, RequestOutput

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]
