"""Logprobs in the shapes that clients read."""

from collections.abc import Iterable, Iterator

from minimoe.engine.outputs import TokenLogprobs
from minimoe.server.apis.schema import Object
from minimoe.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


class Speller:
    """Each method that takes entries yields one item for each."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._as_ids = as_ids

    def name(self, token: int) -> str:
        """A token's text. Part of a character is spelled out, so that two such tokens have two names."""
        if self._as_ids:
            return f"token_id:{token}"
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def chat(self, entries: Iterable[TokenLogprobs]) -> Iterator[Object]:
        def describe(token: int, logprob: float) -> Object:
            return {"token": self.name(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

        for entry in entries:
            others = [describe(token, logprob) for token, logprob in _top(entry)]
            yield describe(entry.token_id, finite(entry.logprob)) | {"top_logprobs": others}

    def by_name(self, entries: Iterable[TokenLogprobs | None]) -> Iterator[dict[str, float] | None]:
        """Of tokens that share a name, the chosen one counts, and else the likeliest."""
        for entry in entries:
            named: dict[str, float] = {}
            for token, logprob in _top(entry) if entry else ():
                named.setdefault(self.name(token), logprob)
            yield named | {self.name(entry.token_id): finite(entry.logprob)} if entry else None

    def by_id(self, entries: Iterable[TokenLogprobs | None]) -> Iterator[Object | None]:
        def describe(entry: TokenLogprobs) -> Object:
            ranked = [(token, logprob, rank) for rank, (token, logprob) in enumerate(_top(entry), 1)]
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self.name(token)}
                for token, logprob, rank in [(entry.token_id, finite(entry.logprob), entry.rank), *ranked]
            }

        return (describe(entry) if entry else None for entry in entries)


def finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR


def _top(entry: TokenLogprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids, map(finite, entry.top_logprobs), strict=True)
