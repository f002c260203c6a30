import numpy as np
import pytest

from dsa_edge.ops.operators.short_conv import SHORT_CONV
from dsa_edge.ops.step import PADDING
from tests.support.operators import assert_close, launched, lowered

CHANNELS = 544  # a block and a part of one


class Case:
    """Rows of slot 1 after a random past, whose ring is NaN wherever no row has any business."""

    def __init__(self, taps, position, rows, gated):
        random, self.capacity = np.random.default_rng(taps), taps + 16
        self.weights = {"weights": random.standard_normal((taps, CHANNELS), "f")}
        self.weights["bias"] = random.standard_normal(CHANNELS, "f")
        x = random.standard_normal((position + rows, 3 * CHANNELS), "f")
        b, c, values = np.split(x, 3, axis=1)
        self.x, self.inputs, self.position = x[position:], b * values if gated else b, position
        padded = np.pad(self.inputs, [(taps - 1, 0), (0, 0)])
        mixed = sum(self.weights["weights"][tap] * padded[tap : tap + len(x)] for tap in range(taps))
        self.y = (c * (mixed + self.weights["bias"]) if gated else mixed / (1 + np.exp(-mixed)))[position:]
        self.control = np.array([[1, at, at, 8] for at in range(position, len(x))], np.int32)
        self.ring = np.full((self.capacity, CHANNELS), np.nan, "f")
        needed = np.arange(max(position - taps + 1, 0), position)
        self.ring[needed % self.capacity] = self.inputs[needed]


each_case = pytest.mark.parametrize(
    ("taps", "position", "rows", "gated"),
    [
        (3, 0, 1, 1),
        (3, 1, 8, 1),
        (3, 21, 1, 1),
        (3, 10, 17, 1),
        (3, 0, 40, 1),
        (4, 35, 30, 1),
        (1, 5, 2, 1),
        (4, 22, 16, 0),
        (4, 2, 40, 0),
    ],
)


@each_case
def test_the_lowering_follows_the_definition(taps, position, rows, gated):
    case = Case(taps, position, rows, gated)
    past = np.pad(case.ring[:position, None], [(1, 0), (0, 0), (0, 0)])
    got = lowered(SHORT_CONV, case.weights, {"x": case.x, "control": case.control, "state": past}, gated=gated)
    assert_close(got["y"], case.y, 1e-6)
    np.testing.assert_array_equal(got["state_out"][:, 0], case.inputs[position:])


@each_case
@pytest.mark.parametrize("padding", [0, 3])
def test_the_kernels_follow_it_too_and_keep_the_last_real_rows_in_the_live_ring_alone(
    gpu, taps, position, rows, gated, padding
):
    case = Case(taps, position, rows, gated)
    state = np.full((2, 3, case.capacity, CHANNELS), np.nan, "f")
    state[1, 0] = case.ring
    control = np.pad(case.control, [(0, padding), (0, 0)], mode="edge")
    control[rows:, 2] = PADDING
    tensors = case.weights | {"x": np.pad(case.x, [(0, padding), (0, 0)]), "control": control, "state": state}
    got = launched(gpu, SHORT_CONV, tensors, {"y": (rows + padding, CHANNELS)}, gated=gated)
    assert_close(got["y"][:rows], case.y, 1e-6)
    assert np.isfinite(got["y"]).all()
    for at in range(position, position + rows):
        state[1, 0, at % case.capacity] = case.inputs[at]
    np.testing.assert_array_equal(got["state_out"], state)
