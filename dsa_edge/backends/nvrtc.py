"""Compiling the kernels in plugins/ with NVRTC, and keeping the cubins.

NVRTC is called through ctypes. NVIDIA's bindings take the newest one that is installed or loaded, such as the CUDA 13
one that PyPI's torch brings, and a CUDA 12 driver cannot load its cubins.
"""

import ctypes
import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.bindings.driver import CUDA_VERSION

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import KERNEL_SOURCES, cache_folder, write_file
from dsa_edge.ops.launching import Kernel

_DIGEST_BYTES = 32
_MAJOR = CUDA_VERSION // 1000  # of the bindings


def version() -> tuple[int, int]:
    return _version(_library())


def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """Compiles a kernel to a cubin. A Jetson's driver is often too old for the PTX of the NVRTC beside it."""
    source = (KERNEL_SOURCES / kernel.source).read_bytes()
    options = [f"--gpu-architecture={arch}", "--std=c++17", f"--include-path={KERNEL_SOURCES}"]
    options += [f"--define-macro={name}={value}" for name, value in kernel.defines]
    array = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source, os.fsencode(kernel.source), 0, None, None)
    try:
        if _library().nvrtcCompileProgram(program, len(options), array):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise DsaEdgeError(f"NVRTC cannot compile {kernel.source} for {arch}: {log}")
        return _output(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def cached_cubin(kernel: Kernel, arch: str) -> bytes:
    """Compiles once for each source text, GPU and compiler. A damaged entry is compiled again."""
    key = hashlib.sha256(repr((kernel.source, kernel.defines, arch, version())).encode())
    for source in (KERNEL_SOURCES / kernel.source, *sorted(KERNEL_SOURCES.glob("*.cuh"))):
        key.update(source.read_bytes())
    path = cache_folder() / "kernels" / f"{key.hexdigest()}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    cubin = compile_kernel(kernel, arch)
    with suppress(OSError):  # a read-only system compiles at every start
        write_file(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


@cache
def _library() -> ctypes.CDLL:
    """Loads the NVRTC of the bindings' major version, from the first wheel on Python's path or else from a toolkit."""
    name = f"libnvrtc.so.{_MAJOR}"
    wheels = [Path(site, "nvidia", package, "lib") for site in sys.path for package in ("cuda_nvrtc", f"cu{_MAJOR}")]
    toolkit = os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    for folder in (*wheels, Path(sys.prefix, "lib"), Path(toolkit, "lib64")):
        with suppress(OSError):
            library = ctypes.CDLL(str(folder / name))
            builtins = folder / "libnvrtc-builtins.so.{}.{}".format(*_version(library))
            if builtins.exists():  # NVRTC asks the loader for it by name, and not every build looks beside itself
                ctypes.CDLL(str(builtins))
            return library
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise DsaEdgeError(f"NVRTC {_MAJOR} was not found; the 'cuda{_MAJOR}' extra installs it") from error


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major = ctypes.c_int()
    minor = ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise DsaEdgeError(f"{function} failed with status {status}. Install the 'cuda{_MAJOR}' extra again.")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw
