"""The contract that every kind of state must pass, on every back end.

A prefill equals single steps, equals any cut, equals rows rejected and resumed, and equals a copied prefix.
A path through a tree equals those rows alone.
"""

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.backend import Backend
from dsa_edge.backends.ledger import Ledger
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import advance, prefill
from dsa_edge.description.architecture import KINDS
from dsa_edge.description.block import Block
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.ops.tree import chain
from tests.support.operators import assert_close
from tests.support.rows import decode
from tests.support.states import CONTEXT, MODELS, TREE

TOKENS, OTHERS = np.random.default_rng(0).integers(45, size=(2, CONTEXT)).tolist()
LENGTH = 75  # past the end of every ring, and of the lowering's first chunk
ROUTED = Sparsity(attention_budget=8)
each_kind = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture
def backend(kind, start_backend):
    return start_backend(random_graph(MODELS[kind]), CONTEXT, slots=2)


def tolerance(backend, kind):
    """Between kernels that round otherwise. In an INT8 cache, that may move a value by a whole level."""
    exact = isinstance(backend, OrtBackend)
    return 2e-2 if "int8" in kind else 1e-4 if exact else 5e-3


def ending(backend, cached, slot=0):
    """The last logits of the prompt, and those of a routed row after it."""
    return prefill(backend, TOKENS[:LENGTH], cached, slot), decode(backend, 5, LENGTH, ROUTED, slot)[0]


def test_every_kind_of_block_is_under_contract():
    assert {block.kind for model in MODELS.values() for block in model.blocks} == KINDS.keys()


@each_kind
def test_a_prefill_equals_single_steps_and_steps_of_a_few_rows(backend, kind):
    whole = advance(backend, Span(TOKENS[:LENGTH], 0, logits=range(LENGTH)), prefill=True).logits
    singles = [decode(backend, TOKENS[at], at, slot=1)[0] for at in range(14)]
    assert_close(np.array(singles), whole[:14], tolerance(backend, kind))
    for start, stop in ((14, 22), (22, 25), (25, 41), (41, 68), (68, 69), (69, LENGTH)):
        some = advance(backend, Span(TOKENS[start:stop], start, slot=1, logits=range(stop - start))).logits
        assert_close(some, whole[start:stop], tolerance(backend, kind))


@each_kind
def test_a_prefill_has_the_same_bits_at_any_cut(backend):
    whole = ending(backend, 0)
    for cuts in ((1, 3, 12, 64), (70, 74)):
        for cached, length in zip((0, *cuts), cuts, strict=False):
            prefill(backend, TOKENS[:length], cached, 1)
        assert backend.resume_point(1, length) == length // backend.alignment * backend.alignment
        np.testing.assert_array_equal(ending(backend, length, 1), whole)


@each_kind
def test_rejected_rows_leave_no_trace(backend, kind):
    """Slot 1 verifies wrong drafts, where slot 0 verifies drafts that are right. Both keep the same rows."""
    for slot in (0, 1):
        prefill(backend, TOKENS[:58], 0, slot)
    position = 58
    for rows, kept in ((FEW_ROWS, 1), (FEW_ROWS, 0), (4, 3), (8, 7), (FEW_ROWS, 9), (2, 2), (FEW_ROWS, 1), (1, 1)):
        right = TOKENS[position : position + rows]
        results = []
        for slot, tokens in enumerate((right, right[:kept] + OTHERS[kept:rows])):
            results.append(backend.step([Span(tokens, position, slot=slot, logits=range(rows))]).logits[:kept])
            backend.commit(slot, range(kept))
        if kind == "experts" and isinstance(backend, OrtBackend):  # whose last bits depend on an expert's count of rows
            np.testing.assert_allclose(*results, atol=2e-5)
        else:
            np.testing.assert_array_equal(*results)
        position += kept
    last = decode(backend, TOKENS[position], position, slot=1)[0]
    assert_close(last, prefill(backend, TOKENS[: position + 1]), 2e-2)


def way_to(row, parents=TREE):
    return [*way_to(parents[row], parents), row] if row >= 0 else []


