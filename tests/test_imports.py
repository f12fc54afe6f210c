"""Imports run one way, and the light parts stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "minimoe"
LEVELS = {
    "kernels": 0,
    "checkpoint": 1,
    "models": 2,
    "engine": 3,
    "text": 4,
    "jobs": 5,
    "llm": 6,
    "server": 6,
}
TOP = 7  # the level of the rest


def imported_parts(path):
    package = ["minimoe", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            names = [[*base, *module, alias.name] for alias in node.names]
        yield from (name[1] for name in names if name[0] == "minimoe" and len(name) > 1)


def test_imports_run_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in PACKAGE.rglob("*.py")
        if (own := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) in LEVELS
        for other in imported_parts(path)
        if other != own and other != "__version__" and LEVELS.get(other, TOP) >= LEVELS[own]
    ]
    assert not upward


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import minimoe.engine.scheduling.loop, minimoe.engine.options", "torch"),
        (
            "from minimoe import LLM; import minimoe.engine.engine",
            "transformers huggingface_hub fastapi llguidance",
        ),
    ],
)
def test_heavy_packages_load_only_when_needed(statement, unwanted):
    script = f"import sys; {statement}; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert run.returncode == 0, run.stderr
    assert not set(unwanted.split()) & set(run.stdout.split())
