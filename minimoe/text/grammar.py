"""Structured output: one llguidance grammar for the whole reply, and the token masks that enforce it.

The reasoning is a free part of that grammar, so the rules bind from where it ends.
"""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from minimoe.engine.limits import Limits
from minimoe.engine.params import StructuredOutputsParams
from minimoe.text.arguments import ArgumentsGrammar
from minimoe.text.replies import ReplyFormat
from minimoe.text.schemas import Node, Schema, answer_schema, field, listed_values

_WHITESPACE = r"[ \t\r\n]{1,32}"  # between JSON tokens: room to indent, but not to pad for ever
_LONGEST_SCHEMA = 1 << 18  # characters
_LONGEST_PATTERN = 1 << 16
_MOST_IN_ANY_ORDER = 128  # functions: such grammars are large, and llguidance holds 65,536 symbols in all
_MOST_OPTIONAL_KEYS = 1024  # of one object: compiling takes time in their square
# An optional key puts four items in a row of the parser. Verbose errors would quote the reply.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=8 * _MOST_OPTIONAL_KEYS, verbose_errors=False)
# llguidance's advice is for those who write grammars and set its options.
_PLAINER_ERRORS = {
    "coerce_one_of": "the options of a oneOf may overlap: use anyOf, or give each a required tag",
    "symbols.len()": "the schemas together are over the limit of 65,536 grammar symbols",
    "left-recursive": f"it has too many choices in one place: the limit is {_PARSER_LIMITS.max_items_in_row}",
}
_STACK_BYTES = 1 << 29  # reserved, not used: enough for the deepest grammar of those lengths
_KEPT_GRAMMARS = 32  # clients repeat theirs, and checking or compiling one takes milliseconds
_LONGEST_KEPT = 1 << 16  # characters
_ORIGINALS = 8  # of each kept grammar, and so the masks that can be made at once
_COPIES = 64  # of an original, before it is compiled anew
_stack_size_lock = threading.Lock()

T = TypeVar("T")


@dataclass(frozen=True)
class Calls:
    """The functions that a reply may call, each a mapping with `name`, `parameters` and `strict`."""

    functions: Sequence[Mapping[str, Any]]
    required: bool
    parallel: bool = True


def build_grammar(
    form: ReplyFormat,
    prompt_ids: Sequence[int],
    answer: StructuredOutputsParams | None,
    calls: Calls | None = None,
) -> str:
    """The grammar of a reply. A bad one raises `ValueError`. Other threads run during the check."""
    parts = {}
    if answer:  # checked even where a call is required, which leaves no place for an answer
        parts["answer"] = _answer_grammar(answer)
    rule = None if calls and calls.required else "@answer" if answer else "TEXT"
    arguments = {}
    functions = calls.functions if calls else ()
    names: dict[str, str] = {}  # of the parts, by their text: equal ones are compiled once
    for function in functions:
        part = _arguments_grammar(form, function, crowded=len(functions) > _MOST_IN_ANY_ORDER)
        name = names.setdefault(json.dumps(part), f"call{len(names)}")
        parts[name] = part
        arguments[function["name"]] = f"@{name}"
    lark = form.lark(prompt_ids, rule, arguments, parallel=bool(calls and calls.parallel))
    main = {"lark_grammar": lark + "\nTEXT: /(.|\\n)*/"}
    return _checked([main, *({**part, "name": name} for name, part in parts.items())])


def _checked(parts: list[dict[str, Any]]) -> str:
    return _validated(json.dumps({"grammars": parts}))


def _remembering(work: Callable[[str], T]) -> Callable[[str], T]:
    remembered = lru_cache(_KEPT_GRAMMARS)(work)
    return lambda grammar: (remembered if len(grammar) <= _LONGEST_KEPT else work)(grammar)


@_remembering
def _validated(grammar: str) -> str:
    failed, messages = _on_deep_stack(
        lambda: LLMatcher.validate_grammar_with_warnings(grammar, limits=_PARSER_LIMITS)
    )
    if failed:
        raise _refusal(messages[0])
    return grammar


def _refusal(reason: str) -> ValueError:
    reason = next((plain for sign, plain in _PLAINER_ERRORS.items() if sign in reason), reason)
    return ValueError(f"the schema or pattern cannot be enforced: {reason}")


def _on_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses along a chain of references, and overflowing a stack kills the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _check_length(what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text)} characters, and the limit is {limit}")


def _answer_grammar(answer: StructuredOutputsParams) -> dict[str, Any]:
    _check_length("the pattern", answer.regex or answer.grammar or "", _LONGEST_PATTERN)
    if answer.regex is not None:
        text = grammar_from("regex", answer.regex)
    elif answer.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in answer.choice)
        _check_length("the list of choices", choices, _LONGEST_SCHEMA)
        text = f"start: CHOICE\nCHOICE: {choices}"
    elif answer.grammar is not None:
        text = grammar_from("grammar", answer.grammar)
    else:
        schema = answer_schema(answer)
        return _json_grammar({"type": "object"} if schema is None else schema)
    return json.loads(text)["grammars"][0] if text.startswith('{"grammars"') else {"lark_grammar": text}


