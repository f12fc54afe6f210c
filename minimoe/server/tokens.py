"""/tokenize and /detokenize, in vLLM's shapes."""

import orjson

from minimoe.server.jobs import ServedModel
from minimoe.server.schemas import DetokenizeRequest, TokenizeRequest


def tokenize(model: ServedModel, body: TokenizeRequest) -> bytes:
    model.check_name(body.model)
    if body.prompt is not None and body.messages is None:
        ids = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    elif body.prompt is not None or body.messages is None:
        raise ValueError("give either prompt or messages")
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is not supported with messages: the chat template adds them")
    else:
        ids = model.render(body, body.messages, body.tools)
    names = list(map(model.tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
    return orjson.dumps(
        {"count": len(ids), "max_model_len": model.limits.max_model_len, "tokens": ids, "token_strs": names}
    )


def detokenize(model: ServedModel, body: DetokenizeRequest) -> bytes:
    model.check_name(body.model)
    size = model.limits.vocab_size
    for token in body.tokens:
        if not 0 <= token < size:
            raise ValueError(f"token id {token} is outside the vocabulary, 0 to {size - 1}")
    # The batch form lets other threads run.
    return orjson.dumps({"prompt": model.tokenizer.backend.decode_batch([body.tokens], False)[0]})
