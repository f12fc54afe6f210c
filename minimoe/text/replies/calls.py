"""Reads calls in any `CallSyntax`, and gives their arguments as JSON while they are being written.

A call begins once its name and the start of its arguments are there: until then it may turn out to be text.
Nothing is guessed after that, so the arguments of a call that is broken or cut off are not valid JSON.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from minimoe.text.replies.plain import Functions, Kind, quoted
from minimoe.text.replies.scanner import Reading, Scanner
from minimoe.text.schemas import TYPES, Node, Schema, field, types_of
from minimoe.text.syntaxes import TAG, CallSyntax

Emit = Callable[[str], object]

_LONGEST_NAME = 256  # characters, of a function or a key
_SHORT_VALUE = 256  # characters: a value whose type is in doubt is held back this long, and then streams
_AFTER_NAME = (" ", "\n", "<", ">", '"', "{")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen3-Coder's template prints these
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class CallReader:
    def __init__(
        self, syntax: CallSyntax, functions: Functions, scanner: Scanner, emit: Callable[[Kind, str], None]
    ) -> None:
        self._syntax = syntax
        self._functions = functions
        self._text = scanner
        self._emit = emit
        self._before_name, self._after_name, closing = map(_words, syntax.around_call)
        self._closing = (*closing, *_words(syntax.last), "]", ",")
        self._ends = (syntax.opening, *filter(TAG.fullmatch, closing))  # of a call, whatever is still open
        self.calling = False

    def read(self, opening: str) -> Reading[str]:
        """Read the opening tag, which comes next, and its calls. Return the text that proved to be none."""
        text = self._text
        passed = "" if opening in self._before_name else text.read(len(opening))
        while True:
            text.record()
            if name := (yield from self._head()):
                text.forget()
                yield from self._call(name)
            else:
                text.rewind()
                found = yield from self._whole_call()
                passed += text.forget()
                if not found:
                    return passed or text.read(len(opening))
            while (yield from text.take(*self._closing)):
                pass
            passed = opening = ""

    def _head(self) -> Reading[str | None]:
        """Read up to the arguments, and return the function's name."""
        yield from self._text.take("[")
        if not (yield from self._expect(self._before_name)):
            return None
        while (yield from self._text.skip(" ", "\n")):
            pass
        name = yield from self._text.until(_AFTER_NAME, _LONGEST_NAME)
        if not (yield from self._expect(self._after_name)):
            return None
        starts = (self._syntax.around_entry[0] or "{", *self._ends[1:])
        return name if (yield from self._text.peek(*starts)) else None

    def _expect(self, words: tuple[str, ...]) -> Reading[bool]:
        for word in words:
            if not (yield from self._text.take(word)):
                return False
        return True

    def _whole_call(self) -> Reading[bool]:
        """Read a call in JSON that cannot stream: its name comes last, or its arguments are no object."""
        yield from self._text.take("[")
        if self._before_name[:1] != ("{",) or not (yield from self._text.peek("{")):
            return False
        parts: list[str] = []
        yield from self._json(parts.append, self._ends)
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            call = json.loads("".join(parts))
            arguments = call.get("arguments", call.get("parameters")) or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (call["name"] + arguments).encode()  # raises for a name that is no string, or a lone surrogate
            if call["name"]:
                self._emit("call", call["name"])
                self._put(arguments)
                return True
        return False

    def _put(self, text: str) -> None:
        self._emit("arguments", text)

    def _call(self, name: str) -> Reading[None]:
        self._emit("call", name)
        self.calling = True
        if self._syntax.entry:
            yield from self._entries(Schema(self._functions.get(name, {}).get("parameters")))
        elif (yield from self._text.peek("{")):
            yield from self._json(self._put, self._ends)
            if (yield from self._text.peek(*self._closing, *self._ends)) in ("", ","):
                # A stray quote has ended the object early. What is left of it must not look whole.
                yield from self._text.stream((*self._syntax.breaks, *self._ends), self._put)
        else:
            self._put("{}")
        self.calling = False

    def _entries(self, schema: Schema) -> Reading[None]:
        """Read keys and values that stand in tags."""
        before_key, after_key, _ = self._syntax.around_entry
        objects = schema.options(schema.root)
        self._put("{")
        separator = ""
        while (yield from self._text.take(before_key)):
            key = (yield from self._text.until(_words(after_key)[:1], _LONGEST_NAME)).strip()
            yield from self._expect(_words(after_key))
            if after_key.endswith("\n"):
                yield from self._text.skip("\n")
            self._put(f"{separator}{quoted(key)}: ")
            if not (yield from self._value(_types(schema, objects, key))):
                return
            separator = ", "
        if (yield from self._text.peek(*self._closing, *self._ends)):
            self._put("}")

    def _value(self, types: set[str]) -> Reading[bool]:
        """Read a value that has no quotes, and its closing tag. False if the reply ends first."""
        closing = self._syntax.around_entry[2].rstrip()
        tag = closing.strip()
        # Models forget the last value's tag.
        call_end = closing.removesuffix(tag) + self._syntax.around_call[2]
        ends = (closing, tag, call_end)
        if types != {"string"}:
            short = yield from self._text.ahead(ends, _SHORT_VALUE)
            kind = {"{": "object", "[": "array"}.get(self._text.text.lstrip()[:1])
            if short is not None and (typed := _typed(short, types)):
                self._text.read(len(short))
                self._put(typed)
                return (yield from self._rest_of_value(ends, self._put))
            if short is None and kind in types and "string" not in types:
                yield from self._json(self._put, (tag, *self._ends))
                return (yield from self._rest_of_value(ends, self._put))
            if short is None and kind in types:  # only its end can tell whether it is JSON or a string
                parts: list[str] = []
                ended = yield from self._rest_of_value(ends, parts.append)
                self._put(_typed("".join(parts), types) or quoted("".join(parts)))
                return ended
        self._put('"')
        if ended := (yield from self._rest_of_value(ends, lambda text: self._put(quoted(text)[1:-1]))):
            self._put('"')
        return ended

    def _rest_of_value(self, ends: tuple[str, str, str], emit: Emit) -> Reading[bool]:
        """A closing tag is part of the value, unless another argument or the end of the call follows it."""
        following = (self._syntax.around_entry[0], *self._ends)
        while (mark := (yield from self._text.stream(ends, emit))) in ends[:2]:
            if (yield from self._text.peek(*following, skip=len(mark))) or self._text.ended:
                self._text.read(len(mark))
                break
            emit(self._text.read(len(mark)))
        return bool(mark)

    def _json(self, emit: Emit, ends: tuple[str, ...]) -> Reading[None]:
        """Read an object or an array. Its keys may be bare, and its strings have the syntax's quotes."""
        marks = (*"{}[],:", '"', self._syntax.quote, *ends)
        depth = 0
        while True:
            parts: list[str] = []
            mark = yield from self._text.stream(marks, parts.append)
            if word := "".join(parts).strip():
                word = word if mark == ":" else _PYTHON_WORDS.get(word, word)
                emit(word if mark != ":" and _JSON_WORD.fullmatch(word) else quoted(word))
            if not mark or mark in ends:
                return
            self._text.read(len(mark))
            if mark in ('"', self._syntax.quote):
                if not (yield from self._string(mark, emit)):
                    return
                continue
            emit(f"{mark} " if mark in ",:" else mark)
            depth += (mark in "{[") - (mark in "}]")
            if depth == 0:
                return

    def _string(self, quote: str, emit: Emit) -> Reading[bool]:
        """Read the rest of a string. False if the call ends first."""
        is_json = quote == '"'
        marks = (quote, *self._syntax.breaks, *(('\\"', "\\\\") if is_json else ()))

        def put(text: str) -> None:
            emit(text.translate(_CONTROL_ESCAPES) if is_json else quoted(text)[1:-1])

        emit('"')
        while (mark := (yield from self._text.stream(marks, put))).startswith("\\"):
            emit(self._text.read(len(mark)))
        if mark == quote:
            self._text.read(len(mark))
            emit('"')
        return mark == quote


@cache
def _words(literal: str) -> tuple[str, ...]:
    """The parts of a literal, between which any white space is forgiven."""
    return tuple(re.findall(r"<[^<>\s]+[>=]|\w+|\S", literal))


def _types(schema: Schema, objects: list[Node], key: str) -> set[str]:
    nodes = [
        field(each, "properties", dict)[key] for each in objects if key in field(each, "properties", dict)
    ]
    nodes = nodes or [objects[0].get("additionalProperties")]
    return {name for node in nodes for option in schema.options(node) for name in types_of(option)}


def _typed(text: str, types: set[str]) -> str | None:
    """`text` as JSON, if it is a value other than a string that `types` allow, or they allow no string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text if "string" in types else _PYTHON_WORDS.get(text.strip(), text), strict=False)
        kind = TYPES[type(value)]
        if "string" not in types or (kind != "string" and types & {kind, kind.replace("integer", "number")}):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return None
