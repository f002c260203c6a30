"""A sliding layer's cache holds its window and a margin, and going back beyond that is never wrong."""

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.evaluate.shapes import random_graph, random_tensors
from dsa_edge.evaluate.speed import Speed, gpu_use
from dsa_edge.ops.graph import make_graph
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.sampling import Sampler
from tests.backends.test_step import OTHER
from tests.support.operators import assert_close
from tests.support.rows import Row, run

CONTEXT = 200
SHAPE = OTHER.with_options(max_context=CONTEXT, window_margin=64)  # the second layer's ring holds 70
GRAPH = random_graph(SHAPE)
TOKENS = np.random.default_rng(0).integers(45, size=CONTEXT).tolist()


@pytest.fixture(scope="module")
def expected():
    """Every position's logits, from a cache that forgets nothing."""
    backend = OrtBackend(make_graph(OTHER, random_tensors(SHAPE)), CONTEXT, exact=True)
    return run(backend, rows(0, CONTEXT)).logits


def rows(first, end, slot=0):
    return [Row(TOKENS[at], at, slot=slot, logits=True) for at in range(first, end)]


def test_a_ring_gives_what_a_whole_cache_does_and_is_prefilled_again_when_it_must_be(start_backend, expected):
    backend = start_backend(GRAPH, CONTEXT, slots=2)
    early = prefill(backend, TOKENS[:66], 0, 1)
    assert_close(run(backend, rows(66, 141, 1)).logits, expected[66:141], 2e-2)
    assert_close(run(backend, rows(140 - 64, 80, 1)).logits, expected[76:80], 2e-2)
    with pytest.raises(DsaEdgeError, match="Slot 1 does not hold the state before position 75"):
        run(backend, rows(75, 76, 1))
    np.testing.assert_array_equal(prefill(backend, TOKENS[:66], 65, 1), early)
    assert_close(run(backend, rows(66, 67, 1)).logits, expected[66:67], 2e-2)


def test_a_copied_prefix_goes_on_within_the_margin_and_is_refused_beyond_it(start_backend, expected):
    backend = start_backend(GRAPH, CONTEXT, slots=2)
    prefill(backend, TOKENS[:140], 0, 1)
    backend.copy_prefix(1, 0, 130)
    assert backend.resume_point(0, 128) == 128
    assert_close(run(backend, rows(130, 132)).logits, expected[130:132], 2e-2)
    assert backend.resume_point(0, 65) == backend.resume_point(1, 65) == 0
    with pytest.raises(DsaEdgeError, match="Slot 1 does not hold the state before position 65"):
        backend.copy_prefix(1, 0, 65)
    with pytest.raises(DsaEdgeError, match="Slot 0 does not hold the state before position 65"):
        run(backend, rows(65, 66))
    assert_close(prefill(backend, TOKENS[:66], 65), expected[65], 2e-2)


def test_its_memory_stops_growing_with_the_context():
    short, long = (OrtBackend(GRAPH, context).footprint.cache for context in (100, 200))
    assert long - short == 100 * 4 * (16 + 16 + 16)  # the first layer's keys, values and sketches alone


def answer(generator, prompt, length, reuse=True):
    usage = Usage()
    list(generator.run(prompt, length, Sampler(temperature=1.0, seed=1), Sparsity(), usage, reuse))
    return usage


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize(("earlier", "shared", "cached"), [(2, 130, 130), (2, 70, 0), (60, 130, 0)])
def test_a_prefix_is_reused_only_while_the_rings_hold_it(slots, earlier, shared, cached):
    """With two slots, the prefix is copied. `earlier` is the length of the first answer."""
    generator = Generator(OrtBackend(GRAPH, CONTEXT, exact=True, slots=slots))
    answer(generator, TOKENS[:140], earlier)
    prompt = [*TOKENS[:shared], (TOKENS[shared] + 1) % 45, 3]
    reused, fresh = answer(generator, prompt, 20), answer(generator, prompt, 20, reuse=False)
    assert (reused.cached_tokens, reused.tokens) == (cached, fresh.tokens)


def test_bench_counts_the_heads_rate_after_more_steps_than_the_margin(gpu, monkeypatch):
    backend, sparsity = CudaBackend(GRAPH, CONTEXT, gpu), Sparsity(head_threshold=0.5)
    prefill(backend, TOKENS[:80], 0)  # as far as 70 steps after a prompt of 10 reach
    for timer in ("step_seconds", "read_ceiling"):
        monkeypatch.setattr(backend, timer, lambda: 1.0)
    assert 0 < gpu_use(backend, Speed(10, 1, [1], 1, 4, 1, 1), 70, sparsity, False).head_rate < 1


def test_an_interrupted_copy_is_not_resumed_from(monkeypatch):
    backend = OrtBackend(GRAPH, CONTEXT, slots=2)
    for slot in (0, 1):
        prefill(backend, TOKENS[:70], 0, slot)
    monkeypatch.setattr(backend, "_copy_prefix", None)
    with pytest.raises(TypeError):
        backend.copy_prefix(0, 1, 65)
    assert [backend.resume_point(slot, 64) for slot in (0, 1)] == [64, 0]


def test_an_interrupted_prefill_is_not_resumed_from(monkeypatch, expected):
    backend = OrtBackend(GRAPH, CONTEXT, exact=True)
    prefill(backend, TOKENS, 0)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(backend, "_run", None)
        prefill(backend, TOKENS[:100], 99)
    assert_close(prefill(backend, TOKENS[:100], 99), expected[99], 2e-2)
