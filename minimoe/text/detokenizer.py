"""Text from tokens as they come. However they are cut into pieces, the joined output is the same."""

from codecs import utf_8_decode
from collections.abc import Iterable

from minimoe.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only. Bytes that can never make one become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool = True) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._pending = b""

    def push(self, ids: Iterable[int]) -> str:
        """The characters that these tokens complete."""
        data = bytearray(self._pending)
        for token in ids:
            if token not in self._skipped:
                data += self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = bytes(data[used:])
        return text

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        text = self._pending.decode(errors="replace")
        self._pending = b""
        return text
