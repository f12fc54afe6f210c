"""/tokenize and /detokenize, in vLLM's shapes."""

import orjson
from pydantic import Field

from minimoe.jobs.chat import Chat
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.schema import ChatTool, Message, Templated
from minimoe.server.apis.openai.translation import template_variables
from minimoe.server.apis.schema import Addressed, List, TokenIds


class TokenizeRequest(Addressed, Templated):
    unsupported = {"chat_template": None}

    prompt: str | None = None
    messages: List[Message] | None = None
    tools: List[ChatTool] = Field(default_factory=list, max_length=bounds.TOOLS)
    add_special_tokens: bool | None = Field(None, description="By default, to a prompt but not to messages.")
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: TokenIds


def tokenize(model: ServedModel, body: TokenizeRequest) -> bytes:
    model.check_name(body.model)
    if body.prompt is not None and body.messages is None:
        ids = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    elif body.prompt is not None or body.messages is None:
        raise ValueError("give either prompt or messages")
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is not supported with messages: the chat template adds them")
    else:
        variables = template_variables(model, body)
        ids = model.render(Chat(body.messages, body.tools, variables, body.reasoning_effort))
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
