"""/tokenize and /detokenize, in vLLM's shapes."""

from functools import partial

import orjson
from pydantic import Field

from minimoe.jobs.chat import Chat
from minimoe.jobs.custom_tools import as_functions
from minimoe.server import bounds
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.schema import ChatTool, Message, Templated
from minimoe.server.apis.openai.translation import template_variables
from minimoe.server.apis.schema import Addressed, List, Tokens


class TokenizeRequest(Addressed, Templated):
    unsupported = {"chat_template": None}

    prompt: str | None = Field(None, max_length=bounds.TOKENIZED_LENGTH)
    messages: List[Message] | None = None
    tools: List[ChatTool] = Field(default_factory=list, max_length=bounds.TOOLS)
    add_special_tokens: bool | None = Field(None, description="By default, to a prompt but not to messages.")
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: Tokens


def tokenize(model: ServedModel, body: TokenizeRequest) -> bytes:
    model.check_name(body.model)
    if body.prompt is not None and body.messages is None:
        ids = model.counted(
            partial(model.tokenizer.encode, body.prompt, body.add_special_tokens is not False)
        )
    elif body.prompt is not None or body.messages is None:
        raise ValueError("give either prompt or messages")
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is not supported with messages: the chat template adds them")
    else:
        variables = template_variables(model, body)
        chat = Chat(body.messages, body.tools, variables, body.reasoning_effort)
        ids = model.counted(partial(model.render, as_functions(chat), None))
    names = list(map(model.tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
    return orjson.dumps(
        {"count": len(ids), "max_model_len": model.limits.max_model_len, "tokens": ids, "token_strs": names}
    )


def detokenize(model: ServedModel, body: DetokenizeRequest) -> bytes:
    model.check_name(body.model)
    if len(body.tokens) > model.longest_text:
        raise ValueError(f"tokens: over the limit of {model.longest_text} entries")
    if body.tokens:
        model.limits.pack("tokens", body.tokens)
    model.check_spelled([body.tokens])
    return orjson.dumps({"prompt": model.tokenizer.decode(body.tokens, skip_special_tokens=False)})