@each_kind
def test_a_path_through_a_tree_equals_its_rows_alone_and_leaves_their_state(backend, kind):
    """The second tree crosses the end of a ring."""
    shape = TREE if MODELS[kind].takes_branches else chain(len(TREE))
    text = TOKENS[:57]
    for slot in (0, 1):
        prefill(backend, text, 0, slot)
    for rows, leaf in ((16, 9), (16, 15), (4, 2), (7, 6), (3, 0)):
        tokens, path = OTHERS[len(text) :][:rows], way_to(leaf, shape)
        logits = backend.step([Span(tokens, len(text), slot=1, logits=range(rows), parents=shape[:rows])]).logits
        backend.commit(1, path)
        alone = advance(backend, Span([tokens[row] for row in path], len(text), logits=range(len(path)))).logits
        assert_close(logits[path], alone, tolerance(backend, kind))
        text += [tokens[row] for row in path]
    expected, got = (backend.state_entries(slot) for slot in (0, 1))
    for name, entries in expected.items():
        state = MODELS[kind].states[name.rpartition(".")[0]]
        written = len(text) // state.entries()[name.rpartition(".")[2]].span
        latest = np.arange(written - 6, written) if len(entries) < written else np.arange(written)
        atol = 2 if name.endswith("sketches") else 0.02 * np.abs(entries[latest % len(entries)]).max()
        np.testing.assert_allclose(got[name][latest % len(entries)], entries[latest % len(entries)], 0, atol, name)


@pytest.mark.parametrize("kind", ["cache", "int8-pooled", "ring"])
def test_the_branches_that_were_not_kept_leave_no_trace(backend):
    path, results = way_to(13), []
    for slot, others in enumerate((TOKENS, OTHERS)):
        prefill(backend, TOKENS[:58], 0, slot)
        tokens = [TOKENS[row] if row in path else others[row] for row in range(len(TREE))]
        logits = backend.step([Span(tokens, 58, slot=slot, logits=path, parents=TREE)]).logits
        backend.commit(slot, path)
        results.append([*logits, *(decode(backend, 5, at, ROUTED, slot)[0] for at in range(63, 66))])
    np.testing.assert_array_equal(*results)


@each_kind
def test_a_prompt_is_resumed_after_an_answer_and_copied_from_under_one(backend):
    whole = ending(backend, 0)
    prefill(backend, TOKENS[:66] + OTHERS[:2], 0, 1)
    advance(backend, Span(OTHERS[2:18], 68, Sparsity(0.3), 1))
    start = backend.resume_point(1, 66)
    assert start == 66 // backend.alignment * backend.alignment
    prefill(backend, OTHERS[:LENGTH])  # so that nothing of the prompt is left in slot 0
    backend.copy_prefix(1, 0, start)
    np.testing.assert_array_equal(ending(backend, start), whole)
    going_on = decode(backend, OTHERS[18], 84, slot=1)[0]
    np.testing.assert_array_equal(ending(backend, start, 1), whole)
    prefill(backend, TOKENS[:66] + OTHERS[:2], start, 1)
    advance(backend, Span(OTHERS[2:18], 68, Sparsity(0.3), 1))
    np.testing.assert_array_equal(decode(backend, OTHERS[18], 84, slot=1)[0], going_on)


@each_kind
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_rows_of_two_slots_may_alternate_in_one_step(backend, kind, rows):
    """With 3 rows in each span, the step is too long for the kernels of a few rows."""
    texts = TOKENS[: 9 + 3 * rows], OTHERS[: 9 + 3 * rows]
    expected = [prefill(backend, [*text, 5]) for text in texts]
    for slot, text in enumerate(texts):
        prefill(backend, text[:9], 0, slot)
    starts = range(9, 9 + 3 * rows, rows)
    advance(backend, *(Span(texts[slot][at : at + rows], at, slot=slot) for at in starts for slot in (0, 1)))
    for slot, text in enumerate(texts):
        assert_close(decode(backend, 5, len(text), slot=slot)[0], expected[slot], tolerance(backend, kind))


def reference(kind) -> Backend:
    return OrtBackend(random_graph(MODELS[kind]), CONTEXT, exact=True)


@each_kind
def test_rows_that_were_not_committed_are_not_built_on(kind):
    backend = reference(kind)
    backend.step([Span(TOKENS[:3], 0)])
    assert backend.resume_point(0, 3) == 0
    with pytest.raises(DsaEdgeError, match="does not hold the state before position 3"):
        backend.step([Span([5], 3)])
    with pytest.raises(DsaEdgeError, match="cannot keep just 4 of the 3 rows"):
        backend.commit(0, range(4))


