"""A body's JSON. The parser holds up every other thread, so the body is measured before it is parsed."""

import re
from typing import Any

import numpy as np
import orjson

from minimoe.server import bounds

_SLICE = 1 << 20  # bytes that are measured at a time
_BYTES_PER_VALUE = 64  # about what Python takes to hold one
_SURROGATE = re.compile(rb"\\u[dD][89abAB]..(\\u[dD][c-fC-F]..)?|\\u[dD][c-fC-F]..")
_MARKS = np.zeros(256, bool)
_MARKS[list(b'"[]{},')] = True


def parse(data: bytearray) -> dict[str, Any]:
    """Raises `ValueError` if it is no JSON object, or is over a limit."""
    few_enough = data.count(b"{") + data.count(b"[") <= bounds.NESTING and len(data) <= bounds.STRINGS
    if not few_enough:
        _check_structure(data)
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            body = orjson.loads(data)
        except orjson.JSONDecodeError:  # a client that cuts a tool's output short may cut an emoji in two
            body = orjson.loads(_without_lone_surrogates(data))
    except orjson.JSONDecodeError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    return body


def weight(data: bytearray) -> int:
    """Roughly the memory that the body takes once parsed, in bytes."""
    return len(data) + _BYTES_PER_VALUE * data.count(b",")


def _check_structure(data: bytearray) -> None:
    plain = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)  # each quote is now real
    quotes = containers = commas = depth = 0
    for start in range(0, len(plain), _SLICE):
        marks = plain[start : start + _SLICE]
        marks = marks[_MARKS[marks]]
        is_quote = marks == ord('"')
        marks = marks[(quotes + is_quote.cumsum()) % 2 == 0]  # those outside strings
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = depth + opens.cumsum() - closes.cumsum()
        if depths.max(initial=0) > bounds.NESTING:
            raise ValueError(f"the body is nested deeper than the limit of {bounds.NESTING} levels")
        depth += opens.sum() - closes.sum()
        quotes += is_quote.sum()
        containers += opens.sum()
        commas += (marks == ord(",")).sum()
        for count, limit, what in (
            (containers, bounds.CONTAINERS, "objects and arrays"),
            (quotes // 2, bounds.STRINGS, "strings"),
            (commas, bounds.VALUES, "values"),
        ):
            if count > limit:
                raise ValueError(f"the body is over the limit of {limit} JSON {what}")


def _without_lone_surrogates(data: bytearray) -> bytes:
    # An escaped backslash gets its other spelling, so that no "u" after it looks like an escape.
    data = data.replace(b"\\\\", rb"\u005c") if _SURROGATE.search(data) else data
    return _SURROGATE.sub(lambda found: found[0] if found[1] else rb"\ufffd", data)
