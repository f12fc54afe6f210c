"""Text from tokens as they come."""

from codecs import getincrementaldecoder

from minimoe.text.tokenizer import Tokenizer

_Utf8Decoder = getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives whole characters only. Bytes that can never make one become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool = True) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._decode = _Utf8Decoder("replace").decode

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        return "" if token in self._skipped else self._decode(self._token_bytes(token))

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        return self._decode(b"", True)
