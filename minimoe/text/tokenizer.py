"""A checkpoint's tokenizer and chat template."""

import inspect
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from minimoe.checkpoint.files import CheckpointError, read_json
from minimoe.text.messages import Message, fit_to_template

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FILES = (*_VOCABULARIES, *_SETTINGS, "merges.txt", "chat_template.jinja")
# The arguments of `apply_chat_template` that shape the prompt. Its others are not the caller's to set.
_PROMPT_OPTIONS = {"documents", "add_generation_prompt", "continue_final_message", "sanitize_control_tokens"}

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """Text to ids and back, exactly as transformers does it. Threads may share one."""

    def __init__(self, folder: str | Path) -> None:
        self._pretrained = _load(Path(folder))
        self.backend = self._pretrained.backend_tokenizer  # a `tokenizers.Tokenizer`
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. Other threads run meanwhile."""
        _check_unicode(text)
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence. To continue a prompt, use a `Detokenizer`."""
        return self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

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

    @cached_property
    def chat_template(self) -> str:
        """The template's source, empty if there is none. Of several, the one that knows tools."""
        return self._pretrained.get_chat_template(tools=[]) if self._pretrained.chat_template else ""

    def render_chat(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, /, **template_kwargs: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn, from messages and tools in OpenAI's form."""
        if not self.chat_template:
            raise ValueError("this model has no chat template: give it a raw prompt instead of messages")
        if reserved := sorted(self._reserved_names.intersection(template_kwargs)):
            raise ValueError(f"{reserved[0]!r} cannot be set as a variable of the chat template")
        template_kwargs.setdefault("add_generation_prompt", not template_kwargs.get("continue_final_message"))
        turns, functions = fit_to_template(self.chat_template, messages, tools)
        try:
            try:
                return self._apply(turns, functions, template_kwargs)
            except TypeError:  # DeepSeek's templates join a call's arguments to a string
                turns, functions = fit_to_template(self.chat_template, messages, tools, parse_arguments=False)
                return self._apply(turns, functions, template_kwargs)
        except Exception as error:  # a template is a program, and may fail in any way
            _check_unicode(json.dumps([turns, functions, template_kwargs], ensure_ascii=False, default=str))
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def _apply(self, messages: Sequence[Message], tools: Any, options: Mapping[str, Any]) -> list[int]:
        apply = partial(self._pretrained.apply_chat_template, messages, tools, return_dict=False, **options)
        sanitize = "sanitize_control_tokens"
        if options.get(sanitize) or getattr(self._pretrained, sanitize, False):
            return apply(tokenizer_kwargs={"verbose": False})  # only its own tokenising can do that
        return self.encode(apply(tokenize=False), add_special_tokens=False)  # quicker: it finds no offsets

    @cached_property
    def _reserved_names(self) -> set[str]:
        names = inspect.signature(self._pretrained.apply_chat_template).parameters.keys()
        return (names | {"messages"}) - _PROMPT_OPTIONS


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: it holds {text[error.start]!r}") from None


def _load(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise CheckpointError(
            f"{folder} has no tokenizer.json; without one, use token ids and LLM(skip_tokenizer_init=True)"
        )
    from transformers import AutoTokenizer  # takes seconds

    # Files saved as UTF-16 or with a byte order mark must load, and transformers reads only plain UTF-8,
    # from a folder. So it gets a copy, which also holds none of the checkpoint's Python files.
    files = [folder / name for name in _FILES if (folder / name).is_file()]
    with tempfile.TemporaryDirectory() as copy:
        try:
            for file in files:
                data = file.read_bytes()
                if file.suffix != ".model":  # SentencePiece's is binary
                    data = data.decode(json.detect_encoding(data)).encode()
                Path(copy, file.name).write_bytes(data)
            tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise ValueError("it has no form that the tokenizers library runs")
        except Exception as error:  # the tokenizers library raises plain `Exception`
            for file in files:
                if file.suffix == ".json":
                    read_json(file)  # names a damaged file
            reason = str(error).replace(copy, str(folder))
            if "trust_remote_code" in reason:
                reason = "it needs the checkpoint's own code, which minimoe never runs"
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {reason}") from error
    return tokenizer
