"""The examples run, and nvcc takes the kernels' sources as a C++ library."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.kernels.test_compile import SOURCES, one_of_each

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_python_example(capsys):
    runpy.run_path(str(EXAMPLES / "moe_layer.py"))
    assert "relative error" in capsys.readouterr().out


@needs_nvcc
def test_the_cpp_example_builds(tmp_path):
    run("nvcc", "-std=c++20", "-arch=sm_80", EXAMPLES / "rms_norm.cu", "-o", tmp_path / "example")


@needs_nvcc
@pytest.mark.gpu
def test_the_cpp_example_runs(tmp_path):
    run("nvcc", "-std=c++20", "-arch=native", EXAMPLES / "rms_norm.cu", "-o", tmp_path / "example")
    assert run(tmp_path / "example").startswith("0 of ")


@needs_nvcc
def test_one_program_can_include_every_kernel(tmp_path):
    lines = [f'#include "{source}"' for source in sorted(SOURCES.rglob("*.cu"))]
    lines += ["namespace minimoe {", "const void* kernels[] = {"]
    lines += [f"reinterpret_cast<const void*>(&{name})," for _, name in one_of_each("sm_90a")]
    program = tmp_path / "program.cu"
    program.write_text("\n".join([*lines, "};", "}"]))
    # test_compile.py makes the machine code of these same instances.
    flags = ["-std=c++20", "-gencode=arch=compute_90a,code=sm_90a", "-fdevice-syntax-only"]
    run("nvcc", *flags, "-c", program, "-o", tmp_path / "program.o")
