"""A prompt's rows skip the layers that write no state, until one of them wants logits."""

import numpy as np
import pytest

from dsa_edge.backends import cuda
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.ops.launching import Buffer
from dsa_edge.ops.step import DraftStep
from tests.support.rows import decode
from tests.support.states import MODELS

TOKENS = np.random.default_rng(0).integers(45, size=90).tolist()
STEP = DraftStep(len(TOKENS) - 1, 2)


@pytest.fixture(scope="module")
def graph():
    return random_graph(MODELS["shared"].with_draft(32))


def ending(backend):
    logits = prefill(backend, TOKENS, next_token=0)
    return logits, backend.draft([5], STEP), decode(backend, 5, len(TOKENS))[0]


def test_only_the_last_row_runs_the_later_layers_and_no_bit_changes(graph, gpu, monkeypatch):
    backend = cuda.CudaBackend(graph, 128, gpu)
    skipping, backend._prompt_calls = backend._prompt_calls, 0
    whole = ending(backend)

    backend._prompt_calls = skipping
    monkeypatch.setattr(cuda, "_WORTH_A_RUN", 8)
    monkeypatch.setattr(backend, "_captured_runs", set())  # a graph's launches cannot be counted
    launches, launch = [], gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda one: (launches.append(one), launch(one)))
    logits, draft, following = ending(backend)
    np.testing.assert_array_equal([logits, following], whole[::2])
    assert draft == whole[1]

    def runs_of(name):
        reads = (one for one in launches if one.kernel.name == "matmul")
        address = backend._address(name)
        return sum(any(isinstance(x, Buffer) and x.address == address for x in one.arguments) for one in reads)

    assert (runs_of("layers.1.down.codes"), runs_of("layers.2.qkv.codes")) == (3, 1)
    reference = ending(OrtBackend(graph, 128, exact=True))[1]
    assert draft.probabilities[:8] == pytest.approx(reference.probabilities[:8], rel=0.03)
