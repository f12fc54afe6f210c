"""Reads a file of prompts: plain lines, JSON Lines or a JSON array.

`json` decodes every value. The walk between them is ours, since its readers give up at the first bad one.
"""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Stdin has no name to tell its form by, and no library tells JSON Lines from plain lines.
_LOOKS_LIKE_JSON = re.compile(r'\A\s*(\[\s*)?\{\s*"|\A\s*\[\s*"|^\{.*"(prompt|messages)" *:', re.MULTILINE)
_BETWEEN_VALUES = re.compile(r"[\s,\]\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


@dataclass
class Entry:
    line: int
    fields: dict[str, Any]
    error: str | None = None


def read_text(name: str) -> str:
    """A file, or stdin for "-". Bytes that are not text come back as lone surrogates."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except UnicodeError as error:
        raise ValueError(f"{name} is not text: {error}") from None


def read_entries(name: str) -> list[Entry]:
    """Every prompt in the file. A bad one has an `error`, and the rest are still read."""
    text = read_text(name)
    if "\0" in text:
        raise ValueError(f"{name} is not text: it holds a zero byte")
    if name.lower().endswith(_JSON_SUFFIXES) or _LOOKS_LIKE_JSON.search(text):
        entries = list(_json_entries(text))
    else:
        lines = enumerate(text.replace("\ufeff", "").split("\n"), 1)
        entries = [Entry(number, {"prompt": line.strip()}) for number, line in lines if line.strip()]
    if not entries:
        raise ValueError(f"{name} holds no prompts")
    for entry in entries:
        if _UNDECODED.search(json.dumps(entry.fields, ensure_ascii=False)):
            entry.error = "this is not valid UTF-8: save the file as UTF-8"
    return entries


def _json_entries(text: str) -> Iterator[Entry]:
    """The values one after another, inside an array or not, each on one line or many."""
    position = opening.end() if (opening := re.match(r"\s*\[", text)) else 0
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = _decode(text, start)
        except (ValueError, RecursionError) as error:
            message = f"this is not valid JSON: {getattr(error, 'msg', error)}".removesuffix(" at")
            position = _next_value(text, start)
            if opening:  # items may share a line, so its number does not say which are lost
                position = _next_item(text, start, position)
                message += f"; nothing was read from {_place(text, start)} to {_place(text, position)}"
            yield Entry(line, {}, message)
            continue
        if isinstance(value, dict | str):
            yield Entry(line, value if isinstance(value, dict) else {"prompt": value})
        else:
            yield Entry(line, {}, 'expected a string, or an object with "prompt" or "messages"')


def _next_value(text: str, start: int) -> int:
    """After a broken value: the next line that is indented no deeper and closes nothing."""
    line = text[text.rfind("\n", 0, start) + 1 : start]
    indent = len(line) - len(line.lstrip(" \t["))
    found = re.compile(rf"\n[ \t]{{0,{indent}}}[^\s\]}}]").search(text, start)
    return found.start() if found else len(text)


def _next_item(text: str, start: int, end: int) -> int:
    """After a broken item of an array: the next whole prompt object on its line, else `end`."""
    for comma in re.compile(r',[ \t]*(?=\{[ \t]*")|\n').finditer(text, start, end):
        if comma[0] == "\n":
            break
        with suppress(ValueError, RecursionError):
            if _decode(text, comma.end())[0].keys() & {"prompt", "messages"}:
                return comma.end()
    return end


def _place(text: str, position: int) -> str:
    if position == len(text):
        return "the end of the file"
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return f"line {line}, column {column}"
