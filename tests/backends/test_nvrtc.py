import os
import re
import struct
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends import driver, nvrtc
from dsa_edge.backends.cuda_parts import CudaDrafter, CudaPaths
from dsa_edge.backends.plan import LaunchRecorder, MemoryPlan
from dsa_edge.backends.timing import read_all_launch
from dsa_edge.description.tensors import round_up
from dsa_edge.description.vision import Tiles, Vision
from dsa_edge.description.weights import WeightFormat
from dsa_edge.evaluate.shapes import transformer, with_delta_layers, with_experts
from dsa_edge.ops.frames import normalise_launch
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import NULL, Buffer, Kernel, copy_launch
from dsa_edge.ops.low_rank import LOW_RANK
from dsa_edge.ops.sample import sample_launch
from tests.support.states import MODELS

ORIN = LaunchRecorder(sms=16, max_shared_bytes=163 * 1024, saturating_sms=16)


def launches_of(architecture, rows, part="decoder", context=4096):
    graph = Graph(architecture, {})
    return MemoryPlan(graph, context).launches(ORIN, 0, getattr(graph, part).calls, rows)


def adapter_launches(rows):
    shapes = {"x": (rows, 2048), "y": (rows, 2048), "shrunk": (rows, 768), "places": (rows,)}
    shapes |= {"ranges": (2, 64), "down": (2, 64)}
    gpu = LaunchRecorder(ORIN.sms, ORIN.max_shared_bytes)
    LOW_RANK.launch(gpu, {name: Buffer(0, shape) for name, shape in shapes.items()}, {"norm": 0, "epsilon": 0.0}, None)
    return gpu.launches


def registers(cubin, kernel):
    """A thread's count is the top byte of sh_info, in the ELF header of the kernel's section of code."""
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQ12xI", cubin, table + size * index) for index in range(count)]
    wanted = f".text.{kernel}\0".encode()
    return next(info >> 24 for name, _, info in sections if cubin.startswith(wanted, sections[names][1] + name))


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI must use JetPack 6's compiler")
def test_ci_compiles_with_nvrtc_12_6():
    assert nvrtc.version() == (12, 6)


