"""A step means the same on every back end."""

import numpy as np
import onnx
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.running import prefill
from dsa_edge.description.weights import WeightFormat, unpack_table
from dsa_edge.evaluate.shapes import random_graph, transformer
from dsa_edge.ops.graph import Graph, load_weights, make_graph
from dsa_edge.ops.step import ALWAYS, BUDGET, NEVER, Profile, Span, Sparsity, row_values
from tests.support.operators import assert_close
from tests.support.rows import Row, run

SIZES = 64, (2, 1, 16), [96, 32], 45
SHAPE = transformer(*SIZES, max_context=80, bypass=True, gated_head=True)
INT8 = WeightFormat(scale_type="int8")
OPTIONS = {"cache_type": "int8", "format": INT8, "head_format": INT8, "head_norms": True}
OTHER = transformer(*SIZES, windows={1: 6}, max_context=80, bypass=True, gated_head=True, **OPTIONS)
GRAPH = random_graph(SHAPE)
TOKENS = np.random.default_rng(0).integers(45, size=(4, 64)).tolist()
PROFILE = Profile("p", {}, {"layers.0.out.bias": GRAPH.weights["layers.0.out.bias"] + 0.3}, np.zeros(0))
LENGTHS = 41, 3, 0, 36  # of the slots' prompts
MIXED = [
    Row(7, 41, Sparsity(0.3, 8, head_threshold=0.5), slot=0),
    Row(8, 3, slot=1),
    Row(9, 0, Sparsity(5.0, cutoffs=(ALWAYS, ALWAYS)), slot=2),
    Row(np.linspace(-0.1, 0.1, 64, dtype="f"), 36, Sparsity(0.6, 16), slot=3, rope_position=500),
    Row(10, 42, Sparsity(0.1, cutoffs=(ALWAYS, NEVER)), slot=0),
    Row(11, 4, Sparsity(0.5, head_threshold=1), slot=1, rope_position=2),
    Row(12, 43, Sparsity(0.2, 8), slot=0),
    Row(13, 1, Sparsity(0.4), slot=2),
]


def filled(start_backend, graph=GRAPH):
    backend = start_backend(graph, 64, slots=4)
    for slot, length in enumerate(LENGTHS):
        if length:
            prefill(backend, TOKENS[slot][:length], 0, slot)
    return backend


def reference(*model, slots=1):
    return OrtBackend(*model, exact=True, slots=slots)


def wanting(rows):
    return [row._replace(logits=True) for row in rows]


def assert_same(got, expected, tolerance):
    assert_close(got.logits, expected.logits, tolerance)
    assert_close(got.hidden, expected.hidden, tolerance)
    assert got.rates.tolist() == pytest.approx(expected.rates.tolist(), abs=1e-6)
    assert got.head_rates.tolist() == expected.head_rates.tolist()


def test_each_of_2_to_8_rows_equals_its_own_single_step(start_backend):
    """On a GPU a lone row has another kernel, which rounds its FP16 operands otherwise. Up to 4 rows share one."""
    backend, rows = filled(start_backend), wanting(MIXED)
    singles = [run(backend, [row]) for row in rows]
    rates = [single.rates.item() for single in singles]
    assert rates[1] == rates[2] == 1 and len(set(rates)) == 7
    assert [single.head_rates.item() < 1 for single in singles] == [row.sparsity.head_threshold > 0 for row in rows]
    largest = {count: run(backend, rows[:count]) for count in (4, 8)}
    for count in range(2, 9):
        run(backend, [row._replace(token=0) for row in rows[:count]])  # so that stale rows in the cache would show
        alone = type(singles[0])(*map(np.concatenate, zip(*singles[:count], strict=True)))
        together = run(backend, rows[:count])
        assert_same(together, alone, 1e-4 if isinstance(backend, OrtBackend) else 2e-3)
        assert_same(together, type(alone)(*(part[:count] for part in largest[4 if count <= 4 else 8])), 1e-4)


@pytest.mark.parametrize(("shape", "tolerance"), [(SHAPE, 5e-3), (OTHER, 1e-2)], ids=["usual", "other-formats"])
def test_a_prompt_beside_other_slots_rows_equals_the_reference(start_backend, shape, tolerance):
    """Its gates are all open or all shut, since rounding flips the others."""
    graph, prompt = random_graph(shape), [Row(token, at, slot=1) for at, token in enumerate(TOKENS[1][3:16], 3)]
    others = [
        MIXED[3]._replace(sparsity=Sparsity(0, 8)),
        Row(3, 41, Sparsity(1e30)),
        Row(4, 42, Sparsity(cutoffs=(NEVER, ALWAYS))),
    ]
    backends = [filled(start, graph) for start in (start_backend, reference)]
    for rows in (prompt + others, others + prompt, others):
        assert_same(*(run(backend, wanting(rows)) for backend in backends), tolerance)


