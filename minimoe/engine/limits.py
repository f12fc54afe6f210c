"""What a running engine accepts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minimoe.engine.params import SamplingParams

_FEW_IDS = 512  # below this, a call into NumPy costs more than it saves


class ContextLengthError(ValueError):
    """A request is longer than the context limit."""


@dataclass(frozen=True)
class Limits:
    """Plain data, so that another process can refuse a bad request without asking the engine."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int = 128
    eos_token_ids: tuple[int, ...] = ()

    def check(self, prompt_ids: Sequence[int], params: SamplingParams) -> "array[int]":
        """Raise `ValueError` unless the engine can run this request. Return the ids, packed."""
        self._check_length(len(prompt_ids), params)
        ids = self._pack("the prompt", prompt_ids)
        if params.logit_bias:
            self._pack("logit_bias", list(params.logit_bias))
        if params.stop_token_ids:
            self._pack("stop_token_ids", params.stop_token_ids)
        most = min(self.max_logprobs, self.vocab_size)
        for name, count in ("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs):
            if count is not None and count > most:
                raise ValueError(f"{name} is {count}, and the limit is {most}")
        return ids

    def _check_length(self, prompt: int, params: SamplingParams) -> None:
        if prompt == 0:
            raise ValueError("the prompt is empty")
        new = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if prompt + new > self.max_model_len:
            raise ContextLengthError(
                f"the prompt's {prompt} tokens and {new} to generate make {prompt + new}, "
                f"and the context limit is {self.max_model_len} tokens"
            )

    def _pack(self, where: str, ids: Sequence[int]) -> "array[int]":
        try:
            packed = array("I", ids)
        except TypeError:
            raise ValueError(f"token ids in {where} must be integers") from None
        except OverflowError:
            pass
        else:
            largest = max(packed) if len(packed) < _FEW_IDS else np.frombuffer(packed, np.uint32).max()
            if largest < self.vocab_size:
                return packed
        bad = next(token for token in ids if not 0 <= token < self.vocab_size)
        raise ValueError(f"token id {bad} in {where} is outside the vocabulary, 0 to {self.vocab_size - 1}")
