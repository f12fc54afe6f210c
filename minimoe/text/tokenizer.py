"""A checkpoint's tokenizer and chat template."""

import copy
import json
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from minimoe.checkpoint.files import CheckpointError, read_json
from minimoe.engine.limits import ContextLengthError
from minimoe.text.length import LowerBound
from minimoe.text.messages import Message, check_unicode
from minimoe.text.prompts.template import CUT, ChatTemplate
from minimoe.text.syntaxes import TAG

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FILES = (*_VOCABULARIES, *_SETTINGS, "merges.txt", "chat_template.jinja")
_CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version", "_name_or_path", "model_name")
_CHARACTERS_PER_TOKEN = 8  # more than prose or code has: a text with fewer is not worth a first count

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """Text to ids and back, as transformers does it. Threads may share one."""

    def __init__(self, folder: str | Path, chat_template: str | None = None) -> None:
        """`chat_template` is source text that replaces the checkpoint's."""
        folder = Path(folder)
        self.pretrained = _load(folder)  # transformers' own
        self.backend = self.pretrained.backend_tokenizer  # a `tokenizers.Tokenizer`
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        # Some added tokens are ordinary text, such as runs of spaces.
        self.control_ids = {t.content: i for i, t in added.items() if t.special or TAG.fullmatch(t.content)}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        settings = folder / "tokenizer_config.json"
        asks_for_bos = settings.is_file() and read_json(settings).get("add_bos_token")
        self._bos = self.pretrained.bos_token_id if asks_for_bos else None  # transformers ignores it
        if chat_template is None:
            # Of several templates, the one that knows tools.
            source = self.pretrained.get_chat_template(tools=[]) if self.pretrained.chat_template else ""
            file = folder / "chat_template.jinja"
            self.template = ChatTemplate(self.pretrained, source, file if file.is_file() else settings)
        else:
            self.template = ChatTemplate(self.pretrained, chat_template)

    def with_template(self, source: str) -> "Tokenizer":
        """The same vocabulary with another chat template."""
        other = copy.copy(self)
        other.template = ChatTemplate(self.pretrained, source)
        return other

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """The ids of `text`. One that is plainly over `limit` tokens raises `ContextLengthError` instead."""
        self._check_length(check_unicode(text), limit)
        ids = self._encode([text], add_special_tokens)[0]
        if add_special_tokens and self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return ids

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        limit: int | None = None,
        answer_schema: Any = None,
        /,
        **variables: Any,
    ) -> list[int]:
        """The prompt for the assistant's next turn, from messages and tools in OpenAI's form."""
        first, *later = self.template.render(messages, tools, answer_schema, variables).split(CUT)
        self._check_length("".join([first, *later]), limit)
        # SentencePiece puts a space before a text, so later parts follow a line break, which is dropped.
        lead = "" if self._byte_level else "\n"
        ids, lead_ids, *parts = self._encode([first, lead, *(lead + part for part in later)], False)
        for part in parts:
            ids += part[len(lead_ids) :]
        return ids

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """The batch form lets other threads run, and the fast one finds no offsets."""
        return [
            each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def _check_length(self, text: str, limit: int | None) -> None:
        if limit and len(text) > limit * _CHARACTERS_PER_TOKEN and self._lower_bound.exceeds(text, limit):
            raise ContextLengthError(
                f"the prompt's {len(text)} characters make more tokens than the context limit of {limit}"
            )

    @cached_property
    def _lower_bound(self) -> LowerBound:
        return LowerBound(self.backend, self.token_bytes)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence. To continue a prompt, use a `Detokenizer`."""
        return self.backend.decode_batch([list(ids)], skip_special_tokens)[0]  # lets other threads run

    def token_id(self, token: str) -> int | None:
        """The id of a token such as `<think>`, if the vocabulary has it."""
        return self.backend.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text: maybe part of a character, and nothing for an id that pads."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._bytes[token_id] = self._spell(self.backend.id_to_token(token_id) or "")
        return data

    def _spell(self, token: str) -> bytes:
        if self._byte_level:
            try:
                return token.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's byte fallback
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()


def _load(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise CheckpointError(
            f"{folder} has no tokenizer.json; without one, use token ids and LLM(skip_tokenizer_init=True)"
        )
    from transformers import AutoTokenizer  # takes seconds

    # Files saved as UTF-16 or with a byte order mark must load, and transformers reads only plain UTF-8,
    # from a folder. So it gets a copy, which also holds none of the checkpoint's Python files.
    files = [folder / name for name in _FILES if (folder / name).is_file()]
    with tempfile.TemporaryDirectory() as plain:
        try:
            for file in files:
                Path(plain, file.name).write_bytes(_as_utf8(file))
            tokenizer = AutoTokenizer.from_pretrained(plain, trust_remote_code=False)
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise ValueError("it has no form that the tokenizers library runs")
        except Exception as error:  # the tokenizers library raises plain `Exception`
            for file in files:
                if file.suffix == ".json":
                    read_json(file)  # names a damaged file
            reason = str(error).replace(plain, str(folder))
            if "trust_remote_code" in reason:
                reason = "it needs the checkpoint's own code, which minimoe never runs. "
                reason += "`tokenizer=` or `--tokenizer` can name a converted one"
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {reason}") from error
    return tokenizer


def _as_utf8(file: Path) -> bytes:
    if file.name == "config.json":  # transformers trips over the other keys of a family that it does not know
        config = read_json(file)
        return json.dumps({key: config[key] for key in _CONFIG_KEYS if key in config}).encode()
    data = file.read_bytes()
    if not data and file.suffix == ".jinja":
        raise ValueError(f"{file.name} is empty or cut off")
    try:  # SentencePiece's model is binary
        return data if file.suffix == ".model" else data.decode(json.detect_encoding(data)).encode()
    except UnicodeError:
        raise ValueError(f"{file.name} is cut off, or is not Unicode text") from None
