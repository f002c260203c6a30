"""Long prompts whose tiles of rows are routed. Most tests move the start of that from 8,192 to 128."""

from dataclasses import replace

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.ops.step import Span, Sparsity, routed_rows
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.request_state import Request, SparsitySelection
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.sampling import Sampler
from tests.support.operators import assert_close
from tests.support.states import MODELS

TOKENS = np.random.default_rng(0).integers(45, size=8600).tolist()
SPARSE = Sparsity(prefill_coverage=0.3)


def ask(generator, prompt, sparsity):
    """The tokens that were cached, and the first layer's values, which every earlier choice of keys has changed."""
    request = Request(prompt, 1, Sampler(), None, SparsitySelection(sparsity))
    generator.add(request)
    while not request.finished:
        generator.turn()
    assert request.error is None
    return request.usage.cached_tokens, generator.backend.state_entries()["layers.1.attention.values"][: len(prompt)]


def test_only_whole_tiles_past_8192_are_routed_and_never_the_last_128_rows():
    assert [len(routed_rows(length)) for length in (100, 8192, 8447)] == [0, 0, 0]
    assert [routed_rows(length) for length in (8448, 32768)] == [range(8192, 8320), range(8192, 32640)]


def test_no_cut_changes_a_bit_and_the_kernels_choose_as_the_lowering_does(early_routing, start_backend):
    graph = random_graph(MODELS["cache"])
    backend, prompt = start_backend(graph, 520), TOKENS[:520]
    whole = prefill(backend, prompt, coverage=0.3)
    for cached in (448, 256, 64):
        np.testing.assert_array_equal(prefill(backend, prompt, cached, coverage=0.3), whole)
    found = backend.state_entries()["layers.1.attention.values"][:520].reshape(520, -1)
    lowering = OrtBackend(graph, 520, exact=True)
    prefill(lowering, prompt, coverage=0.3)
    assert_close(found, lowering.state_entries()["layers.1.attention.values"].reshape(520, -1), 5e-3)
    prefill(lowering, prompt)
    changes = np.abs(lowering.state_entries()["layers.1.attention.values"].reshape(520, -1) - found).max(axis=1)
    assert changes[:128].max() < 0.02 and changes[384:].max() < 0.02 and np.median(changes[128:384]) > 0.04


@pytest.mark.parametrize("drafts", [False, True])
def test_a_request_reuses_only_the_rows_that_it_would_have_computed(early_routing, drafts):
    architecture = MODELS["cache"].with_draft(32) if drafts else MODELS["cache"]
    graph = random_graph(architecture)
    shared, fresh = (OrtBackend(graph, 900) for _ in range(2))
    sources = Sources(layer=drafts, lookup=False)
    generator = Generator(shared, drafts=sources)
    changed = [*TOKENS[:380], (TOKENS[380] + 1) % 45, *TOKENS[381:800]]
    turns = [
        (TOKENS[:600], SPARSE, 0),
        (TOKENS[:600], replace(SPARSE, threshold=0.1), 599),  # another mode with the same prefill
        (TOKENS[:800], SPARSE, 384),  # the rows after those read every key, since they ended the prompt
        (changed, SPARSE, 256),  # its tile's earlier rows depend on the token that differs
        (changed, Sparsity(), 128),
        (changed, Sparsity(prefill_coverage=0.6), 128),
        (changed[:300], Sparsity(prefill_coverage=0.6), 128),
    ]
    for prompt, sparsity, expected in turns:
        cached, values = ask(generator, prompt, sparsity)
        np.testing.assert_array_equal(values, ask(Generator(fresh, drafts=sources), prompt, sparsity)[1])
        assert cached == max(expected - drafts, 0)


def test_a_real_length_shares_its_first_8192_rows_with_dense():
    generator = Generator(OrtBackend(random_graph(MODELS["cache"]), 8600))
    dense = ask(generator, TOKENS[:8500], Sparsity())[1]
    cached, sparse = ask(generator, TOKENS[:8500], SPARSE)
    differing = np.flatnonzero((dense != sparse).any(axis=(1, 2)))
    assert (cached, differing[0], differing[-1]) == (8192, 8192, 8319)


@pytest.mark.parametrize(
    ("kind", "position", "rows", "changes", "is_prefill"),
    [
        ("cache", 0, 128, {}, True),
        ("cache", 192, 128, {}, True),
        ("cache", 128, 100, {}, True),
        ("cache", 128, 128, {"logits": [127]}, True),
        ("cache", 128, 128, {}, False),
        ("ring", 128, 128, {}, True),  # whose margin is less than a tile
    ],
)
def test_rows_that_are_no_whole_tiles_of_a_prompt_are_refused(early_routing, kind, position, rows, changes, is_prefill):
    span = Span(TOKENS[:rows], position, prefill_coverage=0.5, **changes)
    with pytest.raises(DsaEdgeError, match="whole tiles of 128 rows"):
        OrtBackend(random_graph(MODELS[kind]), 400).step([span], prefill=is_prefill)
