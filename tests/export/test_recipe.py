import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.export.recipe import load_recipe


def test_the_default_recipe_prunes_nothing():
    recipe = load_recipe()
    assert (recipe.name, recipe.keep, recipe.modes["adaptive"].rate) == ("balanced", 1, 0.74)


def test_the_pruning_recipes():
    compact, smallest = load_recipe("compact"), load_recipe("keep40")
    assert (compact.keep, compact.router.kind, smallest.keep, smallest.router.kind) == (0.9, "projected", 0.4, "pooled")


def test_a_file_changes_only_what_it_lists_and_the_option_wins(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("keep: 0.5\nmodes:\n  adaptive: {attention_budget: 64}\n", "utf-8-sig", newline="\r\n")
    recipe = load_recipe(str(path))
    assert (recipe.name, recipe.keep, recipe.router) == ("mine", 0.5, load_recipe().router)
    assert recipe.modes["adaptive"].model_dump() == {"rate": 0.74, "attention_budget": 64, "max_added_kl": 0.1}
    assert [recipe.modes[name].budget_at(32767) for name in ("adaptive", "aggressive")] == [64, 4096]
    assert load_recipe(str(path), keep=0.9).keep == 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kep: 0.5", "kep: Extra inputs"),
        ("keep: 1.5", "keep: Input should be less than or equal to 1"),
        ("keep: 0,5", "keep: Input should be a valid number"),
        ("keep: no", "keep: Input should be a valid number"),
        ("keep: 0.5\nkeep: 0.6", "keep is set twice.*line 2"),
        ("router: {steps: 0}", r"router\.steps"),
        ("scales: int4", "scales: Input should be 'float16' or 'int8'"),
        ("ladder: [0.9]", "not on the ladder"),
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
