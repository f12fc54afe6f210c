"""Logprobs in the shapes that clients read."""

from collections.abc import Iterable

from minimoe.engine.outputs import TokenLogprobs
from minimoe.server.apis.schema import Object
from minimoe.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


def token_name(tokenizer: Tokenizer, token: int, as_id: bool) -> str:
    """A token's text. Part of a character is spelled out, so that two such tokens have two names."""
    if as_id:
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR


def top(entry: TokenLogprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_ids, map(finite, entry.top_logprobs), strict=True))


def chat_logprobs(tokenizer: Tokenizer, entries: Iterable[TokenLogprobs], as_ids: bool) -> list[Object]:
    def describe(token: int, logprob: float) -> Object:
        data = list(tokenizer.token_bytes(token))
        return {"token": token_name(tokenizer, token, as_ids), "logprob": logprob, "bytes": data}

    return [
        describe(entry.token_id, finite(entry.logprob)) | {"top_logprobs": [describe(*t) for t in top(entry)]}
        for entry in entries
    ]


def prompt_logprobs(
    tokenizer: Tokenizer, entries: Iterable[TokenLogprobs | None], as_ids: bool
) -> list[Object | None]:
    def describe(entry: TokenLogprobs) -> Object:
        ranked = [(token, logprob, rank) for rank, (token, logprob) in enumerate(top(entry), 1)]
        return {
            str(token): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": token_name(tokenizer, token, as_ids),
            }
            for token, logprob, rank in [(entry.token_id, finite(entry.logprob), entry.rank), *ranked]
        }

    return [describe(entry) if entry else None for entry in entries]
