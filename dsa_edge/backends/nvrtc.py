"""Compiling the kernels in plugins/ with NVRTC, and keeping the cubins."""

import hashlib
from contextlib import suppress

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from dsa_edge.files import KERNEL_SOURCES, cache_folder, write_file
from dsa_edge.ops.launching import Kernel

_DIGEST_BYTES = 32


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """A cubin, not PTX: a Jetson's driver is often older than the NVRTC beside it."""
    options = ProgramOptions(
        name=kernel.source,
        arch=arch,
        std="c++17",
        include_path=str(KERNEL_SOURCES),
        define_macro=[(name, str(value)) for name, value in kernel.defines] or None,
    )
    source = (KERNEL_SOURCES / kernel.source).read_text(encoding="utf-8")
    return bytes(Program(source, "c++", options).compile("cubin").code)


def cached_cubin(kernel: Kernel, arch: str) -> bytes:
    """Compile once for each source text, GPU and compiler. A damaged entry is compiled again."""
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
