"""The kernel cache: one plain cubin a kernel instance, compiled on a miss."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from tqdm import tqdm

from minimoe.kernels.runtime import nvrtc
from minimoe.kernels.runtime.nvrtc import Compiled, KernelError

_SOURCES = Path(__file__).parents[1]
_unsaved: dict[Path, bytes] = {}  # what a read-only folder would not take


class Kernel(NamedTuple):
    """One instance of a kernel template, such as `Kernel("norms/norm.cu", "rms_norm<bf16, bf16, 2880>")`."""

    source: str
    name: str


def folder() -> Path:
    if chosen := os.environ.get("MINIMOE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minimoe"


def require_saved() -> None:
    """Raise if a kernel that this process compiled is not on disk."""
    if any(stem.parent == folder() for stem in _unsaved):
        raise OSError(f"the kernels could not be saved in {folder()}")


def cubin(kernel: Kernel, arch: str) -> bytes:
    """The kernel's machine code, from the cache or else compiled now."""
    found = _read(kernel, arch)
    if found is None:
        found = compile_kernel(kernel, arch).cubin
        _write(kernel, arch, found)
    return found


def compile_kernel(kernel: Kernel, arch: str) -> Compiled:
    """Compile in this process, past the cache."""
    return nvrtc.compile_instance(*_job(kernel, arch))


def build(kernels: Iterable[Kernel], arch: str, *, progress: bool = True) -> None:
    """Compile the kernels that the cache lacks, side by side.

    NVRTC gains little from threads. The standard library's process pools do not serve either: a fork is not
    safe once CUDA has started, and a spawned worker imports torch and runs the caller's script again.
    """
    missing = sorted(kernel for kernel in kernels if _read(kernel, arch) is None)
    if not missing:
        return
    cores = len(os.sched_getaffinity(0))
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def compile_one(kernel: Kernel) -> None:
        worker = idle.get()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(_job(kernel, arch), worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            reply = f"the compiler's process died on {kernel.name}"
        finally:
            idle.put(worker)
        if isinstance(reply, str):
            raise KernelError(reply)
        _write(kernel, arch, reply[0])

    with contextlib.ExitStack() as stack:
        for _ in range(min(cores, len(missing))):
            command = [sys.executable, "-P", nvrtc.__file__]  # as a script, so that torch is not imported
            idle.put(stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1)))
        done = stack.enter_context(ThreadPoolExecutor(cores)).map(compile_one, missing)
        for _ in tqdm(done, "Compiling kernels", len(missing), disable=not progress, unit="kernel"):
            pass


def _options(arch: str) -> list[str]:
    """NVRTC's own cache is off, as a hit in it comes without ptxas's report."""
    fixed = ["--std=c++20", "--ptxas-options=-v", "-DNDEBUG"]
    if nvrtc.version() >= (12, 9):  # older ones know neither flag, and have no cache
        fixed += ["--frandom-seed=0", "--no-cache"]
    return [f"--gpu-architecture={arch}", *fixed]


def _job(kernel: Kernel, arch: str) -> tuple[str, str, list[str]]:
    return kernel.source, kernel.name, [*_options(arch), f"-I{_SOURCES}"]


@functools.cache
def _source_digest(source: str) -> str:
    """Of a file and all that it includes, so that an edit recompiles only what it can change."""
    path = _SOURCES / source
    text = path.read_text()
    included = (
        _source_digest(os.path.normpath(path.parent / name)) for name in re.findall(r'#include "(.+?)"', text)
    )
    return hashlib.sha256("".join([text, *included]).encode()).hexdigest()


def _stem(kernel: Kernel, arch: str) -> Path:
    key = repr((_source_digest(kernel.source), kernel.name, _options(arch), nvrtc.versions()))
    digest = hashlib.sha256(key.encode()).hexdigest()[:24]
    return folder() / f"{kernel.name.partition('<')[0]}-{arch}-{digest}"


def _file_name(stem: Path, content: bytes) -> str:
    """The name ends in a checksum, so that damage shows and the file stays a plain cubin."""
    return f"{stem.name}-{hashlib.sha256(content).hexdigest()[:12]}.cubin"


def _read(kernel: Kernel, arch: str) -> bytes | None:
    stem = _stem(kernel, arch)
    with contextlib.suppress(OSError):
        prefix = f"{stem.name}-"
        for name in (name for name in os.listdir(stem.parent) if name.startswith(prefix)):  # glob is slow
            content = stem.with_name(name).read_bytes()
            if name == _file_name(stem, content):
                return content
    return _unsaved.get(stem)


def _write(kernel: Kernel, arch: str, content: bytes) -> None:
    stem = _stem(kernel, arch)
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=stem.parent) as scratch:
            draft = Path(scratch) / "draft"
            draft.write_bytes(content)
            draft.replace(stem.with_name(_file_name(stem, content)))  # atomic, for other processes
    except OSError as error:
        if not _unsaved:
            note = "Kernels cannot be saved in %s (%s): set MINIMOE_CACHE to a writable folder"
            logging.getLogger("minimoe").warning(note, stem.parent, error.strerror)
        _unsaved[stem] = content
