"""NVRTC compiles every kernel for every supported architecture, with no GPU and no spills."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from minimoe import kernels
from minimoe.kernels.drafts import drafts
from minimoe.kernels.runtime import cache, jit
from tests.kernels import test_drafts
from tests.kernels.meta_calls import OPERATORS, calls

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the compiler's wheels are for Linux")
SOURCES = Path(kernels.__file__).parent
TOKENS = [1, 8, 16, 64, 128, 256, 512, 1024, 8192]


def instances(arch, counts=TOKENS):
    with jit.collecting(arch) as launched:
        for tokens in counts:
            for operator, arguments in calls(tokens):
                getattr(kernels, operator)(**arguments)
        progress = torch.empty(9, 4, dtype=torch.int32, device="meta")
        test_drafts.run(drafts, progress, [(0, 4, "decoding")], 3, 99)  # the engine's own operators
    return sorted(launched)


def test_the_calls_reach_every_operator_and_every_kernel():
    with jit.collecting("sm_90a"):
        assert {operator for operator, _ in calls(1)} == set(OPERATORS)
    pattern = re.compile(r"__global__[^{]*?\bvoid\s+(\w+)")
    written = {
        (str(file.relative_to(SOURCES)), name)
        for file in SOURCES.glob("*/*.cu")
        for name in pattern.findall(file.read_text())
    }
    assert {(source, name.partition("<")[0]) for source, name in instances("sm_90a")} == written


def fewer(arch):
    """The portable code has fewer tilings."""
    return instances(arch, [1, 128, 8192])


def one_of_each(arch):
    """The last instance of each kernel template."""
    return list({kernel.name.partition("<")[0]: kernel for kernel in instances(arch)}.values())


@pytest.mark.parametrize(
    ("arch", "chosen"),  # the last three share their code
    [("sm_90a", instances), ("sm_89", fewer), ("sm_80", one_of_each), ("sm_120", one_of_each)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_every_kernel_compiles_without_spills(arch, chosen):
    def complaints(kernel):
        log = cache.compile_kernel(kernel, arch).log
        assert "spill stores" in log, f"ptxas gave no report for {kernel.name}"
        slow = r"[1-9]\d* bytes (?:spill stores|stack frame)|Potential Performance Loss.*"
        return [f"{kernel.name}: {found}" for found in re.findall(slow, log)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [line for lines in pool.map(complaints, chosen(arch)) for line in lines]
    assert not found, "\n".join(found)
