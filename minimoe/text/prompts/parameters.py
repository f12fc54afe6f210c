"""A function's parameters, for templates that print a summary of a schema and know few keywords."""

import json
import re
from typing import Any

from minimoe.text.schemas import Node, Schema, field, listed_values

# In a parameter's JSON: references, unions, lists of objects or of choices, and choices that are no strings.
_NOT_PRINTED = re.compile(
    r'"(\$ref|anyOf|oneOf|allOf|const)": |"items": \{[^{]*"(properties|enum)": |"enum": \[(?!")|"type": \['
)
_DEEPEST = 12  # levels of a parameter that are shown


def inline_parameters(function: Node) -> list[Node]:
    """Rewrite the parameters that would be printed as `any` or without their values, and return those."""
    root = field(function, "parameters", dict)
    if not _NOT_PRINTED.search(json.dumps(root, default=str)):
        return []
    schema = Schema(root)
    top = root if "properties" in root else schema.options(root)[0]
    properties = field(top, "properties", dict)
    inlined = {
        name: _inline(schema, node, ())
        for name, node in properties.items()
        if _NOT_PRINTED.search(json.dumps(node, default=str))
    }
    function["parameters"] = top | {"properties": properties | inlined}
    return list(inlined.values())


def _inline(schema: Schema, node: Any, path: tuple[int, ...]) -> Node:
    """A copy with no references, and `anyOf` as its only union. A recursive one ends where it repeats."""
    if id(node) in path or len(path) > _DEEPEST:
        return {}
    path += (id(node),)
    options = schema.options(node)
    for option in options:
        if values := listed_values(option):
            option["enum"] = values
        if "items" in option:
            option["items"] = _inline(schema, option["items"], path)
        if properties := field(option, "properties", dict):
            option["properties"] = {name: _inline(schema, inner, path) for name, inner in properties.items()}
    real = [option for option in options if option.get("type") != "null"] or options
    nullable = {"nullable": True} if len(real) < len(options) else {}
    if len(real) == 1:
        return real[0] | nullable
    notes = {key: node[key] for key in ("description", "default") if key in node}
    types = " | ".join(dict.fromkeys(str(option.get("type", "any")) for option in real))
    return {"type": types, "anyOf": real, **notes, **nullable}


def typescript(node: Node) -> str:
    """An inlined schema as the type that Harmony's format document would write."""
    if values := field(node, "enum", list):
        text = " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    elif options := field(node, "anyOf", list):
        text = " | ".join(map(typescript, options))
    elif properties := field(node, "properties", dict):
        required = set(map(str, field(node, "required", list)))
        text = "{\n"
        for name, inner in properties.items():
            text += f"// {inner['description']}\n" if "description" in inner else ""
            text += f"{name}{'' if name in required else '?'}: {typescript(inner)},\n"
        text += "}"
    elif node.get("type") == "array":
        item = typescript(field(node, "items", dict))
        text = f"({item})[]" if " | " in item else f"{item}[]"
    else:
        text = str(node.get("type", "any")).replace("integer", "number")
    return f"{text} | null" if node.get("nullable") else text
