import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.export.recipe import Recipe, load_recipe


def test_the_default_recipe_prunes_nothing():
    recipe = load_recipe()
    assert (recipe.name, recipe.keep, recipe.modes["adaptive"].rate) == ("balanced", 1, 0.62)


def test_the_pruning_recipes():
    compact, smallest = load_recipe("compact"), load_recipe("keep40")
    assert (compact.keep, compact.router.kind, smallest.keep, smallest.router.kind) == (0.9, "projected", 0.4, "pooled")


@pytest.mark.parametrize(
    ("bits", "rates"), [(4, [0.9, 0.775, 0.625]), (None, [0.72, 0.62, 0.5]), (6, [0.6, 0.517, 0.417])]
)
def test_a_mode_reads_the_same_bits_however_many_are_stored(bits, rates):
    recipe = load_recipe(bits=bits)
    assert [mode.rate for mode in recipe.modes.values()] == rates and set(recipe.ladder) == {0.85, 0.4, *rates}


def test_a_mixture_reads_fewer_bits_unless_the_recipe_sets_that_mode(tmp_path):
    (tmp_path / "r.yaml").write_text("modes: {adaptive: {bits_per_weight: 3.3}}")
    recipes = load_recipe(experts=True), load_recipe(str(tmp_path / "r.yaml"), experts=True)
    assert [[mode.rate for mode in one.modes.values()] for one in recipes] == [[0.72, 0.6, 0.48], [0.72, 0.66, 0.48]]


def test_a_mode_takes_a_rate_or_bits_and_joins_the_ladder(tmp_path):
    text = "bits: 4.5\nladder: [0.9]\nmodes: {conservative: {bits_per_weight: 5}, adaptive: {rate: 0.7}}"
    (tmp_path / "r.yaml").write_text(text)
    recipe = load_recipe(str(tmp_path / "r.yaml"))
    assert [mode.rate for mode in recipe.modes.values()] == [1, 0.7, 0.556] and recipe.ladder == [0.9, 0.7, 0.556]
    assert Recipe.model_validate(recipe.model_dump()) == recipe


@pytest.mark.parametrize(("rate", "rates"), [(0.85, [0.85, 0.85, 0.5]), (0.45, [0.72, 0.45, 0.45])])
def test_the_default_modes_stay_in_order_around_one_that_has_its_own_rate(tmp_path, rate, rates):
    (tmp_path / "r.yaml").write_text(f"modes: {{adaptive: {{rate: {rate}}}}}")
    assert [mode.rate for mode in load_recipe(str(tmp_path / "r.yaml")).modes.values()] == rates


@pytest.mark.parametrize("bits", [0, 3.99, 6.5, -5, float("nan"), float("inf")])
def test_bits_out_of_range_get_the_range(bits):
    with pytest.raises(DsaEdgeError, match=r"--bits \S+ is out of range\. Choose from 4 to 6"):
        load_recipe(bits=bits)


def test_a_file_changes_only_what_it_lists_and_the_option_wins(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("keep: 0.5\nmodes:\n  adaptive: {attention_budget: 64}\n", "utf-8-sig", newline="\r\n")
    recipe = load_recipe(str(path))
    assert (recipe.name, recipe.keep, recipe.router) == ("mine", 0.5, load_recipe().router)
    assert recipe.modes["adaptive"].model_dump() == {"rate": 0.62, "attention_budget": 64, "max_added_kl": 0.1}
    assert [recipe.modes[name].budget_at(32767) for name in ("adaptive", "aggressive")] == [64, 4096]
    assert load_recipe(str(path), keep=0.9).keep == 0.9


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("rate: 0.7", (0.98, 0.9, 0.85)),
        ("attention_share: 0.5", (0, 0, 0)),
        ("attention_coverage: 0", (0, 0, 0)),
        ("attention_budget: 512, attention_coverage: 0.95", (0.95, 0.9, 0)),
        ("attention_coverage: 0.95, long_coverage: 0.9", (0.95, 0.9, 0.9)),
        ("prefill_coverage: 0", (0.98, 0, 0.85)),
    ],
)
def test_a_files_budget_has_a_coverage_only_if_the_file_says_so(tmp_path, settings, expected):
    (tmp_path / "mine.yaml").write_text(f"modes:\n  adaptive: {{{settings}}}")
    mode = load_recipe(str(tmp_path / "mine.yaml")).modes["adaptive"]
    assert (mode.attention_coverage, mode.prefill_coverage, mode.long_coverage) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modes: {adaptive: {attention_coverage: 97}}", "attention_coverage: Input should be less than 1"),
        ("modes: {adaptive: {attention_budget: 64, prefill_coverage: 0.9}}", "needs an attention_coverage"),
        ("modes: {adaptive: {long_coverage: 0.99}}", "at least as high"),
        ("modes: {adaptive: {long_share: 0.1}}", "export counts long_share itself"),
        ("kep: 0.5", "kep: Extra inputs"),
        ("keep: 1.5", "keep: Input should be less than or equal to 1"),
        ("keep: 0,5", "keep: Input should be a valid number"),
        ("keep: no", "keep: Input should be a valid number"),
        ("keep: 0.5\nkeep: 0.6", "keep is set twice.*line 2"),
        ("router: {steps: 0}", r"router\.steps"),
        ("scales: int4", "scales: Input should be 'float16' or 'int8'"),
        ("modes: {adaptive: {rate: 0.05}}", "modes.adaptive has the rate 0.05. Choose from 0.1 to 1"),
        ("max_prefill_kl: 0.1", "max_prefill_kl: Input should be less than or equal to 0.02"),
        ("bits: 3", "bits: .*choose from 4 to 6"),
        ("bits: null", "bits: Input should be a valid number"),
        (
            "modes: {adaptive: {bits_per_weight: 3, rate: 0.6}}",
            "modes.adaptive needs either a rate, or bits_per_weight",
        ),
        ("tuning: {modes: {adaptive: {bits_per_weight: '3'}}}", "tuning.modes.adaptive needs either"),
        ("modes: 3", "modes: Input should be a valid dictionary"),
        ("tuning: {ladder: 0.5}", "tuning.ladder: Input should be a valid list"),
        ("modes: {turbo: {rate: 0.5, attention_budget: 8, max_added_kl: 1}}", r"modes\.turbo"),
        ("modes: {adaptive: {attention_budget: 100}}", "multiple of 8"),
        ("keep: [", "not valid YAML"),
        ("", "holds no settings"),
    ],
)
def test_a_bad_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(DsaEdgeError, match=message):
        load_recipe(str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize("verb", ["export", "quantize"])
def test_the_help_lists_the_recipes(command, verb):
    assert "One of balanced, compact, keep40, or a YAML file" in " ".join(command(verb, "--help").stdout.split())
