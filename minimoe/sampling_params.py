"""vLLM's import path for these names."""

from minimoe.compat.requests import RequestOutputKind, SamplingParams
from minimoe.engine.params import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
