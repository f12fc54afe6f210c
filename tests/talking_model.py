"""A small random checkpoint with a tokenizer, and a way to put words in its mouth."""

import json

from minimoe.engine.engine import Engine
from minimoe.text.tokenizer import Tokenizer
from tests.checkpoints import write_checkpoint
from tests.text.vocabularies import TEMPLATE, write_byte_level

END, OTHER_END = 1, 2
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
NOTE = "{# Calls go in <tool_call> with their arguments. #}{% if enable_thinking is false %}!{% endif %}"


def write_talking_model(folder):
    write_checkpoint(folder, "granitemoe", vocab_size=320, max_position_embeddings=512)
    settings = {"eos_token_id": [END, OTHER_END], "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return write_byte_level(folder, template=TEMPLATE + NOTE, added=TAGS)


class _Script:
    finished = False

    def __init__(self, ids):
        self.ids = list(ids)

    def fill_mask(self, out):
        out[:] = 0
        out.view("uint32")[self.ids[0] // 32] = 1 << self.ids[0] % 32  # past the end, the request fails
        return True

    def advance(self, token):
        del self.ids[0]


def dictate(monkeypatch, folder, text):
    """Make the real engine answer every request with `text`."""
    ids, add = Tokenizer(folder).encode(text, add_special_tokens=False), Engine.add

    def scripted_add(engine, *args, constraint, **options):
        add(engine, *args, constraint=_Script(ids), **options)

    monkeypatch.setattr(Engine, "add", scripted_add)
    return ids
