"""What a release offered keeps working. Each record lists one fact a line, and every fact must still hold.

To record a release, run this test in a checkout of it with RECORD set to the new file's path.
"""

import argparse
import dataclasses
import inspect
import os
import re
from contextlib import closing
from pathlib import Path

import pytest

import minimoe
from minimoe import kernels
from minimoe.cli import main
from minimoe.text.tokenizer import Tokenizer
from tests.text.reply_families import write_tokenizer

KERNELS = Path(kernels.__file__).parent


def argument_facts(name, function):
    """A new argument passes if it has a default and takes no old one's place."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} needs ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(named):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name}{default}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} in place {place}"


def class_facts(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    yield from argument_facts(name, kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    yield from (f"{name} has {field}" for field in getattr(kind, "_fields", fields) if field[0] != "_")
    for member, value in inspect.getmembers(kind):
        if member[0] == "_" and member not in ("__enter__", "__exit__"):
            continue
        if inspect.isfunction(value):
            yield from argument_facts(f"{name}.{member}", value)
        elif isinstance(value, property):
            yield f"{name} has {member}"


def python_facts():
    for module in minimoe, kernels:
        for member in module.__all__:
            name = f"{module.__name__}.{member}"
            value = getattr(module, member)
            if inspect.isclass(value):
                yield from class_facts(name, value) if not issubclass(value, dict) else [f"{name} is a dict"]
            elif callable(value):
                yield from argument_facts(name, value)
            else:
                yield f"{name} = {value!r}"


def with_includes(path):
    text = path.read_text()
    included = re.findall(r'^#include "(.+\.cu)"', text, re.MULTILINE)
    return text + "".join(with_includes(path.parent / name) for name in included)


def source_facts():
    for path in sorted(KERNELS.glob("*.cu")):
        source = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)", "", with_includes(path))
        for kernel in re.findall(r"__global__\s+void\s+(\w+)", source):
            yield f"minimoe/kernels/{path.name} gives the kernel {kernel}"


def flag_facts(monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    with pytest.raises(SystemExit):
        main(["--help"])
    [commands] = [action for action in parsers[0]._actions if action.dest == "command"]
    for command, parser in commands.choices.items():
        yield f"minimoe {command} needs ({', '.join(a.dest for a in parser._actions if a.required)})"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"minimoe {command} takes {flag}, by default {action.default!r}"
                yield from (f"minimoe {command} takes {flag} {choice}" for choice in action.choices or ())


def server_facts(folder):
    from tests.server.scripted import ScriptedServer

    with closing(ScriptedServer(Tokenizer(write_tokenizer(folder, "plain")))) as server:
        server.say("Hello")
        server.post("/v1/completions")
        paths = server.http.get("/openapi.json").json()["paths"]
        for path in dict.fromkeys([*paths, "/", "/openapi.json"]):
            for method in "GET", "POST":
                if server.http.request(method, re.sub("{.*}", "model", path)).status_code not in (404, 405):
                    yield f"route {method} {re.sub('{.*}', 'NAME', path)}"
        metrics = server.http.get("/metrics").text
    for name, kind in re.findall(r"^# TYPE (\S+) (\w+)", metrics, re.MULTILINE):
        yield f"metric {name} is a {kind}"
    for name, label in re.findall(r"^([\w:]+)\{(\w+)=", metrics, re.MULTILINE):
        yield f"metric {name} has the label {label}"


def test_what_was_released_still_holds(tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    facts = dict.fromkeys(
        [*python_facts(), *source_facts(), *flag_facts(monkeypatch), *server_facts(tmp_path)]
    )
    if target := os.environ.get("RECORD"):
        Path(target).write_text("".join(f"{fact}\n" for fact in facts))
    records = sorted(Path(__file__).parent.glob("*.txt"))
    assert records
    broken = [fact for record in records for fact in record.read_text().splitlines() if fact not in facts]
    assert not broken, "\n".join(broken)
