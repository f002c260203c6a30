"""The vision encoder's kernels against their lowerings, on sizes that cross their blocks."""

import numpy as np
import pytest

from dsa_edge.description.vision import DenseSpec
from dsa_edge.description.weights import pack_levels
from dsa_edge.ops.operators.vision import DENSE_LINEAR, FULL_ATTENTION, dense_attributes
from tests.support.operators import assert_close, clear_of_ties, launched, lowered


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("rows", "spec", "gain"),
    [
        (131, DenseSpec("", 160, 160, residual=True), 1),
        (3, DenseSpec("", 32, 32), 1e7),
        (70, DenseSpec("", 576, 96, "rows", gelu="tanh"), 1e5),
        (5, DenseSpec("", 128, 64, "rows", 4, "erf"), 1),
        (5, DenseSpec("", 128, 64, "joined", 4), 1),
        (5, DenseSpec("", 128, 64, "rms", 4, "silu"), 1),
    ],
)
def test_a_dense_product_equals_its_lowering_for_inputs_of_any_size(gpu, rows, spec, gain):
    weights = {name[1:]: normal(*tensor.shape, seed=len(name)) for name, tensor in spec.tensors().items()}
    weights |= pack_levels(normal(spec.outputs, spec.inputs) / spec.inputs**0.5)
    inputs = {
        "x": gain * (3 + normal(rows * spec.joins, spec.inputs // spec.joins)),
        "residual": normal(rows, spec.outputs),
    }
    attributes = dense_attributes(spec, 1e-6)
    got = launched(gpu, DENSE_LINEAR, weights | inputs, {"y": (rows, spec.outputs)}, **attributes)["y"]
    assert_close(got, lowered(DENSE_LINEAR, weights, inputs, **attributes)["y"])


@pytest.mark.parametrize(("rows", "inputs", "outputs", "gain"), [(131, 288, 160, 1), (3, 32, 32, 1e7), (5, 128, 64, 1)])
def test_a_product_in_int8_is_that_of_its_rounded_rows(gpu, rows, inputs, outputs, gain):
    weights = pack_levels(normal(outputs, inputs) / inputs**0.5) | {"bias": normal(outputs)}
    x, residual = gain * clear_of_ties(rows, inputs), normal(rows, outputs)
    attributes = dense_attributes(DenseSpec("", inputs, outputs, residual=True, int8_rows=True), 1e-6)
    got = launched(gpu, DENSE_LINEAR, weights | {"x": x, "residual": residual}, {"y": residual.shape}, **attributes)
    units = np.abs(x).max(axis=1, keepdims=True) / 127
    rounded = {"x": np.rint(x / units) * units, "residual": residual}
    assert_close(got["y"], lowered(DENSE_LINEAR, weights, rounded, **attributes)["y"], 1e-5)


@pytest.mark.parametrize(("rows", "size", "rope"), [(4, 32, 1), (150, 32, 0), (70, 80, 1)])
def test_full_attention_equals_its_lowering(gpu, rows, size, rope):
    weights, attributes = {"frequencies": normal(2, size // 2)}, {"heads": 2, "head_size": size, "rope": rope}
    attributes |= {"apart": 0, "window": 0, "merge": 1, "epsilon": 1e-6}
    inputs = {"qkv": normal(rows, 6 * size), "places": np.abs(9 * normal(rows, 4)).round()}
    got = launched(gpu, FULL_ATTENTION, weights | inputs, {"y": (rows, 2 * size)}, **attributes)["y"]
    assert_close(got, lowered(FULL_ATTENTION, weights, inputs, **attributes)["y"])


@pytest.mark.parametrize(
    ("tokens", "window", "merge", "size"),
    [((5, 6), 8, 2, 80), ((1, 9), 8, 2, 32), ((4, 1), 6, 2, 32), ((2, 3), 3, 3, 16)],
)
def test_attention_in_windows_is_full_attention_in_each(gpu, tokens, window, merge, size):
    grid = np.indices((tokens[0], merge, tokens[1], merge)).transpose(1, 3, 2, 4, 0).reshape(-1, 4)
    places = np.pad(grid[:, ::2] * merge + grid[:, 1::2], ((0, 0), (0, 2))).astype(np.float32)
    weights, inputs = {"frequencies": normal(2, size // 2)}, {"qkv": normal(len(grid), 6 * size), "places": places}
    attributes = {"heads": 2, "head_size": size, "rope": 1, "apart": 0, "merge": merge, "epsilon": 1e-6}
    expected = np.empty((len(grid), 2 * size), np.float32)
    for square in np.unique(places // window, axis=0):
        own = (places // window == square).all(axis=1)
        alone = {name: rows[own] for name, rows in inputs.items()}
        expected[own] = lowered(FULL_ATTENTION, weights, alone, **attributes, window=0)["y"]
    assert_close(lowered(FULL_ATTENTION, weights, inputs, **attributes, window=window)["y"], expected, 1e-5)
    got = launched(gpu, FULL_ATTENTION, weights | inputs, {"y": expected.shape}, **attributes, window=window)["y"]
    assert_close(got, expected)
