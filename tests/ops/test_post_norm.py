import numpy as np
import pytest

from dsa_edge.ops.operators.post_norm import POST_NORM
from tests.support.operators import assert_close, launched, lowered


@pytest.mark.parametrize(("rows", "hidden", "size"), [(1, 32, 1e-3), (3, 2592, 1e6)])
def test_the_lowering_and_the_kernel_follow_the_definition(gpu, rows, hidden, size):
    x, residual, norm = np.random.default_rng(0).standard_normal((3, rows, hidden), np.float32)
    inputs, weights = {"x": x * np.float32(size), "residual": residual}, {"norm": norm[0]}
    expected = residual + norm[0] * x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-6 / size**2)
    assert_close(lowered(POST_NORM, weights, inputs, epsilon=1e-6, residual=1, gain=0)["y"], expected, 1e-5)
    assert_close(
        launched(gpu, POST_NORM, inputs | weights, {"y": x.shape}, epsilon=1e-6, residual=1, gain=0)["y"],
        expected,
        1e-5,
    )
