"""A `Gpu` that runs the real kernel sources on the CPU. See emulator/cuda.h."""

import ctypes
import fcntl
import hashlib
import re
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from dsa_edge.backends.gpu import PackedArguments
from dsa_edge.files import DATA, cache_folder, write_file

_EMULATOR = Path(__file__).parent / "emulator"
_FLAGS = ["-std=c++17", "-O1", "-march=native", "-fno-strict-aliasing", "-fno-gnu-unique", "-fPIC", "-pipe"]
_FLAGS += ["-fvisibility=hidden", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-threadsafe-statics"]
_LIBRARIES = "-nodefaultlibs", "-lm", "-lc", "-lgcc"
_FLAGS.append("-fcf-protection=none")  # it forbids a jump to another stack


@cache
def why_no_emulator():
    probe = ["g++", "-std=c++17", "-fsyntax-only", "-x", "c++", str(_EMULATOR / "ptx.cuh")]
    if not shutil.which("g++") or subprocess.run(probe, capture_output=True).returncode:
        return "the kernel emulator needs g++ 12 or newer"
    return None


def _built(output, source, *flags, language="c++"):
    """Compiled once for a run of the tests, whose processes share one cache folder."""
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            output.with_suffix("").write_text(source)
            subprocess.run(["g++", *_FLAGS, "-x", language, output.with_suffix(""), "-o", output, *flags], check=True)
    return output


@cache
def _workshop():
    """The kernels' sources, with the emulator's ptx.cuh in place of theirs, and what can be compiled in advance."""
    sources = {path.name: path.read_bytes() for path in (*(DATA / "plugins").iterdir(), *_EMULATOR.iterdir())}
    folder = cache_folder() / "emulator" / hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    for name, text in sources.items():
        if not (folder / name).exists():
            write_file(folder / name, text)
    includes = "".join(re.findall(r"#include <.*\n", sources["cuda.h"].decode()))
    _built(folder / "standard.h.gch", includes, language="c++-header")
    _built(folder / "scheduler.o", '#include "runtime.cpp"', "-O3", "-c")
    return folder


@cache
def _compiled(kernel):
    folder, defines = _workshop(), [f"-D{name}={value}" for name, value in kernel.defines]
    source = (
        f'#include "{kernel.source}"\n'
        "#pragma GCC visibility push(default)\n"
        'extern "C" bool run(unsigned* s, void** a, uintptr_t* log) {'
        f"  emulator::copy_log = log; return emulator::launch({kernel.name}, s, a); }}"
    )
    output = folder / f"{hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]}.so"
    flags = "-shared", f"-I{folder}", "-include", "standard.h", *defines
    run = ctypes.CDLL(str(_built(output, source, *flags, "-x", "none", folder / "scheduler.o", *_LIBRARIES))).run
    run.restype = ctypes.c_bool
    return run


class EmulatedGpu:
    name = "emulated GPU"
    arch, integrated, stream = "sm_emulated", False, 7
    saturating_sms = None
    max_shared_bytes = 99 * 1024  # the least among the supported GPUs

    def __init__(self, sms=2):
        self.sms, self._memory, self._log = sms, [], None

    def free_bytes(self):
        return 1 << 32

    def on_stream(self, stream):
        assert stream == self.stream
        return self

    def allocate(self, size):
        return self.pinned(size).ctypes.data

    def free(self, address):
        freed = next(memory for memory in self._memory if 0 <= address - memory.ctypes.data < 256)
        freed.fill(0xFF)

    def pinned(self, size):
        memory = np.full(size + 256, 0xFF, np.uint8)  # NaN in FP16 and FP32 alike
        self._memory.append(memory)
        return memory[-memory.ctypes.data % 256 :][:size]

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def load(self, kernel):
        """Leaves it to a launch, since most tests need few of the kernels."""

    def launch(self, launch):
        assert launch.shared_bytes <= self.max_shared_bytes
        shape = (ctypes.c_uint * 5)(*launch.grid, launch.threads, launch.shared_bytes, len(launch.arguments))
        arguments = PackedArguments(launch)
        finished = _compiled(launch.kernel)(shape, ctypes.c_void_p(arguments.address), self._log)
        assert finished, f"{launch.kernel.name} deadlocked, or takes another number of arguments"

    @contextmanager
    def copies(self):
        """Yields a list that is then filled with the address of each copy of 16 bytes to shared memory."""
        log, addresses = np.zeros(1 << 20, np.uintp), []
        self._log = ctypes.c_void_p(log.ctypes.data)
        yield addresses
        self._log = None
        addresses += log[1:][: int(log[0])].tolist()

    def capture(self, queue):
        return queue

    def synchronize(self):
        pass

    def close(self):
        self._memory.clear()
