"""The allocation in pieces, to which a Jetson falls back: github.com/ggml-org/llama.cpp/pull/23732"""

from contextlib import ExitStack

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from dsa_edge.backends import driver
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.memory import OutOfGpuMemoryError
from dsa_edge.backends.running import prefill
from dsa_edge.evaluate.shapes import random_graph, transformer
from dsa_edge.ops.step import Sparsity
from tests.support.rows import decode

MIB = 1 << 20
SUCCESS = cuda.CUresult.CUDA_SUCCESS
NO_MEMORY = cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def refuse_whole_blocks(gpu, monkeypatch):
    gpu.integrated = True
    monkeypatch.setattr(cuda, "cuMemAlloc", lambda _: (NO_MEMORY, None))
    return gpu


class VirtualMemory:
    """The driver's books of address ranges, allocations and mappings, with a granularity of 2 MiB."""

    BASE = 1 << 40

    def __init__(self, room):
        self.room = room
        self.reserved = {}
        self.handles = {}
        self.mapped = {}
        self.accessible = None

    def cuMemGetAllocationGranularity(self, properties, _):
        assert properties.location.type == cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        return SUCCESS, 2 * MIB

    def cuMemAddressReserve(self, size, *_):
        self.reserved[self.BASE] = size
        return SUCCESS, self.BASE

    def cuMemAddressFree(self, address, size):
        assert not self.mapped and self.reserved.pop(address) == size

    def cuMemCreate(self, size, *_):
        if sum(self.handles.values()) + size > self.room:
            return NO_MEMORY, None
        handle = object()
        self.handles[handle] = size
        return SUCCESS, handle

    def cuMemRelease(self, handle):
        del self.handles[handle]

    def cuMemMap(self, address, size, offset, handle, _):
        assert (offset, size) == (0, self.handles[handle])
        self.mapped[address] = size
        return (SUCCESS,)

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address) == size

    def cuMemSetAccess(self, address, size, access, _):
        assert access[0].location.type == cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self.accessible = address, size
        return (SUCCESS,)


@pytest.fixture
def memory(monkeypatch):
    books = VirtualMemory(room=100 * MIB)
    for name in dir(books):
        if name.startswith("cu"):
            monkeypatch.setattr(cuda, name, getattr(books, name))
    return books


@pytest.fixture
def jetson(monkeypatch):
    gpu = object.__new__(driver.DriverGpu)
    vars(gpu).update(_device=cuda.CUdevice(0), _owned=ExitStack(), _allocated={}, _enter=lambda: None)
    monkeypatch.setattr(
        driver, "_attribute", lambda _, name: hasattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    )
    return refuse_whole_blocks(gpu, monkeypatch)


def test_a_refused_block_is_mapped_in_pieces_without_a_gap_and_freed(jetson, memory):
    base = jetson.allocate(70 * MIB + 1)
    assert memory.mapped == {base: 32 * MIB, base + 32 * MIB: 32 * MIB, base + 64 * MIB: 8 * MIB}
    assert memory.accessible == (base, 72 * MIB)
    jetson._owned.close()
    assert not (memory.mapped or memory.handles or memory.reserved)


def test_pieces_that_run_out_are_all_given_back(jetson, memory):
    with pytest.raises(OutOfGpuMemoryError):
        jetson.allocate(101 * MIB)
    assert not (memory.mapped or memory.handles or memory.reserved)


def test_a_card_with_its_own_memory_takes_a_refusal_as_final(jetson, memory):
    jetson.integrated = False
    with pytest.raises(OutOfGpuMemoryError):
        jetson.allocate(MIB)


def test_on_a_real_gpu_pieces_hold_their_bytes_and_are_freed(real_gpu, monkeypatch):
    observer = real_gpu()
    gpu = refuse_whole_blocks(real_gpu(), monkeypatch)
    sent = np.random.default_rng(0).integers(256, size=200 * MIB + 3, dtype=np.uint8)
    received = np.zeros_like(sent)
    address = gpu.allocate(sent.nbytes)
    gpu.upload(address, sent)
    gpu.download(received, address)
    gpu.synchronize()
    assert np.array_equal(received, sent)
    free = observer.free_bytes()
    gpu.close()
    assert observer.free_bytes() - free > 190 * MIB


@pytest.mark.parametrize("sms", [None, 8])
def test_on_a_real_gpu_a_model_in_pieces_gives_the_same_bits(real_gpu, monkeypatch, sms):
    shape = transformer(2048, (32, 8, 64), [8192] * 3, 1024)
    graph = random_graph(shape)
    whole = CudaBackend(graph, 64, real_gpu(sms))
    in_pieces = CudaBackend(graph, 64, refuse_whole_blocks(real_gpu(sms), monkeypatch))
    assert in_pieces.footprint.weights > 64 * MIB
    tokens = list(range(30))
    np.testing.assert_array_equal(prefill(in_pieces, tokens, 0), prefill(whole, tokens, 0))
    np.testing.assert_array_equal(decode(in_pieces, 3, 30, Sparsity(0.2))[0], decode(whole, 3, 30, Sparsity(0.2))[0])
