import pytest

from dsa_edge.description.weights import WeightFormat
from dsa_edge.evaluate.shapes import random_graph, transformer

SHAPE = transformer(64, (32, 8, 64), [32, 32], 4096)
GRAPH = random_graph(SHAPE)


def test_the_gate_saves_codes_alone_and_most_of_the_table_is_not_read():
    dense, table = SHAPE.weight_bytes_read(1), 4096 * (64 + 4)
    assert dense == sum(array.nbytes for array in GRAPH.weights.values()) - table + 1025 * (64 + 4)
    codes = sum(array.nbytes for name, array in GRAPH.weights.items() if "layers" in name and "codes" in name)
    assert dense - SHAPE.weight_bytes_read(0.75) == codes / 4


@pytest.mark.parametrize(
    ("position", "budget", "keys", "sketches"),
    [(999, None, 1000, 0), (87, 64, 88, 0), (88, 64, 81, 89), (999, 64, 88, 1000)],
)
def test_past_the_budget_sketches_stand_in_for_keys(position, budget, keys, sketches):
    assert SHAPE.state_bytes_read(position, budget) == 2 * 8 * (256 * keys + 16 * sketches)


def test_the_formats_parameters_reach_the_byte_counts():
    def changed(**options):
        return SHAPE.with_options(**options)

    assert changed(cache_type="int8").state_bytes_read(999, 64) == 2 * 8 * ((128 + 4) * 88 + 16 * 1000)
    assert transformer(64, (32, 8, 64), [32, 32], 4096, windows={0: 100}).state_bytes_read(999, 64) == 8 * (
        256 * 100 + 256 * 88 + 16 * 1000
    )
    scales = [array for name, array in GRAPH.weights.items() if name.endswith(".scales")]
    int8 = WeightFormat(scale_type="int8")
    saved = SHAPE.weight_bytes_read(1) - changed(format=int8, head_format=int8).weight_bytes_read(1)
    assert saved == sum(array.size - 4 * array.shape[1] for array in scales)
