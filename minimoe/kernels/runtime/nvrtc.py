"""Turns CUDA source into a cubin with NVRTC. It needs no GPU, toolkit or torch.

Run as a script, it serves a pool of compiling processes: pickled jobs in, pickled results out.
"""

import ctypes
import functools
import pickle
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple


class KernelError(RuntimeError):
    """A kernel could not be built, loaded or launched."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of registers and spills


@functools.cache
def _cuda_12_wheels() -> Path | None:
    """Where a CUDA 12 build of torch has its compiler and headers. It pins the bindings, so they tell."""
    from cuda import bindings

    if not bindings.__version__.startswith("12."):
        return None
    try:
        return Path(str(metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia")))
    except metadata.PackageNotFoundError:
        raise KernelError(
            "CUDA 12 needs: pip install nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12"
        ) from None


@functools.cache
def _compiler() -> Any:
    """The bindings take a library that is loaded, or else the newest, whose code CUDA 12's drivers refuse."""
    from cuda.bindings import nvrtc

    if wheels := _cuda_12_wheels():
        ctypes.CDLL(str(wheels / "cuda_nvrtc/lib/libnvrtc.so.12"))
    return nvrtc


def version() -> tuple[int, ...]:
    return _checked(_compiler().nvrtcVersion())


@functools.cache
def header_folders() -> tuple[str, ...]:
    """The CUDA runtime's headers and CCCL's, from wheels if installed and else from a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = []
    for library, wheel in ("cccl", "nvidia-cuda-cccl"), ("cudart", "nvidia-cuda-runtime"):
        folder = find_nvidia_header_directory(library)
        if library == "cudart" and (wheels := _cuda_12_wheels()):
            folder = str(wheels / "cuda_runtime/include")
        if folder is None:
            raise KernelError(f"the {library} headers were not found: pip install {wheel}")
        folders.append(folder)
    return tuple(folders)


@functools.cache
def versions() -> str:
    """Names the compiler and the headers, for the cache's keys."""
    cccl, runtime = map(Path, header_folders())
    headers = (cccl / "cuda/std/__cccl/version.h").read_text() + (runtime / "cuda_runtime_api.h").read_text()
    numbers = re.findall(r"#define\s+(?:CCCL|CUDART)_VERSION\s+(\d+)", headers)
    return f"nvrtc {version()} headers {numbers}"


def compile_instance(source: str, name: str, options: list[str]) -> Compiled:
    """Compile the one instance `name` of a kernel template in `source`."""
    nvrtc = _compiler()
    flags = [flag.encode() for flag in (*options, *(f"-I{folder}" for folder in header_folders()))]
    text = f'#include "{source}"\nusing namespace minimoe;\n'
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"instance.cu", 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, f"minimoe::{name}".encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise KernelError(f"{name} in {source} does not compile:\n{report}")
        cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise KernelError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _serve() -> None:
    while True:
        try:
            reply: tuple[bytes, str] | str = (*compile_instance(*pickle.load(sys.stdin.buffer)),)
        except EOFError:
            return
        except KernelError as error:
            reply = str(error)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
