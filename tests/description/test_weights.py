import numpy as np
import pytest

from dsa_edge.description.tensors import prefixed
from dsa_edge.description.weights import WeightFormat, pack_codes, pack_table, unpack_codes, unpack_table

GRADED = WeightFormat(graded=True)


def test_an_input_is_one_run_of_bytes_with_the_first_output_lowest():
    codes = np.zeros((32, 8), np.uint8)
    codes[3] = [1, 2, 3, 4, 5, 6, 7, 0]
    assert pack_codes(codes)[:, 0].tolist() == [0, 0, 0, 0x07654321] + [0] * 28


def test_codes_round_trip_and_scale_by_groups_of_32_inputs():
    random = np.random.default_rng(0)
    codes, scales = random.integers(16, size=(96, 40), dtype=np.uint8), random.normal(size=(3, 40)).astype("e")
    np.testing.assert_array_equal(unpack_codes(pack_codes(codes)), codes)
    matrix = WeightFormat().matrix({"w.codes": pack_codes(codes), "w.scales": scales}, "w")
    np.testing.assert_array_equal(matrix, (codes - 8.0) * scales.repeat(32, axis=0))


def test_the_first_two_planes_take_turns_in_runs_of_256_outputs_and_the_third_is_apart():
    high, low, fine = (np.zeros((32, 320), np.uint8) for _ in range(3))
    high[1, [0, 1, 255, 256]], low[1, [3, 319]], fine[1, 257] = (1, 2, 3, 1), (2, 3), 3
    packed = {name: codes[1].view(np.uint8) for name, codes in GRADED.pack_planes([high, low, fine]).items()}
    found = {name: {int(at): int(row[at]) for at in row.nonzero()[0]} for name, row in packed.items()}
    assert found == {"codes": {0: 0b1001, 63: 0b11 << 6, 64: 0b10 << 6, 128: 1, 159: 0b11 << 6}, "fine_codes": {64: 12}}


@pytest.mark.parametrize("outputs", [32, 96, 256, 608])
def test_two_planes_are_the_int4_grid_and_a_third_quarters_its_step(outputs):
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(96, outputs), dtype=np.uint8)
    third = random.integers(4, size=(64, outputs), dtype=np.uint8)
    scales = random.normal(size=(3, outputs)).astype("e")
    tensors = GRADED.pack_planes([codes >> 2, codes & 3, third]) | {"scales": scales}
    specs = GRADED.tensors(96, outputs, 64)
    assert all(array.shape == specs[name].shape for name, array in tensors.items())
    levels = codes - 8.0
    levels[:64] += (third - 1.5) / 4
    np.testing.assert_array_equal(GRADED.matrix(prefixed("w", tensors), "w"), levels * scales.repeat(32, axis=0))


def test_table_rows_are_within_half_a_step_and_a_zero_row_stays_zero():
    matrix = np.random.default_rng(0).normal(size=(5, 64)) * np.array([[0], [1e-3], [1], [10], [1e4]])
    errors = np.abs(unpack_table(*pack_table(matrix)) - matrix).max(axis=1)
    assert (errors <= np.abs(matrix).max(axis=1) / 253).all()