def test_only_what_is_wanted_comes_back_in_the_order_of_the_rows(start_backend):
    backend, sparsity = filled(start_backend), Sparsity(head_threshold=0.4)
    rows = [Row(token, at, sparsity, slot=2) for at, token in enumerate(TOKENS[2][:20])]
    everything = run(backend, wanting(rows))
    span = Span(TOKENS[2][:20], 0, sparsity, 2, logits=range(0, 20, 2))
    some = backend.step([span])
    assert_close(some.logits, everything.logits[::2], 1e-5)
    assert_close(backend.logits(everything.hidden, 0.4), everything.logits, 1e-5)
    assert some.head_rates == everything.head_rates[::2].tolist() and everything.head_rates.max() < 0.9
    for count in (1, 3):
        result = backend.step([Span(span.tokens[:count], 0, sparsity, 2)])
        assert [np.shape(part) for part in result[:4]] == [(0, 45), (0, 64), (count,), (0,)]


def test_a_tokens_embedding_gives_the_tokens_result(start_backend):
    backend = filled(start_backend)
    embedding = unpack_table(GRAPH.weights["embedding.rows"], GRAPH.weights["embedding.row_scales"])[7]
    np.testing.assert_array_equal(*(run(backend, [Row(given, 41, logits=True)]).logits for given in (embedding, 7)))


def test_only_the_distances_between_rotary_positions_matter(start_backend):
    backend = start_backend(GRAPH, 64)

    def last_logits(rope_positions):
        return run(backend, wanting(Row(7 + at, at, rope_position=r) for at, r in enumerate(rope_positions))).logits[-1]

    usual = last_logits([None] * 4)
    assert_close(last_logits([300, 301, 302, 303]), usual, 5e-3)
    assert np.abs(last_logits([0, 1, 1, 9]) - usual).max() > 0.05


def test_rows_of_one_step_may_have_different_profiles(start_backend):
    backend = filled(start_backend)
    rows = wanting(Row(5, 3 + at, Sparsity(profile=PROFILE if at in (1, 2) else None), slot=1) for at in range(5))
    assert_same(run(backend, rows), run(filled(reference), rows), 5e-3)
    assert np.abs(run(backend, rows[1:2]).logits - run(backend, [Row(5, 4, slot=1, logits=True)]).logits).max() > 0.05


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "has no rows"),
        ([Row(1, 0, slot=2)], "slot 2, and the cache has slots 0 to 1"),
        ([Row(1, 0, slot=-1)], "slot -1"),
        ([Row(1, 64)], "position 64, and a slot has positions 0 to 63"),
        ([Row(1, 0), Row(1, 0, slot=1), Row(2, 0)], "Span 2 .* does not follow position 0"),
        ([Row(1, 1)], "does not hold the state before position 1"),
        ([Row(45, 0)], "a token that is not from 0 to 44"),
        ([Row(-1, 0)], "a token that is not"),
        ([Row(np.zeros(63), 0)], "an embedding that does not have 64 values"),
        ([Row(1, 0, rope_position=-1)], "rotary position -1"),
        ([Row(1, 0, Sparsity(0, -8))], "the budget -8"),
        ([Row(1, 0, Sparsity(cutoffs=(0,)))], "1 cutoffs, and the model has 2 layers"),
    ],
)
def test_a_row_out_of_range_is_refused(rows, cause):
    with pytest.raises(DsaEdgeError, match=cause):
        run(reference(GRAPH, 64, slots=2), rows)


def test_the_graph_and_the_memory_plan_follow_from_the_description_alone():
    def footprint(shape, slots):
        return MemoryPlan(Graph(shape, {}), 50, slots=slots).footprint

    assert footprint(SHAPE, 1).weights == sum(array.nbytes for array in GRAPH.weights.values())
    assert footprint(SHAPE, 3).cache == 3 * 50 * 2 * (2 * 16 * 2 + 16)
    assert footprint(OTHER, 3).cache == 3 * 50 * (2 * (2 * 16 + 4) + 16)
    with pytest.raises(DsaEdgeError, match=r"needs a tensor layers.0.qkv.scales of int32 \[2, 16\]"):
        make_graph(OTHER, GRAPH.weights)


def test_a_modes_budget_grows_with_a_long_context_and_a_given_one_does_not(bundle):
    def budgets(sparsity):
        spans = [
            Span([1], 100, sparsity),
            Span([1, 1], 8255, sparsity),
            *(Span([1], at, sparsity) for at in (16383, 32650)),
        ]
        return np.delete(row_values("control", spans, Graph(SHAPE, {}))[:, BUDGET], 2).tolist()

    assert budgets(bundle.manifest.sparsity("adaptive")) == [2048, 2048, 4096, 8192]
    assert budgets(bundle.manifest.sparsity("aggressive", rate=0.9)) == [1024, 1024, 2048, 4096]
    assert budgets(bundle.manifest.sparsity("adaptive", attention_budget=512)) == [512] * 4


def test_every_option_gives_a_graph_that_onnx_accepts(tmp_path):
    random_graph(OTHER).save(tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert load_weights(tmp_path)[0].keys() == OTHER.tensors().keys()
