import numpy as np
import pytest

from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.ops.operators.bypass import BYPASS
from dsa_edge.ops.step import ALWAYS, NEVER
from tests.support.operators import launched, lowered


@pytest.mark.parametrize("hidden", [96, 576, 2080, 4096])
def test_the_kernel_and_the_lowering_follow_the_definition(gpu, hidden):
    random, units, rows = np.random.default_rng(hidden), Mlp(layer=0, hidden=hidden, neurons=32).gate_units, 9
    weights = {
        "norm": random.uniform(0.5, 1.5, hidden).astype(np.float32),
        "first": (random.standard_normal((units, hidden)) / hidden**0.5).astype(np.float16),
        "first_bias": random.uniform(0.5, 1, units).astype(np.float32),
        "second": random.standard_normal(units + 1, np.float32),
    }
    assert sum(weights[name].size for name in ("first", "first_bias", "second")) < 10_000
    x = 30 * random.standard_normal((rows, hidden), np.float32)
    normed = x / np.sqrt((x**2).mean(axis=1, keepdims=True)) * weights["norm"]
    costs = np.maximum(normed @ weights["first"].T + weights["first_bias"], 0) @ weights["second"][:-1]
    costs += weights["second"][-1]
    for cutoff in (np.sort(costs)[4:6].mean(), NEVER, ALWAYS):
        cutoffs, usual = np.array([[0, NEVER]] * 2 + [[0, cutoff]] * 7, "f"), np.arange(rows, dtype="f")[:, None]
        inputs = {"x": x, "cutoffs": cutoffs, "threshold": usual}
        expected = np.where((costs < cutoffs[:, 1])[:, None], np.float32(ALWAYS), usual)
        attributes = {"layer": 1, "epsilon": 1e-5}
        got = launched(gpu, BYPASS, weights | inputs, {"threshold_out": (rows, 1)}, **attributes)
        np.testing.assert_array_equal(got["threshold_out"], expected)
        np.testing.assert_array_equal(lowered(BYPASS, weights, inputs, **attributes)["threshold_out"], expected)
