"""The kernel cache, with the real compiler."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from minimoe.kernels.runtime import cache, jit, nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the compiler's wheels are for Linux")
KERNEL = jit.Kernel("layout/copy.cu", "copy<uint4, uint4, 1, 256, 2>")
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIMOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_unsaved", {})
    return tmp_path / "cache"


@pytest.fixture
def repeatable():
    if nvrtc.version() < (12, 9):
        pytest.skip("this compiler gives other bytes each time")


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_instance", lambda *job: pytest.fail("compiled again"))


def test_a_built_kernel_is_a_plain_cubin_that_is_found_again(folder, monkeypatch):
    jit.build([KERNEL], "sm_90a", progress=False)
    (file,) = folder.iterdir()
    assert file.suffix == ".cubin" and file.read_bytes().startswith(ELF)
    forbid_compiling(monkeypatch)
    assert cache.cubin(KERNEL, "sm_90a") == file.read_bytes()


def test_the_key_holds_all_that_shapes_the_code(folder, monkeypatch):
    cache.cubin(KERNEL, "sm_90a")
    cache.cubin(KERNEL, "sm_80")
    cache.cubin(KERNEL._replace(name="copy<uint4, uint4, 2, 256, 2>"), "sm_80")
    monkeypatch.setattr(nvrtc, "versions", lambda: "a later compiler")
    cache.cubin(KERNEL, "sm_80")
    monkeypatch.setattr(cache, "_source_digest", lambda source: "an edited source")
    cache.cubin(KERNEL, "sm_80")
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    ],
    ids=["emptied", "cut short", "one bit"],
)
def test_a_damaged_file_is_compiled_again(folder, monkeypatch, damage, repeatable):
    good = cache.cubin(KERNEL, "sm_90a")
    (file,) = folder.iterdir()
    file.write_bytes(damage(good))
    assert cache.cubin(KERNEL, "sm_90a") == good
    forbid_compiling(monkeypatch)
    assert cache.cubin(KERNEL, "sm_90a") == good


def test_two_processes_fill_one_folder_at_once(repeatable, folder, monkeypatch):
    names = [f"copy<uint4, uint4, {rank}, 256, 2>" for rank in range(1, 5)]
    script = (
        "from minimoe.kernels.runtime import cache; print(flush=True); input()\n"
        f"for name in {names}: cache.cubin(cache.Kernel('layout/copy.cu', name), 'sm_90a')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # both have imported torch: now they start together
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate(timeout=120)
        assert process.returncode == 0
    assert len(list(folder.iterdir())) == len(names)
    forbid_compiling(monkeypatch)
    assert all(cache.cubin(jit.Kernel("layout/copy.cu", name), "sm_90a").startswith(ELF) for name in names)


def test_a_read_only_folder_still_serves(folder, monkeypatch):
    good = cache.cubin(KERNEL, "sm_90a")
    (file,) = folder.iterdir()
    folder.chmod(0o555)
    try:
        assert cache.cubin(KERNEL, "sm_80").startswith(ELF)
        forbid_compiling(monkeypatch)
        assert cache.cubin(KERNEL, "sm_90a") == good == file.read_bytes()
        assert cache.cubin(KERNEL, "sm_80").startswith(ELF)
    finally:
        folder.chmod(0o755)


def test_a_folder_that_cannot_be_written_gives_one_warning(folder, monkeypatch, caplog):
    folder.write_text("a file in the folder's place stops even root")
    monkeypatch.setattr(logging.getLogger("minimoe"), "propagate", True)
    jit.build([KERNEL], "sm_90a", progress=False)
    cache.cubin(KERNEL, "sm_80")
    assert caplog.text.count("MINIMOE_CACHE") == 1
    forbid_compiling(monkeypatch)
    assert cache.cubin(KERNEL, "sm_90a").startswith(ELF)


def test_a_kernel_that_does_not_compile_is_named(folder):
    with pytest.raises(jit.KernelError, match=r"copy<uint4> in layout/copy\.cu"):
        jit.build([KERNEL._replace(name="copy<uint4>")], "sm_90a", progress=False)


@pytest.mark.parametrize("arch", ["sm_75", "hopper", "90"])
def test_an_unsupported_architecture_is_named(arch):
    with pytest.raises(ValueError, match=arch), jit.collecting(arch):
        pass


@pytest.mark.parametrize(("given", "card"), [("sm_100a", (10, 0)), ("sm_120f", (12, 0)), ("sm_90", (9, 0))])
def test_a_card_looks_for_what_any_spelling_of_its_architecture_compiles(given, card, monkeypatch):
    properties = SimpleNamespace(major=card[0], minor=card[1], multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert jit.card_arch(given) == jit._card_target.__wrapped__(0, None).arch


def test_filling_a_cache_that_cannot_be_written_is_an_error(folder):
    folder.write_text("a file, so that even root cannot write in it")
    cache.require_saved()
    cache.cubin(KERNEL, "sm_90a")
    with pytest.raises(OSError, match="could not be saved in"):
        cache.require_saved()