def _arguments_grammar(form: ReplyFormat, function: Mapping[str, Any], crowded: bool) -> dict[str, Any]:
    given = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(given, Mapping):
        raise ValueError(f"the parameters of the function {function['name']!r} must be a JSON schema object")
    schema = {"type": "object", **given}
    strict = bool(function.get("strict"))
    as_json = _json_grammar(schema)
    writes_json = not (form.syntax and (form.syntax.entry or form.syntax.quote != '"'))
    if strict and writes_json:
        return as_json
    if crowded and writes_json:
        as_json["json_schema"]["x-guidance"] |= {"lenient": True, "coerce_one_of": True}
        with suppress(ValueError):
            _checked([as_json])
            return as_json
    if strict:  # so that no syntax takes a schema whose meaning llguidance cannot keep
        _checked([as_json])

    def compiled(parameters: Node) -> dict[str, Any]:
        lark = _on_deep_stack(lambda: ArgumentsGrammar(form, parameters, strict).lark(_WHITESPACE))
        _checked([{"lark_grammar": lark}])
        return {"lark_grammar": lark}

    try:
        return compiled({} if crowded and not strict else as_json["json_schema"])
    except (ValueError, RecursionError) as error:
        if strict:
            raise ValueError(f"in the function {function['name']!r}, {error}") from None
        return compiled({})


def _json_grammar(schema: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(dict(schema), ensure_ascii=False)
    _check_length("the schema", text, _LONGEST_SCHEMA)
    root = json.loads(text)  # a copy to edit
    whole = Schema(root)
    pending = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            _restate(node, whole)
            pending += [node.get(key) for key in ("items", "additionalProperties")]
            for key in ("properties", "patternProperties", "$defs", "definitions"):
                pending += field(node, key, dict).values()
            for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                pending += field(node, key, list)
    return {"json_schema": root | {"x-guidance": {"whitespace_pattern": _WHITESPACE}}}


def _restate(node: Node, schema: Schema) -> None:
    """Say in other words what llguidance would refuse."""
    required = field(node, "required", list)
    if (optional := len(field(node, "properties", dict)) - len(required)) > _MOST_OPTIONAL_KEYS:
        raise ValueError(
            f"an object has {optional} optional properties, and the limit is {_MOST_OPTIONAL_KEYS}"
        )
    if node.get("propertyNames") in ({"type": "string"}, {}, True):  # as every key is
        del node["propertyNames"]
    if field(node, "oneOf", list):  # a tag that has a default is optional, and without it the options overlap
        tags = [
            {
                key
                for key, tag in field(option, "properties", dict).items()
                if isinstance(tag, dict) and listed_values(tag)
            }
            for option in schema.options(node)
            if "properties" in option
        ]
        if tags:
            node["required"] = required + sorted(set.intersection(*tags))


class _Original:
    """A matcher that requests copy.

    The copies share its lexer: they take turns with it, it grows with each, and an overflow fails them all.
    """

    def __init__(self, build: Callable[[], LLMatcher]) -> None:
        self._build = build
        self.copies_left = 0

    def copy(self) -> LLMatcher:
        if self.copies_left <= 0:
            self._matcher = _on_deep_stack(self._build)
            self.copies_left = _COPIES
        self.copies_left -= 1
        return self._matcher.deep_copy()


class GrammarConstraint:
    """One reply's place in its grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, original: _Original) -> None:
        self._matcher = matcher
        self._original = original
        self._check()

    def copy(self) -> "GrammarConstraint":
        """Another reply at the same place, without compiling again."""
        return GrammarConstraint(self._matcher.deep_copy(), self._original)

    def fill_mask(self, out: NDArray[np.int32]) -> bool:
        out[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(out))
        self._check()
        return True

    @staticmethod
    def fill_masks(constraints: Mapping[int, "GrammarConstraint"], out: NDArray[np.int32]) -> None:
        """Each one's row of `out`, on several cores: a mask takes 20 us, and a step may need hundreds."""
        rows = sorted(constraints, key=lambda row: id(constraints[row]._original))  # a core takes a run
        fill_next_token_bitmask_par(_executor(), [(constraints[row]._matcher, row) for row in rows], out)
        for constraint in constraints.values():
            constraint._check()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            self._original.copies_left = 0
            raise _refusal(self._matcher.get_error())


@cache
def _executor() -> LLExecutor:
    os.environ.setdefault("RUST_MIN_STACK", str(8 << 20))  # as the main thread has; Rust's default is 2 MiB
    return LLExecutor(min(_ORIGINALS, os.cpu_count() or 1))


class Vocabulary:
    """A `tokenizer.json`, indexed for masks. That takes up to a second, so keep it."""

    def __init__(self, tokenizer_json: str, size: int, limits: Limits) -> None:
        ends = list(limits.eos_token_ids) or None
        tokens = LLTokenizer(tokenizer_json, max(size, limits.vocab_size), ends)

        @_remembering
        def originals(grammar: str) -> Iterator[_Original]:
            build = partial(LLMatcher, tokens, grammar, log_level=0, limits=_PARSER_LIMITS)
            return cycle([_Original(build) for _ in range(_ORIGINALS)])

        self._originals = originals

    def compile(self, grammar: str) -> GrammarConstraint:
        """Other threads run meanwhile."""
        original = next(self._originals(grammar))
        return GrammarConstraint(original.copy(), original)
