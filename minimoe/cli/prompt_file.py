"""Reads a file of prompts: plain lines, JSON Lines, a JSON array or a table.

`json` decodes every value. The walk between them is ours, since its readers give up at the first bad one.
"""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PROMPT_KEYS = ("prompt", "messages", "body")
# Stdin has no name to tell its form by, and no library tells JSON Lines from plain lines.
_LOOKS_LIKE_JSON = re.compile(
    r'\A\s*(\[\s*)?\{\s*"|\A\s*\[\s*\n\s*"|^\{.*"(prompt|messages)" *:', re.MULTILINE
)
_BETWEEN_VALUES = re.compile(r"[\s,\]\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


@dataclass
class Entry:
    line: int
    fields: dict[str, Any]
    error: str | None = None
    tabular: bool = False  # every value is a cell's text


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
    if name.lower().endswith(_TABLE_SUFFIXES):
        entries = list(_table_entries(name, text))
    elif name.lower().endswith(_JSON_SUFFIXES) or _LOOKS_LIKE_JSON.search(text) or _is_array_of_strings(text):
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


def _is_array_of_strings(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(array := json.loads(text), list) and any(isinstance(item, str) for item in array)
    return False


def _table_entries(name: str, text: str) -> Iterator[Entry]:
    """The rows under the first line that names a `prompt` column. Its separator is the table's."""
    lines = io.StringIO(text.replace("\ufeff", "")).readlines()
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    for above, line in enumerate(lines):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in "\0,;\t"}
        fitting = [mark for mark in splits if "prompt" in map(_column_name, splits[mark])]
        if fitting:
            mark = fitting[0]  # one column has no separator, so its commas need no quotes
            yield from _rows(lines[above + 1 :], mark, splits[mark], above + 1)
            return
    raise ValueError(f'{name} has no column headed "prompt": add that, or name a file of plain lines .txt')


def _column_name(cell: str) -> str:
    return cell.strip().lower().replace(" ", "_")


def _rows(lines: list[str], separator: str, header: list[str], above: int) -> Iterator[Entry]:
    names = [_column_name(cell) for cell in header]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while reader.line_num < len(lines):
        line = above + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            yield Entry(line, {}, f"a quote is out of place ({error}), up to line {above + reader.line_num}")
            continue
        filled = [(name, cell) for name, cell in zip_longest(names, cells) if cell]
        if any(name is None for name, _ in filled):
            yield Entry(
                line, {}, f"this row has more cells than the header: quote text that holds {separator!r}"
            )
        elif len(dict(filled)) < len(filled):
            yield Entry(line, {}, "two columns have the same heading")
        elif filled:
            yield Entry(line, dict(filled), tabular=True)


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
            if _decode(text, comma.end())[0].keys() & set(_PROMPT_KEYS):
                return comma.end()
    return end


def _place(text: str, position: int) -> str:
    if position == len(text):
        return "the end of the file"
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return f"line {line}, column {column}"
