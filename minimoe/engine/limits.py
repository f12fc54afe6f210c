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
    routed_experts: int = 0  # that it reports for each token

    def check_params(self, params: SamplingParams) -> None:
        """Raise `ValueError` unless the engine can run these, with a prompt that passes the two below."""
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if ids := getattr(params, name):
                self.pack(name, list(ids))
        if params.bad_words_token_ids:
            self.pack("bad_words", [token for run in params.bad_words_token_ids for token in run])
        if params.allowed_token_ids and params.min_tokens:
            ends = () if params.ignore_eos else self.eos_token_ids
            if not set(params.allowed_token_ids).difference(params.stop_token_ids or (), ends):
                raise ValueError("min_tokens cannot be reached: all allowed_token_ids end the answer")
        most = min(self.max_logprobs, self.vocab_size)
        for name, count in ("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs):
            if count is not None and count > most:
                raise ValueError(f"{name} is {count}, and the limit is {most}")

    def check_length(self, prompt: int, params: SamplingParams) -> None:
        if prompt == 0:
            raise ValueError("the prompt is empty")
        new = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if prompt + new > self.max_model_len:
            raise ContextLengthError(
                f"the prompt's {prompt} tokens and {new} to generate make {prompt + new}, "
                f"and the context limit is {self.max_model_len} tokens"
            )

    def pack(self, where: str, ids: Sequence[int]) -> "array[int]":
        """The ids in an array, if all are in the vocabulary. One that this has made is not copied."""
        packed = array("I")
        try:
            if isinstance(ids, array) and ids.typecode == packed.typecode:
                packed = ids
            else:
                packed.fromlist(ids if isinstance(ids, list) else list(ids))  # the quickest way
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