LARGER_HEADS = [pytest.param(*sizes, marks=pytest.mark.slow) for sizes in ((8, 1, 128), (16, 1, 256), (8, 1, 512))]


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(32, 8, 64), *LARGER_HEADS])
def test_every_kernel_compiles_for_orin(heads, kv_heads, head_size):
    sizes = 2048, (heads, kv_heads, head_size), [8192] * 2, 64
    shape, int8 = transformer(*sizes), WeightFormat(scale_type="int8")
    others = {"router": "pooled", "bypass": True, "head_norms": True, "cache_type": "int8", "windows": {1: 64}}
    other = transformer(*sizes, **others, format=int8, head_format=int8, post_norm=True, activation="geglu")
    launches = [
        launch
        for each in (shape, other.with_bits(5), MODELS["convolution"].with_bits(4.5))
        for rows in (1, 4, 8, 16, 17)
        for launch in launches_of(each, rows)
    ]
    launches += [*launches_of(shape, 17, context=32768), *launches_of(other.with_bits(5), 17, context=32768)]
    launches += launches_of(other.with_options(bidirectional_images=True), 17)
    delta = with_delta_layers(shape, (16, 32), (128, 128), every=2)
    launches += [*launches_of(delta, 1), *launches_of(MODELS["shared"], 1)]
    mixture = with_experts(other.with_neurons([768] * 2), 128, 8).with_bits(5)
    launches += [launch for rows in (1, 4, 16, 17) for launch in launches_of(mixture, rows)]
    for each in (other.with_bits(5), mixture):
        in_int8 = each.with_int8_prefill(each.projections)
        launches += [launch for rows in (17, 64, 128) for launch in launches_of(in_int8, rows)]
    launches += [sample_launch(Buffer(0, (64,)), NULL, NULL, NULL), read_all_launch(ORIN.sms, 0, 64, 0)]
    launches.append(copy_launch(0, 64, 1, 64, 40))
    launches += [*adapter_launches(1), *adapter_launches(16), *launches_of(shape.with_options(gated_head=True), 1)]
    drafting = Graph(other.with_draft(64), {})
    gpu = SimpleNamespace(
        **vars(ORIN), launch=launches.append, pinned=partial(np.zeros, dtype="B"), upload=lambda *_: 0
    )
    gpu.synchronize, plan = lambda: None, MemoryPlan(drafting, 4096)
    CudaDrafter(gpu, 0, plan, drafting.drafter).queue_draft(4, 2, 4)
    paths = CudaPaths(gpu, 0, plan, drafting.decoder)
    paths.queue_find(4, np.zeros(8), (), 0)
    paths.queue_keep(4)
    sizes = {
        "hidden": 768,
        "heads": 12,
        "head_size": 80,
        "ffn": 64,
        "layers": 1,
        "patch": 16,
        "merge": 2,
        "table_side": 4,
    }
    pixels = {
        "resample": 1,
        "pixel_scale": [1] * 3,
        "pixel_offset": [0] * 3,
        "framing": Tiles(side=64, longest=64, split=True),
    }
    vision = Vision(**sizes, **pixels, norm_epsilon=1e-6, token=1, rope=True, two_stage_connector=True, taps=[0])
    seeing = shape.with_options(vision=vision, rope_axes=True)
    launches += [*launches_of(seeing, 16, "encoder"), *launches_of(seeing, 1)]
    in_windows = vision.model_copy(update={"swiglu_layers": True, "window": 8, "int8_rows": ("layers.0.gate",)})
    launches += launches_of(shape.with_options(vision=in_windows), 16, "encoder")
    launches.append(normalise_launch(vision, NULL, NULL, 16))
    kernels = {launch.kernel for launch in launches}
    written = {
        (source.name, name)
        for source in nvrtc.KERNEL_SOURCES.glob("*.cu")
        for name in re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(", source.read_text())
    }
    assert {kernel[:2] for kernel in kernels} == written
    assert max(launch.shared_bytes for launch in launches) < ORIN.max_shared_bytes
    for kernel, threads in {launch.kernel: launch.threads for launch in launches}.items():
        cubin = nvrtc.cached_cubin(kernel, "sm_87")
        assert cubin.startswith(b"\x7fELF")
        # A block that wants more registers than an SM has compiles, and fails only when it is launched.
        assert 0 < round_up(registers(cubin, kernel.name), 8) * round_up(threads, 128) <= 1 << 16, kernel


def test_the_cache_is_used_and_a_cut_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path))
    kernel = Kernel("embed.cu", "embed")
    cubin = nvrtc.cached_cubin(kernel, "sm_87")
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert nvrtc.cached_cubin(kernel, "sm_87") == cubin
    assert nvrtc.cached_cubin(kernel, "sm_90") != cubin
    monkeypatch.delattr(nvrtc, "compile_kernel")
    assert nvrtc.cached_cubin(kernel, "sm_87") == cubin


def test_a_newer_nvrtc_is_passed_over_though_it_is_first_on_the_path_and_loaded(tmp_path):
    major = nvrtc.version()[0]
    newer = tmp_path / f"nvidia/cu{major + 1}/lib/libnvrtc.so.{major + 1}"
    newer.parent.mkdir(parents=True)
    source = f"int nvrtcVersion(int* major, int* minor) {{ *major = {major + 1}; *minor = 0; return 0; }}"
    words = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{newer.name}", "-o", newer, "-xc", "-"]
    subprocess.run(words, input=source, text=True, check=True)
    code = f"""
import ctypes, sys
sys.path.insert(0, {str(tmp_path)!r})
ctypes.CDLL({str(newer)!r}, ctypes.RTLD_GLOBAL)
from dsa_edge.backends import driver, nvrtc
print(nvrtc.version())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(nvrtc.version())


def test_no_other_major_version_stands_in_for_a_missing_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "_MAJOR", 99)
    with pytest.raises(DsaEdgeError, match="NVRTC 99 was not found"):
        nvrtc._library.__wrapped__()


def test_bindings_that_are_too_new_for_the_driver_are_named_before_any_kernel_loads(monkeypatch):
    success = driver.driver.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(driver.driver, "cuInit", lambda _: (success,))
    monkeypatch.setattr(driver.driver, "cuDriverGetVersion", lambda: (success, 12060))
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    with pytest.raises(DsaEdgeError, match=r"CUDA 13, and the driver is of CUDA 12\. Install the 'cuda12' extra"):
        driver.DriverGpu()


def test_a_failed_compilation_gives_the_compiler_s_log():
    with pytest.raises(DsaEdgeError, match=r"embed\.cu for sm_1: .*gpu-architecture"):
        nvrtc.compile_kernel(Kernel("embed.cu", "embed"), "sm_1")
