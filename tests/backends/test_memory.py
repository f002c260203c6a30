import re

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.memory import OutOfGpuMemoryError, parse_size
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.running import prefill
from dsa_edge.ops import graph
from tests.support.emulated_gpu import EmulatedGpu


class Counting(EmulatedGpu):
    """It allocates from a limited memory, and launches nothing."""

    def __init__(self, free=1 << 30, refusals=0):
        super().__init__()
        self.free, self.refusals, self.allocated, self.integrated = free, refusals, [], True

    def free_bytes(self):
        return self.free

    def allocate(self, size):
        if self.refusals:
            self.refusals -= 1
            raise OutOfGpuMemoryError("out of memory")
        self.allocated.append(size)
        return super().allocate(size)

    def launch(self, launch):
        pass


def start(bundle, gpu, context=640, reserve=0):
    return CudaBackend(bundle.graph, context, gpu, reserve)


def test_what_is_planned_is_allocated_once_before_the_first_prompt(bundle):
    gpu = Counting()
    backend = start(bundle, gpu)
    prefill(backend, [1] * 600, 0)
    assert gpu.allocated == [backend.footprint.total]
    assert backend.footprint.weights == sum(bundle.weight_bytes().values())
    assert backend.footprint.cache == 2 * 2 * 640 * (2 * 32 + 4 + 16)


def test_a_refusal_comes_before_any_allocation_and_names_the_longest_context(bundle):
    gpu = Counting(free=MemoryPlan(bundle.graph, 300).footprint.total + 10**6)
    with pytest.raises(DsaEdgeError, match=r"weights .* cache .* workspace .* 1\.00 MB is reserved") as refusal:
        start(bundle, gpu, reserve=10**6)
    assert not gpu.allocated
    assert re.search(r"--context (\d+) would fit", str(refusal.value))[1] == "300"
    assert start(bundle, gpu, 300, 10**6).context == 300


def test_a_refused_allocation_on_a_jetson_is_tried_again_and_then_explained(bundle, monkeypatch):
    evictions = []
    monkeypatch.setattr("os.posix_fadvise", lambda _, start, length, advice: evictions.append(length))
    assert start(bundle, Counting(refusals=1)).context == 640
    assert evictions[0] == evictions[-1] == bundle.files["weights.bin"] > evictions[1]
    with pytest.raises(DsaEdgeError, match=r"NvMap.*page cache.*drop_caches"):
        start(bundle, Counting(refusals=2))


def test_weights_arrive_whole_in_pieces_and_stay_readable(bundle, monkeypatch):
    monkeypatch.setattr(graph, "_PIECE_BYTES", 1000)
    arrived = {name: bytearray(array.nbytes) for name, array in bundle.graph.weights.items()}
    for name, offset, piece in bundle.graph.pieces(evict=True):
        assert len(piece) <= 1000
        arrived[name][offset : offset + len(piece)] = piece.tobytes()
    assert arrived == {name: np.asarray(array).tobytes() for name, array in bundle.graph.weights.items()}


def test_sizes():
    assert list(map(parse_size, ["0", "500", "500M", "1.5 GB", "2GiB"])) == [0, 5e8, 5e8, 1.5e9, 2 << 30]
    for text in ("", "-1", "1,5G", "5 parsecs"):
        with pytest.raises(DsaEdgeError, match="is not a size"):
            parse_size(text)
