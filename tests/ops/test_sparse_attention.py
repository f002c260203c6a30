import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.ops.tree import chain
from tests.support.attention import EVERY_KEY, Case, check_kernels, spec_of
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.operators import assert_close
from tests.support.states import TREE

ROUTED = {
    "grouped": spec_of(9, 3, 64),
    "small": spec_of(2, 2, 16),
    "widest": spec_of(8, 1, 128, head_norms=True),
    "pooled": spec_of(9, 3, 64, router="pooled"),
    "pooled-odd": spec_of(4, 2, 48, head_norms=True, router="pooled"),
    "int8": spec_of(4, 1, 64, dtype="int8"),
    "int8-pooled-odd": spec_of(2, 2, 48, dtype="int8", router="pooled"),
    "size-256": spec_of(2, 1, 256, head_norms=True),
    "int8-size-512": spec_of(8, 1, 512, head_norms=True, dtype="int8"),
    "group-16": spec_of(16, 1, 32),
    "int8-pooled-large-odd": spec_of(11, 1, 208, dtype="int8", router="pooled"),
}
SPECS = {**ROUTED, "window": spec_of(2, 1, 32, window=21, router="none")}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
each_routed = pytest.mark.parametrize("spec", ROUTED.values(), ids=ROUTED)


@each_spec
@pytest.mark.parametrize("position", [0, 30])
def test_lowering_follows_the_definition_with_a_budget_and_a_rotary_position_for_each_row(spec, position):
    case = Case(spec, position, rows=61, budgets=[EVERY_KEY] * 25 + [16, 8, 40] * 12, rope_shift=1000)
    assert_close(case.lowered()["y"], np.array([case.by_definition(row)[0] for row in range(61)]), 1e-4)


@each_routed
@pytest.mark.parametrize("position", [32, 39, 203])
def test_the_lowering_of_a_lone_row_reads_only_the_chosen_tiles(spec, position):
    case = Case.clear_of_ties(spec, position, budgets=8)
    expected, unread, _ = case.by_definition(0)
    for name in ("keys", "values"):
        case.past[name][unread[:, :position].T] = np.nan
    assert_close(case.lowered()["y"], expected[None], 1e-4)


@each_spec
@pytest.mark.parametrize("position", [0, 7, 8, 301])
def test_one_row_within_the_budget(gpu, spec, position):
    check_kernels(gpu, Case(spec, position, budgets=280))


@each_routed
@pytest.mark.parametrize(("position", "budget"), [(32, 8), (303, 64), (5003, 520)])
def test_one_row_loads_only_the_chosen_tiles(gpu, spec, position, budget):
    case = Case.clear_of_ties(spec, position, budgets=budget)
    unread = case.by_definition(0)[1]
    assert (~unread).sum(axis=1).tolist() == [budget + 16 + position % 8 + 1] * case.kv_heads
    check_kernels(gpu, case, unread=unread)


@each_routed
def test_lowering_follows_the_definition_with_a_coverage_for_each_row(spec):
    case = Case(spec, 150, rows=24, budgets=[8, 8, 80] * 8, coverage=[0, 0.5, 0.6, 0.95] * 6)
    assert_close(case.lowered()["y"], np.array([case.by_definition(row)[0] for row in range(24)]), 1e-4)


@each_routed
@pytest.mark.parametrize("parents", [(), TREE[:6]], ids=["row", "tree"])
def test_each_head_loads_tiles_until_its_attention_is_covered(gpu, spec, parents):
    rows = len(parents) or 1
    case = Case.clear_of_ties(spec, 603, rows, budgets=16, coverage=0.8, parents=parents)
    unread = np.all([case.by_definition(row)[1] for row in range(rows)], axis=0)
    read = (~unread).sum(axis=1).tolist()
    assert len(set(read)) == len(read) and 36 + rows < max(read) < 560  # the budget alone gives 35 and the rows
    expected = np.array([case.by_definition(row)[0] for row in range(rows)])
    check_kernels(gpu, case, unread=unread)
    for name in ("keys", "values") if not case.pooled else ("values",):
        case.past[name][unread[:, :603].T] = np.nan
    assert_close(case.lowered()["y"], expected, 1e-4)


