"""Structured output: one llguidance grammar for the whole reply, and the token masks that enforce it.

The reasoning is a free part of that grammar, so the rules bind from where it ends.
"""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from minimoe.engine.limits import Limits
from minimoe.engine.params import StructuredOutputsParams
from minimoe.text.replies import ReplyFormat

_WHITESPACE = r"[ \t\r\n]{1,32}"  # between JSON tokens: room to indent, but not to pad for ever
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # verbose ones quote the reply
_LONGEST_SCHEMA, _LONGEST_PATTERN = 1 << 18, 1 << 16  # characters
_STACK_BYTES = 1 << 29  # reserved, not used: enough for the deepest grammar of those lengths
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
    parts, arguments = {}, {}
    if answer:  # checked even where a call is required, which leaves no place for an answer
        parts["answer"] = _answer_grammar(answer)
    rule = None if calls and calls.required else "@answer" if answer else "TEXT"
    for i, function in enumerate(calls.functions if calls else ()):
        schema = function.get("parameters") or {"additionalProperties": False}
        parts[f"call{i}"] = _json_grammar({"type": "object", **schema}, lenient=not function.get("strict"))
        arguments[function["name"]] = f"@call{i}"
    lark = form.lark(prompt_ids, rule, arguments, parallel=bool(calls and calls.parallel))
    main = {"lark_grammar": lark + "\nTEXT: /(.|\\n)*/"}
    grammar = json.dumps({"grammars": [main, *({**part, "name": name} for name, part in parts.items())]})
    failed, messages = _on_deep_stack(
        lambda: LLMatcher.validate_grammar_with_warnings(grammar, limits=_PARSER_LIMITS)
    )
    if failed:
        raise ValueError(f"the schema or pattern cannot be enforced: {messages[0]}")
    return grammar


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
        schema: Any = {"type": "object"} if answer.json is None else answer.json
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the schema is not valid JSON: {error}") from None
        if not isinstance(schema, Mapping):
            raise ValueError(f"a JSON schema must be an object, not {type(schema).__name__}")
        return _json_grammar(schema, lenient=False)
    return json.loads(text)["grammars"][0] if text.startswith('{"grammars"') else {"lark_grammar": text}


def _json_grammar(schema: Mapping[str, Any], lenient: bool) -> dict[str, Any]:
    """`lenient` passes over the keywords that no mask can enforce, where they would be refused."""
    _check_length("the schema", json.dumps(dict(schema), ensure_ascii=False), _LONGEST_SCHEMA)
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": {**schema, "x-guidance": options}}


class GrammarConstraint:
    """One reply's place in its grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "GrammarConstraint":
        """Another reply at the same place, without compiling again."""
        return GrammarConstraint(self._matcher.deep_copy())

    def fill_mask(self, out: NDArray[np.int32]) -> bool:
        out[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(out))
        self._check()
        return True

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema or pattern cannot be enforced: {self._matcher.get_error()}")


class Vocabulary:
    """A `tokenizer.json`, indexed for masks. That takes up to a second, so keep it."""

    def __init__(self, tokenizer_json: str, size: int, limits: Limits) -> None:
        ends = list(limits.eos_token_ids) or None
        self._tokens = LLTokenizer(tokenizer_json, max(size, limits.vocab_size), ends)

    def compile(self, grammar: str) -> GrammarConstraint:
        """Other threads run meanwhile."""
        matcher = _on_deep_stack(lambda: LLMatcher(self._tokens, grammar, log_level=0, limits=_PARSER_LIMITS))
        return GrammarConstraint(matcher)
