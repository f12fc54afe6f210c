"""Typed access to config.json. Each error names the file and the key."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from minimoe.checkpoint.files import CheckpointError

_T = TypeVar("_T")
MOST_TOKENS = 2**31 - 1  # ids and positions are int32
_WIDEST = 1 << 17  # past any model's widths and counts: a wrong one is refused before it takes memory
_OUTRANKED = {
    "rope_parameters": "rope_scaling",
    "type": "rope_type",
}  # a key, and the spelling read before it


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    hidden = {_OUTRANKED.get(key) for key in overrides}
    result = {key: value for key, value in values.items() if key not in hidden}
    for key, value in overrides.items():
        old = result.get(key)
        if isinstance(value, Mapping):
            value = _merged(old if isinstance(old, dict) else {}, value)
        result[key] = value
    return result


class Config:
    """A JSON object in which null counts as absent. A key with no default is required."""

    def __init__(self, values: dict[str, Any], path: Path, prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._path = path
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def overridden(self, overrides: Mapping[str, Any]) -> "Config":
        """A copy with `overrides` laid over it. Nested objects are merged key by key."""
        return Config(_merged(self._values, overrides), self._path, self._prefix)

    def text_model(self) -> "Config":
        """The language model's keys, which a model that also takes images keeps under `text_config`."""
        if "text_config" not in self:
            return self
        text = self.section("text_config")
        if "tie_word_embeddings" in self:
            text.setdefaults(tie_word_embeddings=self.flag("tie_word_embeddings"))
        return text

    def setdefaults(self, **defaults: Any) -> None:
        """Give the values that a family implies where its config is silent."""
        self._values = defaults | self._values

    def pick(self, *keys: str) -> str:
        """Of a key's spellings, the one that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def error(self, key: str, problem: str) -> CheckpointError:
        value = f"is {json.dumps(self._values[key])}" if key in self else "is missing"
        return CheckpointError(f"{self._path}: {self._prefix}{key} {value}; {problem}")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = _WIDEST) -> int:
        demand = f"it must be a whole number from {least} to {most:,}"
        return self._get(key, default, lambda x: type(x) is int and least <= x <= most, demand)

    def tokens(self, key: str, default: int | None = None) -> int:
        """A count of tokens, which may be far larger than a size."""
        return self.size(key, default, most=MOST_TOKENS)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        def valid(x: Any) -> bool:
            return type(x) in (int, float) and (1e-38 < x < 1e38 or (zero and x == 0))

        return float(self._get(key, default, valid, "it must be a positive number that float32 holds"))

    def text(self, key: str) -> str:
        return self._get(key, None, lambda x: type(x) is str, "it must be a string")

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, lambda x: type(x) is bool, "it must be true or false")

    def choice(self, key: str, supported: Collection[_T], default: _T | None = None) -> _T:
        listed = ", ".join(map(json.dumps, supported))
        return self._get(key, default, lambda x: x in list(supported), f"supported: {listed}")

    def items(self, key: str, kind: type[_T]) -> list[_T]:
        def valid(x: Any) -> bool:
            return type(x) is list and all(type(item) is kind for item in x)

        return self._get(key, [], valid, f"it must be a list of {kind.__name__}")

    def each_layer(self, key: str, supported: list[str], default: list[str]) -> list[str]:
        """A list with a choice for each layer."""
        types = self.items(key, str) or default
        if len(types) != len(default) or not set(types) <= set(supported):
            raise self.error(key, f"each of the {len(default)} layers needs {' or '.join(supported)}")
        return types

    def sections(self, key: str) -> dict[str, "Config"]:
        """An object of objects."""
        section = self.section(key)
        return {name: section.section(name) for name in section}

    def section(self, key: str) -> "Config":
        values = self._get(key, {}, lambda x: type(x) is dict, "it must be an object")
        return Config(values, self._path, f"{self._prefix}{key}.")

    def _get(self, key: str, default: Any, valid: Callable[[Any], bool], demand: str) -> Any:
        value = self._values.get(key, default)
        if not valid(value):
            raise self.error(key, demand)
        return value
