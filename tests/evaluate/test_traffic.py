import pytest

from dsa_edge.evaluate.shapes import SHAPES, random_tensors
from dsa_edge.evaluate.traffic import cache_bytes, weight_bytes
from dsa_edge.ops.chain import build_graph

SHAPE = SHAPES["llama-3.2-1b"].model_copy(update={"hidden": 64, "ffn": [32, 32], "vocabulary": 4096})
GRAPH = build_graph(SHAPE, random_tensors(SHAPE))


def test_the_gate_saves_codes_alone_and_most_of_the_table_is_not_read():
    dense, table = weight_bytes(GRAPH, SHAPE, 1), 4096 * (64 + 4)
    assert dense == sum(array.nbytes for array in GRAPH.weights.values()) - table + 1025 * (64 + 4)
    codes = sum(array.nbytes for name, array in GRAPH.weights.items() if "layers" in name and "codes" in name)
    assert dense - weight_bytes(GRAPH, SHAPE, 0.75) == codes / 4


@pytest.mark.parametrize(
    ("position", "budget", "keys", "sketches"),
    [(999, None, 1000, 0), (87, 64, 88, 0), (88, 64, 81, 89), (999, 64, 88, 1000)],
)
def test_past_the_budget_sketches_stand_in_for_keys(position, budget, keys, sketches):
    assert cache_bytes(GRAPH, SHAPE, position, budget) == 2 * 8 * (256 * keys + 16 * sketches)
