"""How many tokens a text has at least. Tokenising takes a hundred times a text's size in memory."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

_SLICE = 1 << 16  # characters
_CUT_SLACK = 64  # tokens: where a slice ends, the normaliser may miss a few characters that it would join
# The steps that act on each part of a text as they do on the whole, and that lose no character.
_LOCAL_STEPS = {"Sequence", "NFC", "NFKC", "Replace", "Prepend", "Split", "Digits", "ByteLevel", "Metaspace"}


class LowerBound:
    """A byte counts as one over the length of the longest token that holds it, so no token counts over 1."""

    def __init__(self, backend: Any, token_bytes: Callable[[int], bytes]) -> None:
        steps = f"{backend.normalizer!r} {backend.pre_tokenizer!r}"
        self._byte_level = "ByteLevel" in steps
        covers_all_text = self._byte_level or getattr(backend.model, "byte_fallback", False)
        names = set(re.findall(r"(?<![\w\"])([A-Z]\w+)\(", steps)) - {"Regex", "String"}
        self._holds = covers_all_text and names <= _LOCAL_STEPS and "Removed" not in steps
        self._normalizer = backend.normalizer
        tokens = [token_bytes(token) for token in range(backend.get_vocab_size())]
        lengths = np.array([len(token) for token in tokens])
        longest = np.ones(256, lengths.dtype)
        np.maximum.at(longest, np.frombuffer(b"".join(tokens), np.uint8), lengths.repeat(lengths))
        self._shares = 1 / longest
        self._eats_space = any(t.lstrip or t.rstrip for t in backend.get_added_tokens_decoder().values())

    def exceeds(self, text: str, limit: int) -> bool:
        """True only if `text` has more than `limit` tokens. It reads no further than it must."""
        least = 0.0
        for start in range(0, len(text) if self._holds else 0, _SLICE):
            part = text[start : start + _SLICE]
            if self._eats_space:
                part = "".join(part.split())
            if self._normalizer:
                part = self._normalizer.normalize_str(part)
            if not self._byte_level:
                part = part.replace("▁", " ")
            least += self._shares[np.frombuffer(part.encode(), np.uint8)].sum() - _CUT_SLACK
            if least > limit:
                return True
        return False
