"""A function's schema as a Lark grammar of its arguments, in any order and in any `CallSyntax`.

llguidance's own grammar for a schema knows JSON alone, and one order of keys. Here it only does the
numbers and the JSON strings.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from minimoe.text.replies.plain import ReplyFormat, quoted
from minimoe.text.schemas import NOTES, Node, Schema, field, listed_values, types_of
from minimoe.text.syntaxes import TAG

_TRACKED_KEYS = 64  # a rule's parameter has this many bits, one for each key that has been written
_ANY = "(?s:.*)"
_BARE_KEY = re.compile(r'(?!\s)[^"{}\[\],:<>]+(?<!\s)')  # any other key needs quotes to be read back
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {  # of strings that have no JSON quotes
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}


class ArgumentsGrammar:
    """Unless `strict`, it passes over whatever it cannot enforce."""

    def __init__(self, form: ReplyFormat, parameters: Mapping[str, Any], strict: bool) -> None:
        self._schema = Schema(parameters, exact=strict)
        self._literal = form.literal
        self._syntax = form.syntax
        self._quote = form.syntax.quote if form.syntax else '"'
        self._space = "SPACE?" if self._quote == '"' else ""
        self._names: dict[str, str] = {}  # of the rules, by what they stand for
        self._rules: list[str] = []

    def lark(self, space: str) -> str:
        options = [each for each in self._schema.options(self._schema.root) if "object" in types_of(each)]
        write = self._entries if self._syntax and self._syntax.entry else self._object
        start = " | ".join(map(write, options or [{}]))
        return "\n".join([f"start: {start}", f"SPACE: /{space}/", *self._rules])

    def _rule(self, meaning: str, body: Callable[[], str] | None = None, prefix: str = "r") -> str:
        """The name of a rule, which is written once. A prefix in capitals makes it one lexeme."""
        if (key := prefix + meaning) not in self._names:
            name = f"{prefix}{len(self._names)}"
            self._names[key] = name  # before the body, which may come back to it
            self._rules.append(f"{name}: {body() if body else meaning}")
        return self._names[key]

    def _value(self, node: Any) -> str:
        node = {key: node[key] for key in node if key not in NOTES} if isinstance(node, Mapping) else {}
        return self._rule(str(node), lambda: " | ".join(map(self._option, self._schema.options(node))))

    def _option(self, option: Node) -> str:
        if values := listed_values(option):
            return " | ".join(map(self._constant, values))
        return " | ".join(self._of_type(name, option) for name in types_of(option))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and self._quote != '"':
            return f"{self._literal(self._quote)} {quoted(value)} {self._literal(self._quote)}"
        return quoted(json.dumps(value, ensure_ascii=False))

    def _of_type(self, name: str, option: Node) -> str:
        if name == "object":
            return self._object(option)
        if name == "array":
            return self._array(option)
        if name == "string" and self._quote != '"':
            return f"{self._literal(self._quote)} {self._raw_string(option, self._quote)}"
        leaf = {"type": name, "x-guidance": {"whitespace_flexible": False}}
        for key in _STRING_KEYWORDS if name == "string" else _NUMBER_KEYWORDS:
            if key in option and self._keeps(f"start: %json {json.dumps(leaf | {key: option[key]})}"):
                leaf[key] = option[key]
        return self._rule(f"%json {json.dumps(leaf)}")

    def _keeps(self, lark: str) -> bool:
        """Whether to keep a keyword whose grammar this is. In a strict function, a bad one fails later."""
        return self._schema.exact or not LLMatcher.validate_grammar_with_warnings(lark)[0]

    def _raw_string(self, option: Node, closing: str) -> str:
        """A string with no escapes, and `closing`. It spells no tag that the parser would end it at."""
        assert self._syntax
        ends = TAG.findall(closing) + TAG.findall(self._syntax.around_call[2])[-1:]
        terms = [f"/{_ANY}/", f"~(/{_ANY}/ ({' | '.join(map(quoted, ends))}) /{_ANY}/)"]
        patterns = []
        if "minLength" in option or "maxLength" in option:
            patterns.append(f"(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})")
        if isinstance(pattern := option.get("pattern"), str):  # unanchored, it may match anywhere
            before = "" if "^" in pattern[:3] else _ANY
            after = "" if "$" in pattern[-3:] else _ANY
            patterns.append(f"{before}(?:{pattern}){after}")
        if str(option.get("format")) in _FORMATS:
            patterns.append(_FORMATS[option["format"]])
        elif "format" in option:
            self._schema.cannot(f"the format {option['format']!r}")
        regexes = (f"/{regex_to_lark(each, 'dw')}/" for each in patterns)
        terms += [regex for regex in regexes if self._keeps(f"start: {regex}")]
        text = f"({' & '.join(terms)})"
        if "<[" in (end := self._literal(closing)):
            return f"{self._rule(text, prefix='T')} {end}"
        return self._rule(f"{text} {end}", prefix="T")  # one lexeme, or the text would run on into its end

    def _array(self, option: Node) -> str:
        comma = f'"," {self._space}'
        least = option["minItems"] if isinstance(option.get("minItems"), int) else 0
        most = option["maxItems"] if isinstance(option.get("maxItems"), int) else None
        item = f"{self._value(option.get('items'))} {self._space}"
        heads = [f"{self._value(node)} {self._space}" for node in field(option, "prefixItems", list)[:most]]
        if option.get("items") is False:
            most = len(heads)
        heads = heads or [item]
        more = "" if most is None else max(most - len(heads), 0)
        tail = f"({comma} {item}){{{max(least - len(heads), 0)},{more}}}" if more != 0 else ""
        for i in reversed(range(len(heads))):
            tail = f"({comma if i else ''} {heads[i]} {tail}){'?' if i >= least else ''}"
        return f'"[" {self._space} {tail if most != 0 else ""} "]"'

    def _object(self, option: Node) -> str:
        space = self._space
        is_json = self._quote == '"'

        def member(key: str, node: Any) -> str:
            return f'{key} ":" {space} {self._value(node)} {space}'

        def spell(key: str) -> str:
            return key if not is_json and _BARE_KEY.fullmatch(key) else quoted(key)

        other = r'/"[^"\\\x00-\x1f]*"/' if is_json else r'/[^\s"{}\[\],:<>]+/'
        members = self._members(option, member, f'"," {space}', spell, other)
        return f'"{{" {space} {members} "}}"'

    def _entries(self, option: Node) -> str:
        assert self._syntax
        before_key, after_key, closing = self._syntax.around_entry

        def value(option: Node) -> str:
            if listed := listed_values(option):
                texts = (
                    each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in listed
                )
                return f"({' | '.join(map(quoted, texts))}) {self._literal(closing)}"
            if "string" in types_of(option):  # with no type at all, any other value is such a text too
                return self._raw_string(option, closing)
            return f"({self._option(option)}) {self._literal(closing)}"

        def member(key: str, node: Any) -> str:
            values = " | ".join(map(value, self._schema.options(node)))
            return f"{self._literal(before_key)} {key} {self._literal(after_key)} ({values})"

        return self._members(option, member, "", str, r"/[^\s<>]+/")

    def _members(
        self,
        option: Node,
        member: Callable[[str, Any], str],
        comma: str,
        spell: Callable[[str], str],
        other: str,
    ) -> str:
        """The required keys and any of the others, each once. `other` matches a key that is not listed."""
        for keyword in sorted(option.keys() & {"patternProperties", "minProperties", "maxProperties"}):
            self._schema.cannot(f"the keyword {keyword!r}")
        properties = field(option, "properties", dict)
        extra = "patternProperties" in option or option.get("additionalProperties")
        required = dict.fromkeys(map(str, field(option, "required", list)))
        if len(required) > _TRACKED_KEYS:
            self._schema.cannot(f"an object with over {_TRACKED_KEYS} required keys")
        nodes = {key: properties.get(key, extra) for key in required | properties}
        keys = {key: quoted(spell(key)) for key in nodes}
        rules = [
            self._rule(member(keys[key], node))
            for key, node in nodes.items()
            if node is not False or key in required
        ]
        tracked = rules[:_TRACKED_KEYS]
        untracked = rules[_TRACKED_KEYS:]
        if extra is not False:
            unlisted = f"{other} & ~({' | '.join(keys.values())})" if keys else other
            untracked.append(self._rule(member(self._rule(unlisted, prefix="T"), extra)))
        if not tracked:
            return f"({untracked[0]} ({comma} {untracked[0]})*)?" if untracked else '""'
        return self._in_any_order(tracked, untracked, len(required), comma)

    def _in_any_order(self, tracked: list[str], untracked: list[str], required: int, comma: str) -> str:
        """Each tracked rule comes once at most, and the first `required` of them must come."""
        rest = f"m{len(self._rules)}"  # its parameter has a bit for each key so far
        complete = f" %if is_ones([0:{min(required, _TRACKED_KEYS)}])" if required else ""
        later = [f"{comma} {rule} {rest}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(tracked)]
        later += [f"{comma} {rule} {rest}::_" for rule in untracked]
        self._rules.append(f'{rest}::_: ""{complete} | {" | ".join(later)}')
        first = [f"{rule} {rest}::{1 << i:#x}" for i, rule in enumerate(tracked)]
        first += [f"{rule} {rest}::0x0" for rule in untracked]
        return f"({' | '.join(first)}){'' if required else '?'}"
