"""vLLM's ways to write a command line: underscores, short and dotted flags, JSON values, a YAML file."""

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from minimoe.compat.table import NOT_NEEDED, REFUSED, by_name

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    **{f"-O{level}": f"--optimization-level={level}" for level in range(4)},
}
_SWITCHES = ("enable_", "disable_", "trust_", "async_", "skip_", "language_", "allow_", "use_", "return_")
_LISTS = ("cudagraph_capture_sizes", "cuda_graph_sizes", "lora_modules", "logits_processors")


def respell(arguments: Iterable[str], parser: argparse.ArgumentParser) -> Iterator[str]:
    """Each of the parser's flags in its long form with dashes. `--a.b 1` becomes `--a={"b": 1}`."""
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        flag, *keys = name.split(".")
        flag = _SHORT.get(flag, flag.replace("_", "-"))
        if argument == "--":
            yield from (argument, *rest)
        elif " " in name or flag.partition("=")[0] not in parser._option_string_actions:
            yield argument
        elif keys:
            nested = json_or_text(value if equals else next(rest, ""))
            for key in reversed(keys):
                nested = {key: nested}
            yield f"{flag}={json.dumps(nested)}"
        else:
            yield flag + equals + value


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


class JsonObject(argparse.Action):
    """Given again, it adds to the object."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: str | None = None) -> None:
        if not isinstance(value := json_or_text(text), dict):
            raise argparse.ArgumentError(self, f"expected a JSON object, not {text!r}")
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest), value))


class Strings(argparse.Action):
    """Several words, or a JSON list of them. It stores a list only if that ends in a bare word."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: str | None = None) -> None:
        if words[0].startswith("["):
            listed = json_or_text(words[0])
            if not (isinstance(listed, list) and listed and all(isinstance(word, str) for word in listed)):
                raise argparse.ArgumentError(self, 'a list must be JSON strings, as in \'["a", "b"]\'')
            words = [*listed, *words[1:]] if words[1:] else tuple(listed)
        setattr(namespace, self.dest, words)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def add_unlisted(parser: argparse.ArgumentParser) -> None:
    """The flags that are not needed or are refused, which `--help` leaves out."""
    for name in by_name(NOT_NEEDED + REFUSED):
        flag = name.replace("_", "-")
        if name.startswith(_SWITCHES):
            parser.add_argument(f"--{flag}", action="store_const", const=True, help=argparse.SUPPRESS)
            parser.add_argument(
                f"--no-{flag}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS
            )
        else:
            count = "+" if name in _LISTS else None
            parser.add_argument(f"--{flag}", type=json_or_text, nargs=count, help=argparse.SUPPRESS)


def config_flags(path: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    """The flags that a YAML file's keys stand for."""
    import yaml

    try:
        content = Path(path).read_bytes()
        values = yaml.safe_load(content) or {}
        as_written = yaml.load(content, yaml.BaseLoader)  # or a key of 0123 would become 83
    except (OSError, yaml.YAMLError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        parser.error(f"{path} must map the names of flags to values, as in `port: 8000`")
    for key, value in values.items():
        name = key.lstrip("-").replace("_", "-")
        action = parser._option_string_actions.get(f"--{name}")
        if action and action.nargs == 0 and isinstance(value, bool):
            if value or f"--no-{name}" in parser._option_string_actions:
                yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, dict):
            yield f"--{name}={json.dumps(value, default=str)}"
        elif isinstance(value, list):
            yield f"--{name}={json.dumps(as_written[key])}"
        elif value is not None:
            yield f"--{key.lstrip('-')}={as_written[key]}"