@pytest.mark.parametrize(("budget", "coverage", "keys"), [(400, 0.3, 420), (8, 1e-4, 28), (8, 1 - 1e-6, 604)])
def test_a_head_reads_from_its_budget_up_to_every_key(gpu, budget, coverage, keys):
    case = Case(SPECS["int8"], 603, budgets=budget, coverage=coverage)
    unread = case.by_definition(0)[1]
    assert (~unread).sum() == keys
    check_kernels(gpu, case, unread=unread)


def test_equal_scores_too_large_to_sum_still_end_the_search_for_a_coverage(gpu):
    case = Case(SPECS["int8"], 603, budgets=8, coverage=0.9)
    case.past["sketches"][:] = 100
    case.past["values"][:] = case.past["values"][0]
    case.qkv[:, -64:] = case.past["values"][0].ravel()
    case.weights["router_query"] *= 1e12
    check_kernels(gpu, case)


@pytest.mark.parametrize("rows", [3, 18])
def test_few_or_many_rows_each_keep_their_own_coverage(gpu, rows):
    coverages = [0.9, 0, 0.5] * (rows // 3)
    check_kernels(gpu, Case.clear_of_ties(SPECS["small"], 120, rows, budgets=8, coverage=coverages))


@pytest.mark.parametrize("name", ["grouped", "int8-pooled-odd", "group-16"])
def test_a_prompts_tile_loads_only_the_keys_that_its_voters_chose(gpu, early_routing, name):
    case = Case.clear_of_ties(SPECS[name], 384, 128, budgets=-16, coverage=0.5)
    unread = case.by_definition(127)[1]
    assert unread.sum(axis=1).min() > 100 and not unread[:, 384 - 16 :].any()
    rows = [0, 7, 64, 127]
    assert_close(case.lowered()["y"][rows], np.array([case.by_definition(row)[0] for row in rows]), 1e-4)
    check_kernels(gpu, case, unread=unread)


def test_each_tile_of_a_prompt_has_its_own_choice_and_other_rows_have_none(gpu, early_routing):
    case = Case.clear_of_ties(SPECS["grouped"], 128, 260, budgets=[-16] * 256 + [EVERY_KEY] * 4, coverage=0.5)
    rows = [0, 127, 128, 255, 259]
    assert_close(case.lowered()["y"][rows], np.array([case.by_definition(row)[0] for row in rows]), 1e-4)
    check_kernels(gpu, case)


@pytest.mark.parametrize(
    ("position", "rows", "options"),
    [
        (603, 1, {}),
        (603, 6, {"parents": TREE[:6]}),
        (120, 18, {"coverage": [0.5, 0, 0.6] * 6}),
        (384, 128, {"budgets": -16}),
    ],
    ids=["row", "tree", "many", "tile"],
)
def test_a_dense_head_reads_every_key_under_a_coverage(gpu, early_routing, position, rows, options):
    options = {"budgets": 16, "coverage": 0.5, "dense": [1]} | options
    case = Case.clear_of_ties(SPECS["grouped"], position, rows, **options)
    expected, unread, _ = case.by_definition(rows - 1)
    assert unread[0, :position].sum() > position / 4 and not unread[1, :position].any()
    assert_close(case.lowered()["y"][-1], expected, 1e-4)
    check_kernels(gpu, case)


def test_a_budget_without_a_coverage_holds_for_a_dense_head(gpu):
    case = Case.clear_of_ties(SPECS["grouped"], 603, budgets=16, dense=[1])
    expected, unread, _ = case.by_definition(0)
    assert (~unread).sum(axis=1).tolist() == [36] * 3
    assert_close(case.lowered()["y"][0], expected, 1e-4)
    check_kernels(gpu, case, unread=unread)


def test_one_row_loads_nothing_before_its_window(gpu):
    case = Case(SPECS["window"], 203)
    unread = case.by_definition(0)[1]
    assert (~unread).sum() == 21
    check_kernels(gpu, case, unread=unread)


@pytest.mark.parametrize(("position", "budget"), [(1700, EVERY_KEY), (17_000, 2048), (140_000, 8)])
def test_blocks_share_a_long_context(gpu, position, budget):
    case = Case.clear_of_ties(spec_of(2, 1, 16), position, budgets=budget)
    check_kernels(gpu, case, unread=case.by_definition(0)[1])


def test_of_equal_tiles_the_earliest_are_chosen(gpu):
    case = Case(SPECS["grouped"], 203, budgets=40)
    case.past["sketches"][:] = 3
    check_kernels(gpu, case, unread=np.tile((np.arange(204) >= 8 + 40) & (np.arange(204) < 192), (3, 1)))


@each_spec
@pytest.mark.parametrize(("position", "rows"), [(0, 2), (0, 131), (77, 19)])
def test_a_prompts_rows_equal_the_lowering(gpu, spec, position, rows):
    check_kernels(gpu, Case(spec, position, rows))


@each_spec
@pytest.mark.parametrize("prompt_rows", [2, 13])
def test_few_or_many_rows_of_several_slots_each_keep_their_own_control(gpu, spec, prompt_rows):
    prompt = Case.clear_of_ties(spec, 70, prompt_rows, budgets=[EVERY_KEY] * (prompt_rows - 1) + [8])
    draft = Case.clear_of_ties(spec, 97, 4, budgets=[16, EVERY_KEY, 40, 8], rope_shift=-50)
    check_kernels(gpu, prompt, Case(spec, 0, rope_shift=9), draft, Case(spec, 210, seed=1))


@pytest.mark.parametrize("spec", [*SPECS.values(), spec_of(2, 1, 32, window=3, router="none")])
@pytest.mark.parametrize(("position", "budget"), [(0, EVERY_KEY), (28, 8), (93, 16)])
def test_lowering_of_a_tree_follows_the_definition(spec, position, budget):
    case = Case(spec, position, len(TREE), budgets=budget, parents=TREE)
    assert_close(case.lowered()["y"], np.array([case.by_definition(row)[0] for row in range(len(TREE))]), 1e-4)


@each_spec
@pytest.mark.parametrize(("position", "parents"), [(5, TREE), (61, TREE[:5]), (500, TREE[:11]), (30, chain(2))])
def test_a_trees_rows_each_see_only_their_own_ancestors(gpu, spec, position, parents):
    check_kernels(gpu, Case(spec, position, len(parents), parents=parents))


def test_a_window_that_is_shorter_than_a_tree_counts_only_ancestors(gpu):
    check_kernels(gpu, Case(spec_of(2, 1, 32, window=3, router="none"), 9, len(TREE), parents=TREE))


@each_routed
@pytest.mark.parametrize(("position", "rows", "budget"), [(39, 16, 8), (301, 7, 64)])
def test_a_routed_tree_loads_only_the_tiles_that_its_rows_chose_together(gpu, spec, position, rows, budget):
    case = Case.clear_of_ties(spec, position, rows, budgets=budget, parents=TREE[:rows])
    unread = np.all([case.by_definition(row)[1] for row in range(rows)], axis=0)
    assert (~unread).sum(axis=1).tolist() == [budget + 16 + position % 8 + rows] * case.kv_heads
    check_kernels(gpu, case, unread=unread)


@pytest.mark.parametrize(("position", "budget"), [(1700, EVERY_KEY), (9000, 2048)])
def test_blocks_share_a_trees_long_context(gpu, monkeypatch, position, budget):
    if isinstance(gpu, EmulatedGpu):
        monkeypatch.setattr(gpu, "sms", 7)
    check_kernels(gpu, Case.clear_of_ties(spec_of(6, 2, 16), position, 5, budgets=budget, parents=TREE[:5]))


def test_an_int8_cache_keeps_small_and_large_values(gpu):
    for size in (1e-2, 3e3):
        case = Case(SPECS["int8"], 100)
        case.past["values"] = case.as_cached(case.past["values"] * size)
        case.qkv[:, -64:] *= size
        check_kernels(gpu, case)


@each_spec
def test_the_kernels_cache_reads_back_as_the_lowerings(spec):
    case = Case(spec, 30)
    for name, entries in spec.cache.as_entries(case.slot(35, None)).items():
        np.testing.assert_array_equal(entries[: len(case.past[name])], case.past[name], name)


def test_too_many_heads_for_the_kernels_is_refused(gpu):
    with pytest.raises(DsaEdgeError, match="17 of size 16"):
        check_kernels(gpu, Case(spec_of(17, 1, 16), 3))
