"""vLLM's import path for these names."""

from minimoe.compat.requests import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
