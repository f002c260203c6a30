import pytest

from dsa_edge.description.traffic import cache_bytes_read, weight_bytes_read
from dsa_edge.description.weights import WeightFormat
from dsa_edge.evaluate.shapes import SHAPES, random_graph

SHAPE = SHAPES["llama-3.2-1b"].model_copy(update={"hidden": 64, "ffn": [32, 32], "vocabulary": 4096})
GRAPH = random_graph(SHAPE)


def test_the_gate_saves_codes_alone_and_most_of_the_table_is_not_read():
    dense, table = weight_bytes_read(SHAPE, 1), 4096 * (64 + 4)
    assert dense == sum(array.nbytes for array in GRAPH.weights.values()) - table + 1025 * (64 + 4)
    codes = sum(array.nbytes for name, array in GRAPH.weights.items() if "layers" in name and "codes" in name)
    assert dense - weight_bytes_read(SHAPE, 0.75) == codes / 4


@pytest.mark.parametrize(
    ("position", "budget", "keys", "sketches"),
    [(999, None, 1000, 0), (87, 64, 88, 0), (88, 64, 81, 89), (999, 64, 88, 1000)],
)
def test_past_the_budget_sketches_stand_in_for_keys(position, budget, keys, sketches):
    assert cache_bytes_read(SHAPE, position, budget) == 2 * 8 * (256 * keys + 16 * sketches)


def test_the_formats_parameters_reach_the_byte_counts():
    def changed(**options):
        return SHAPE.with_options(**options)

    assert cache_bytes_read(changed(cache_type="int8"), 999, 64) == 2 * 8 * ((128 + 4) * 88 + 16 * 1000)
    assert cache_bytes_read(changed(windows={0: 100}), 999, 64) == 8 * (256 * 100 + 256 * 88 + 16 * 1000)
    scales = [array for name, array in GRAPH.weights.items() if name.endswith(".scales")]
    saved = weight_bytes_read(SHAPE, 1) - weight_bytes_read(changed(weight_format=WeightFormat(scale_type="int8")), 1)
    assert saved == sum(array.size - 4 * array.shape[1] for array in scales)
