"""What a JSON schema allows, with its references and unions taken apart. Any value may be given as one."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from minimoe.engine.params import StructuredOutputsParams

Node = dict[str, Any]
T = TypeVar("T", dict[str, Any], list[Any])

TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
NOTES = frozenset(("title", "description", "default", "examples", "discriminator"))  # they bind nothing
# References can multiply a schema without end, so the work on one is bounded, in characters read.
_FREE_WORK = 1 << 17
_WORK_PER_CHARACTER = 32
_WORK_PER_STEP = 128


class Schema:
    """With `exact`, what cannot be worked out raises `ValueError`. Otherwise it is passed over."""

    def __init__(self, root: Any, exact: bool = False) -> None:
        self.root = root
        self.exact = exact
        self._work_left = _FREE_WORK + _WORK_PER_CHARACTER * len(str(root))

    def cannot(self, what: str) -> None:
        if self.exact:
            raise ValueError(f"the schema cannot be enforced in this model's calls: it has {what}")

    def options(self, node: Any) -> list[Node]:
        """Plain schemas, of which a value must fit one. None has a reference, a union or several types."""
        found: list[Node] = []
        pending = [node]
        while pending:
            node = pending.pop()
            if self._work_left < 0:
                self.cannot("references that go round in a circle, or multiply too far")
                return [{}]
            self._work_left -= _WORK_PER_STEP + len(str(node))
            node = dict(node) if isinstance(node, Mapping) else {}
            if (parts := self._take_apart(node)) is None:
                found.append(node)
            else:
                pending += [self._both(part, node) for part in reversed(parts)]
        return found

    def _take_apart(self, node: Node) -> list[Any] | None:
        """Remove one keyword that stands for other schemas, and return those."""
        if "$ref" in node:
            return [self._target(str(node.pop("$ref")))]
        for union in ("anyOf", "oneOf"):
            if field(node, union, list):
                return node.pop(union)
        if field(node, "allOf", list):
            part, *node["allOf"] = node["allOf"]
            return [part]
        if field(node, "type", list):
            return [{"type": name} for name in node.pop("type")]
        return None

    def _target(self, reference: str) -> Any:
        node = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            node = None
        if node is None or reference.partition("/")[0] != "#":
            self.cannot(f"the reference {reference!r}")
            return {}
        return node

    def _both(self, inner: Any, outer: Node) -> Node:
        inner = inner if isinstance(inner, Mapping) else {}
        both = {**inner, **outer}
        later = [*field(inner, "allOf", list), *field(outer, "allOf", list)]
        for key in sorted(inner.keys() & outer.keys() - NOTES - {"allOf"}):
            if key == "required":
                both[key] = field(inner, key, list) + field(outer, key, list)
            elif key == "properties":
                both[key] = properties = dict(field(inner, key, dict))
                for name, node in field(outer, key, dict).items():
                    properties[name] = {"allOf": [properties[name], node]} if name in properties else node
            elif key in ("$ref", "anyOf", "oneOf"):
                later.append({key: inner[key]})
            elif inner[key] != outer[key]:
                self.cannot(f"two values of {key!r} for one place")
        both.pop("allOf", None)
        return both | {"allOf": later} if later else both


def field(node: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """A keyword's value, or an empty one if it is missing or of the wrong kind."""
    value = node.get(key)
    return value if isinstance(value, kind) else kind()


def listed_values(option: Node) -> list[Any]:
    return [option["const"]] if "const" in option else field(option, "enum", list)


def types_of(option: Node) -> list[str]:
    if option.get("type") in TYPES.values():
        return [option["type"]]
    if values := listed_values(option):
        return list(dict.fromkeys(TYPES.get(type(value), "array") for value in values))
    return ["object"] if "properties" in option else ["array"] if "items" in option else [*TYPES.values()]


def answer_schema(answer: StructuredOutputsParams | None) -> Mapping[str, Any] | None:
    """The JSON schema that an answer must fit, if it was given one."""
    if answer is None or answer.json is None:
        return None
    try:
        schema = json.loads(answer.json) if isinstance(answer.json, str) else answer.json
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise ValueError(f"a JSON schema must be an object, not {type(schema).__name__}")
    return schema
