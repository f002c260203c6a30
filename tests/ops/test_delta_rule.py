"""DeltaRule: by its recurrence in plain NumPy, by its lowering, and by its kernels."""

from itertools import pairwise

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.ort_session import Session
from dsa_edge.description.blocks.gated_delta import RECENT, DeltaLayout
from dsa_edge.ops.operator import Call
from dsa_edge.ops.operators.delta_rule import DELTA_RULE
from dsa_edge.ops.step import PADDING
from tests.support.operators import assert_close, launched

HIDDEN, EPSILON = 160, 1e-6
SIZES = {"published": (1, 2, 128, 128), "small": (3, 9, 16, 16), "odd": (2, 2, 48, 80)}
STATE = "recent", "matrices", "base"
each_size = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def rms_normed(x):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + EPSILON)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Case:
    """A text of some rows. Its heads range from one that hardly decays to one that forgets at once."""

    def __init__(self, sizes, rows, seed=0):
        self.key_heads, self.heads, self.key_size, self.value_size = sizes
        self.values = self.heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + self.values
        self.layout = DeltaLayout(self.heads, self.key_size, self.value_size, channels, 4)
        self.attributes = {"key_heads": self.key_heads, "key_size": self.key_size, "residual": 0, "epsilon": EPSILON}
        random = np.random.default_rng(99)
        self.weights = {
            "norm": random.uniform(0.5, 1.5, HIDDEN).astype("f"),
            "gates": random.standard_normal((2 * self.heads, HIDDEN), "f") / np.float32(HIDDEN**0.5),
            "decays": np.stack([np.linspace(-6, 5, self.heads), random.standard_normal(self.heads)]).astype("f"),
            "head_norm": random.uniform(0.5, 1.5, self.value_size).astype("f"),
        }
        random = np.random.default_rng(seed)
        widths = {"qkv": channels, "projected": channels + self.values, "x": HIDDEN}
        self.inputs = {name: random.standard_normal((rows, width), "f") for name, width in widths.items()}

    def by_definition(self):
        rows, of_keys = len(self.inputs["x"]), self.key_heads * self.key_size
        queries, keys, values = np.split(self.inputs["qkv"].astype(float), [of_keys, 2 * of_keys], axis=1)
        queries, keys = (x.reshape(rows, self.key_heads, -1) for x in (queries, keys))
        queries, keys = (x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6) for x in (queries, keys))
        queries, keys = (x.repeat(self.heads // self.key_heads, axis=1) for x in (queries, keys))
        a, b = np.split(rms_normed(self.inputs["x"]) * self.weights["norm"] @ self.weights["gates"].T, 2, axis=1)
        decays = np.exp(-np.exp(self.weights["decays"][0]) * np.logaddexp(0, a + self.weights["decays"][1]))
        matrices, results = np.zeros((self.heads, self.value_size, self.key_size)), []
        for row, value in enumerate(values.reshape(rows, self.heads, -1)):
            matrices *= decays[row, :, None, None]
            miss = value - np.einsum("hvk,hk->hv", matrices, keys[row])
            matrices += np.einsum("h,hv,hk->hvk", sigmoid(b[row]), miss, keys[row])
            results.append(np.einsum("hvk,hk->hv", matrices, queries[row]) / self.key_size**0.5)
        gate = self.inputs["projected"][:, -self.values :]
        return (rms_normed(np.array(results)) * self.weights["head_norm"]).reshape(rows, -1) * gate * sigmoid(gate)

    def run_of(self, start, stop, slot=0):
        control = np.array([[slot, at, at, 8] for at in range(start, stop)], "i")
        return {name: rows[start:stop] for name, rows in self.inputs.items()} | {"control": control}

    def lowered(self, runs):
        """Each run's results. The state starts as NaN, as though another text had left it."""
        call = Call(DELTA_RULE, {name: name for name in DELTA_RULE.inputs | DELTA_RULE.outputs}, self.attributes)
        session = Session([call], self.weights, [*self.run_of(0, 1), *STATE], call.outputs, exact=True)
        shapes = {name: (one.capacity, one.heads, one.width) for name, one in self.layout.entries().items()}
        state, results = {name: np.full(shapes[name], np.nan, "f") for name in STATE}, []
        for start, stop in runs:
            pasts = {name: np.pad(state[name][:start], [(1, 0), (0, 0), (0, 0)]) for name in STATE}
            got = session.run(self.run_of(start, stop) | pasts)
            for position, entry in enumerate(got["recent_out"], start):
                state["recent"][position % RECENT] = entry
            state |= {name: got[f"{name}_out"] for name in STATE[1:] if len(got[f"{name}_out"])}
            results.append(got["y"])
        return results

    def empty_state(self, slots):
        return {name: np.full(self.layout.tensors(slots, 0)[name].shape, np.nan, "f") for name in STATE}

    def launched_once(self, gpu, inputs, state):
        shapes = {"y": (len(inputs["x"]), self.values)}
        got = launched(gpu, DELTA_RULE, self.weights | inputs | state, shapes, **self.attributes)
        state |= {name: got[f"{name}_out"] for name in STATE}
        return got["y"]

    def launched(self, gpu, runs):
        state = self.empty_state(2)
        results = [self.launched_once(gpu, self.run_of(start, stop, 1), state) for start, stop in runs]
        assert all(np.isnan(tensor[0]).all() and np.isnan(tensor[1, 1:]).all() for tensor in state.values())
        return results


class Runner:
    """Gives the results of each of a case's runs: on the kernels of a GPU, or without one on the lowering."""

    def __init__(self, gpu=None):
        self.gpu, self.tolerance = gpu, 3e-3 if gpu else 1e-5

    def __call__(self, case, runs):
        return case.launched(self.gpu, runs) if self.gpu else case.lowered(runs)


@pytest.fixture(params=["lowering", "emulated_gpu", "real_gpu"])
def run(request):
    if request.param == "lowering":
        return Runner()
    made = request.getfixturevalue(request.param)
    return Runner(made() if request.param == "real_gpu" else made)


@each_size
def test_any_runs_follow_the_definition_with_the_same_bits(run, sizes):
    """Some runs go back by as much as the state allows."""
    case = Case(sizes, 100)
    [whole] = run(case, [(0, 100)])
    assert_close(whole, case.by_definition(), run.tolerance)
    runs = [(0, 1), (1, 32), (1, 5), (5, 49), (32, 33), (33, 64), (64, 65), (48, 81), (80, 96), (96, 97), (97, 100)]
    for (start, stop), got in zip(runs, run(case, runs), strict=True):
        if not run.gpu:  # the lowering's gates round otherwise for another number of rows
            assert_close(got, whole[start:stop], 1e-5)
        else:
            np.testing.assert_array_equal(got, whole[start:stop])


def test_keys_that_repeat_with_no_decay_and_a_full_correction_lose_no_precision(run):
    case = Case(SIZES["odd"], 70)
    queries_and_keys = case.inputs["qkv"][:, : 2 * 96]
    queries_and_keys[:] = np.tile(queries_and_keys[0, :96], 2) + queries_and_keys / 50
    case.inputs["x"][:] = 1
    case.weights["gates"][:] = 1 / 16
    case.weights["decays"][0] = -30
    assert_close(run(case, [(0, 70)])[0], case.by_definition(), run.tolerance)


@pytest.mark.parametrize("size", [1e-2, 1e5])
def test_values_beyond_the_range_of_fp16(run, size):
    case = Case(SIZES["small"], 40)
    case.inputs["qkv"] *= size
    case.inputs["x"] *= size
    assert_close(np.concatenate(run(case, pairwise([0, 39, 40]))), case.by_definition(), run.tolerance)


@pytest.mark.parametrize("slots", [3, 40])
def test_the_rows_of_several_slots_and_padding_share_a_launch(gpu, slots):
    cases, lengths = [Case(SIZES["small"], 60, seed) for seed in range(3)], (40, 0, 7)
    state = cases[0].empty_state(slots)
    for slot, length in enumerate(lengths):
        if length:
            cases[0].launched_once(gpu, cases[slot].run_of(0, length, slot), state)
    spans = [(2, 7, 9), (0, 40, 50), (2, 9, 10), (1, 0, 3), (0, 50, 51), (0, 51, 53)]
    runs = [cases[slot].run_of(start, stop, slot) for slot, start, stop in spans]
    runs[-1]["control"][:, 1:3] = 50, PADDING
    got = cases[0].launched_once(gpu, {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}, state)
    expected = [cases[slot].by_definition()[start:stop] for slot, start, stop in spans[:-1]]
    assert_close(got[:-2], np.concatenate(expected), 3e-3)
    assert not got[-2:].any()
    assert_close(cases[0].launched_once(gpu, cases[0].run_of(51, 60), state), cases[0].by_definition()[51:], 3e-3)


def test_heads_that_the_kernels_do_not_take_are_refused_there_and_run_on_the_lowering(emulated_gpu):
    case = Case((1, 1, 256, 32), 3)
    assert_close(case.lowered([(0, 3)])[0], case.by_definition(), 1e-5)
    with pytest.raises(DsaEdgeError, match=r"keys have 256 channels, and its values 32\. Use --backend onnxruntime"):
        case.launched(emulated_gpu, [(0, 3)])