@pytest.mark.parametrize(
    ("kind", "batch", "cause"),
    [
        ("cache", [Span([1, 2], 0, parents=(-1,))], "a tree has at most 16 rows of text, each after its parent"),
        ("cache", [Span([1, 2], 0, parents=(-1, 1))], "each after its parent"),
        ("cache", [Span([1, 2], 0, parents=(-1, -1))], "each after its parent"),
        ("cache", [Span([1] * 17, 0, parents=chain(17))], "at most 16 rows"),
        ("cache", [Span([1], 0, slot=0), Span([1, 2], 1, parents=(-1, 0))], "must have the step to itself"),
        ("hybrid", [Span([1, 2, 3], 0, parents=(-1, 0, 0))], "recurrent state can only verify a chain"),
    ],
)
def test_a_tree_that_cannot_run_is_refused(kind, batch, cause):
    with pytest.raises(DsaEdgeError, match=cause):
        reference(kind).step(batch)


def test_only_a_path_through_the_latest_step_can_be_kept():
    backend = OrtBackend(random_graph(MODELS["cache"]), CONTEXT, slots=2)
    backend.step([Span(TOKENS[:5], 0, parents=TREE[:5])])
    for rows in ([0, 1, 2], [1, 3], [0, 3], [0, 5], [0, -1]):
        with pytest.raises(DsaEdgeError, match="no path through its latest step"):
            backend.commit(0, rows)
    backend.step([Span(TOKENS[:5], 0, slot=1)])
    with pytest.raises(DsaEdgeError, match="no path through its latest step"):
        backend.commit(1, [0, 2])
    with pytest.raises(DsaEdgeError, match="cannot keep just 3 of the 0 rows"):
        backend.commit(0, range(3))


def test_a_recurrent_state_refuses_what_it_cannot_give_back():
    backend = reference("convolution")
    prefill(backend, TOKENS[:100])
    backend.step([Span(TOKENS[100:120], 100)])
    with pytest.raises(DsaEdgeError, match="cannot keep just 2 of the 20 rows"):
        backend.commit(0, range(2))
    with pytest.raises(DsaEdgeError, match=r"before position 100\. The longest start that it can give back has 64"):
        backend.step([Span([5], 100)])
    assert [backend.resume_point(0, length) for length in (40, 64, 100)] == [0, 64, 64]


def test_an_unknown_kind_of_block_is_named():
    stored = MODELS["convolution"].model_dump()
    stored["blocks"][0]["kind"] = "mamba"
    with pytest.raises(ValueError, match="no block of the kind 'mamba' in this release"):
        type(MODELS["convolution"]).model_validate(stored)
    with pytest.raises(TypeError, match="abstract"):
        Block(kind="mamba", layer=0, hidden=32)


def test_the_books_never_promise_a_row_what_its_states_lack():
    """Random steps, beside a record of the write that each entry of each ring and snapshot holds."""
    random = np.random.default_rng(0)
    states = [*MODELS["ring"].with_options(window=30).states.values(), *MODELS["hybrid"].states.values()]
    reach = [getattr(state, "taps", None) or state.window or 1000 for state in states]
    ledger, sequence, writes = Ledger(states, 1000), [], 0
    held = [np.full((1 + state.snapshots, state.capacity(1000)), -1) for state in states]
    restored = shortened = 0
    for _ in range(3000):
        wanted = int(random.choice([len(sequence)] * 4 + [max(len(sequence) - random.integers(70), 0)] * 3 + [0]))
        first = ledger.resume_point(min(wanted, 900))
        assert first <= wanted and (first == wanted or wanted != len(sequence) or wanted > 900)
        shortened += first < wanted
        place = ledger.go_back(first)
        restored += place is not None
        rows = int(random.choice([1, FEW_ROWS, random.integers(1, 64)]))
        sequence[first:] = range(writes, writes := writes + rows)
        ledger.write(rows)
        snapshot = ledger.take_snapshot() if random.random() < 0.7 else None
        for state, window, copies in zip(states, reach, held, strict=True):
            ring = copies[0]
            ring[:] = copies[place] if place and state.snapshots else ring
            needed = np.arange(max(first - window + 1, 0), first)
            assert ring[needed % len(ring)].tolist() == sequence[first - len(needed) : first]
            ring[np.arange(first, first + rows) % len(ring)] = sequence[first:]
            if snapshot and state.snapshots:
                copies[snapshot] = ring
        kept = rows - int(random.integers(min(rows, FEW_ROWS) + 1))
        assert ledger.commit(kept)
        del sequence[first + kept :]
    assert min(restored, shortened) > 100


def test_snapshots_thin_out_towards_the_start_of_a_long_prompt():
    ledger = Ledger(MODELS["convolution"].states.values(), 1 << 20)
    for _ in range(64):
        ledger.write(512)
        ledger.take_snapshot()
        ledger.commit(512)
    lengths = range(512, 64 * 512 + 1, 512)
    assert all(length - ledger.resume_point(length) <= 2 * (lengths[-1] - length) for length in lengths)
