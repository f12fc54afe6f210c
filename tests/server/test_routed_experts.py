"""Routed experts over HTTP, in vLLM's form."""

import base64
import io

import httpx
import numpy as np
import pytest

from minimoe.engine.limits import Limits
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.schema import ChatRequest
from minimoe.server.apis.openai.writer import ChatWriter
from tests.checkpoints import load_reference
from tests.server.scripted import QUESTION, events
from tests.training.test_outputs import reference_experts


def experts_of(choice):
    return np.sort(np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))))


def test_chats_and_streamed_completions_have_them(small_server, small_model):
    fields = {"max_tokens": 3, "seed": 0, "return_token_ids": True}
    chat = httpx.post(
        f"{small_server.url}/v1/chat/completions", json=fields | {"messages": QUESTION}, timeout=60
    )
    prompt = chat.json()["prompt_token_ids"]
    [choice] = chat.json()["choices"]
    wanted = reference_experts(load_reference(small_model), prompt + choice["token_ids"])[:-1]
    assert np.array_equal(experts_of(choice), wanted)

    fields |= {"prompt": prompt, "stream": True, "routed_experts_prompt_start": 2}
    *earlier, last = events(httpx.post(f"{small_server.url}/v1/completions", json=fields, timeout=60))
    assert not any("routed_experts" in chunk["choices"][0] for chunk in earlier)
    assert np.array_equal(experts_of(last["choices"][0]), wanted[2:])


def test_a_reply_holds_a_limited_number_of_them(tokenizer_of):
    model = ServedModel(["m"], tokenizer_of("plain"), Limits(10**6, 2**17, routed_experts=384), {}, {})
    assert ChatWriter(model, ChatRequest(messages=QUESTION, n=5))
    assert ChatWriter(model, ChatRequest(messages=QUESTION, n=128, max_tokens=4096))
    with pytest.raises(ValueError, match="limit of 268435456 routed experts"):
        ChatWriter(model, ChatRequest(messages=QUESTION, n=6, stream=True))
