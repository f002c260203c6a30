"""A `Gpu` that runs the real kernel sources on the CPU. See emulator/cuda.h."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from dsa_edge.backends.gpu import PackedArguments
from dsa_edge.files import DATA


@cache
def why_no_emulator():
    probe = ["g++", "-std=c++17", "-fsyntax-only", "-x", "c++", str(Path(__file__).parent / "emulator/ptx.cuh")]
    if not shutil.which("g++") or subprocess.run(probe, capture_output=True).returncode:
        return "the kernel emulator needs g++ 12 or newer"
    return None


@cache
def _compiled(kernel):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(DATA / "plugins", folder, dirs_exist_ok=True)
        shutil.copytree(Path(__file__).parent / "emulator", folder, dirs_exist_ok=True)
        (folder / "main.cpp").write_text(
            f'#include "{kernel.source}"\n'
            f'extern "C" bool run(unsigned* s, void** a) {{ return emulator::launch({kernel.name}, s, a); }}'
        )
        flags = ["-std=c++17", "-O1", "-march=native", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC"]
        flags.append("-U_FORTIFY_SOURCE")  # it forbids a jump to another stack
        defines = [f"-D{name}={value}" for name, value in kernel.defines]
        subprocess.run(["g++", *flags, *defines, "main.cpp", "-o", "kernel.so"], cwd=folder, check=True)
        run = ctypes.CDLL(str(folder / "kernel.so")).run
    run.restype = ctypes.c_bool
    return run


class EmulatedGpu:
    name = "emulated GPU"
    arch, integrated, stream = "sm_emulated", False, 7
    max_shared_bytes = 99 * 1024  # the least among the supported GPUs

    def __init__(self, sms=2):
        self.sms, self._memory = sms, []

    def free_bytes(self):
        return 1 << 32

    def on_stream(self, stream):
        assert stream == self.stream
        return self

    def allocate(self, size):
        return self.pinned(size).ctypes.data

    def pinned(self, size):
        memory = np.full(size + 256, 0xFF, np.uint8)  # NaN in FP16 and FP32 alike
        self._memory.append(memory)
        return memory[-memory.ctypes.data % 256 :][:size]

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def launch(self, launch):
        assert launch.shared_bytes <= self.max_shared_bytes
        shape = (ctypes.c_uint * 5)(*launch.grid, launch.threads, launch.shared_bytes, len(launch.arguments))
        arguments = PackedArguments(launch)
        finished = _compiled(launch.kernel)(shape, ctypes.c_void_p(arguments.address))
        assert finished, f"{launch.kernel.name} deadlocked, or takes another number of arguments"

    def capture(self, queue):
        return queue

    def synchronize(self):
        pass

    def close(self):
        self._memory.clear()
