import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.running import prefill, score
from dsa_edge.evaluate.shapes import random_graph, transformer
from dsa_edge.ops.step import Sparsity
from tests.support.rows import decode
from tests.support.tensorrt import tensorrt_or_skip

tensorrt_or_skip()

from tests.support import stand_in_engine  # noqa: E402

SHAPE = transformer(64, (2, 1, 16), [96, 32], 45, max_context=80, bypass=True)
GRAPH = random_graph(SHAPE)
TOKENS = np.random.default_rng(0).integers(45, size=64).tolist()


@pytest.fixture
def start(gpu, monkeypatch):
    return lambda: stand_in_engine.engine_backend(monkeypatch, GRAPH, 64, gpu)


def test_every_plugin_equals_the_cuda_back_end_exactly_on_a_dirty_workspace(start, gpu):
    def outputs(backend):
        yield prefill(backend, TOKENS[:50], 0)
        yield prefill(backend, TOKENS[:61], 50)
        for position, sparsity in enumerate([Sparsity(), Sparsity(0.3), Sparsity(0.5, 8, (0, 1e38))], 61):
            yield from decode(backend, TOKENS[position], position, sparsity)
        hidden, rates = score(backend, TOKENS[:6], 4, Sparsity(0.3))
        yield from (hidden, rates, backend.logits(hidden[-1:]))

    for got, expected in zip(outputs(start()), outputs(CudaBackend(GRAPH, 64, gpu)), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(got, expected)


def test_a_plugins_exception_is_raised_after_the_call_that_swallowed_it(start, monkeypatch):
    bind = stand_in_engine.Execution.set_tensor_address

    def copying(self, name, address):
        return bind(self, name, address + 256 * name.endswith("values_out"))

    monkeypatch.setattr(stand_in_engine.Execution, "set_tensor_address", copying)
    with pytest.raises(DsaEdgeError, match="bind values_out to the address of values"):
        start()
