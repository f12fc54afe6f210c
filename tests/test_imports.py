"""Imports run one way, and the light parts stay light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A part may import those on earlier lines. What no line names, such as the package's own __init__, is on top.
LAYERS = [
    ["kernels"],
    ["checkpoint"],
    ["models"],
    ["engine"],
    ["text"],
    ["jobs"],
    ["compat"],
    ["llm", "server"],
]
ENGINE_LAYERS = [
    ["params", "outputs"],
    ["speculative_config"],
    ["options", "limits"],
    ["scheduling"],
    ["capacity"],
    ["device"],
    ["training", "speculation"],
    ["startup"],
    ["ranks"],
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "minimoe").rglob("*.py")
}


def imported_by(path):
    """The package's modules that a file names in any import, also inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                if (submodule := f"{node.module}.{alias.name}") in MODULES:
                    yield submodule
                elif node.module in MODULES and alias.name != "__version__":
                    yield node.module


IMPORTS = {module: set(imported_by(path)) for module, path in MODULES.items()}


def test_no_files_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


@pytest.mark.parametrize(("package", "layers"), [("minimoe.", LAYERS), ("minimoe.engine.", ENGINE_LAYERS)])
def test_imports_run_one_way(package, layers):
    levels = {part: level for level, parts in enumerate(layers) for part in parts}

    def part(module):
        return module.removeprefix(package).partition(".")[0]

    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        if module.startswith(package) and part(module) in levels
        for other in others
        if f"{other}.".startswith(package) and part(other) != part(module)
        if levels.get(part(other), len(layers)) >= levels[part(module)]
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
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    assert not set(unwanted.split()) & set(run.stdout.split())
