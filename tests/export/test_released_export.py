"""What 75da6e0 stored.

`released` holds its recipes, and in values.json what it loaded from each.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.pipeline import export
from dsa_edge.export.recipe import Recipe, load_recipe

RECIPES, FOLDERS = Path(__file__).parent / "released", Path(__file__).parent.parent / "bundle/released"


@pytest.mark.parametrize("name", ["balanced", "compact", "keep40"])
def test_a_released_recipe_loads_with_the_same_values(name):
    then = json.loads((RECIPES / "values.json").read_text())[name]
    # Only balanced.yaml sets its budgets. The others take the default modes' attention.
    attention = {
        "conservative": {"attention_share": 0.5, "attention_coverage": 0.99},
        "adaptive": {"attention_share": 0.25, "attention_coverage": 0.98, "prefill_coverage": 0.9},
        "aggressive": {"attention_share": 0.125, "attention_coverage": 0.9, "prefill_coverage": 0.9},
    }
    for mode, least in zip(attention.values(), (0.95, 0.85, 0.8), strict=True):
        mode["long_coverage"] = least
    added = {} if name == "balanced" else attention
    modes = then["modes"] | {mode: then["modes"][mode] | keys for mode, keys in added.items()}
    expected = then | {"modes": modes}
    if name != "balanced":  # and they take the default rates
        default = load_recipe()
        expected["ladder"] = default.ladder
        expected["modes"] = {mode: modes[mode] | {"rate": default.modes[mode].rate} for mode in modes}
    assert load_recipe(str(RECIPES / f"{name}.yaml")).model_dump(include=set(then)) == expected
    assert Recipe.model_validate(then).scales == "float16"


@pytest.mark.parametrize(("version", "options"), [(1, False), (2, True)])
def test_a_released_quantized_folder_exports_with_its_tensors_unchanged(tmp_path, version, options):
    folder = FOLDERS / f"quantized-{version}"
    assert json.loads((folder / "quantized.json").read_text())["format_version"] == version
    architecture, bundle = export(str(folder), tmp_path / "out").architecture, open_bundle(tmp_path / "out")
    attention, mlp = architecture.layer(0)
    assert (attention.head_norms, mlp.bypass) == (options, options)
    stored = load_file(folder / "quantized.safetensors")
    del stored["calibration.windows"]
    assert set(stored) == {name for name in architecture.tensors() if ".router." not in name}
    for name, array in stored.items():
        np.testing.assert_array_equal(bundle.graph.weights[name], array, name, strict=True)
    assert check_outputs(OrtBackend(bundle.graph, 64, exact=True), bundle.expected()).ok


@pytest.mark.parametrize("name", ["balanced", "own", None])
def test_a_released_quantized_folder_keeps_its_format_and_its_rates_under_todays_recipes(tmp_path, name):
    folder = FOLDERS / "quantized-3"
    then = json.loads((folder / "quantized.json").read_text())["recipe"]
    settled = {key: then[key] for key in ("calibration", "recovery_steps", "router", "cache", "pictures")}
    (tmp_path / "own.yaml").write_text(json.dumps(settled | {"modes": {"adaptive": {"attention_budget": 64}}}))
    if name == "balanced":  # whose calibration is not this folder's. Nothing else differs
        with pytest.raises(DsaEdgeError, match=r"already quantized with (?!.*(bits|ladder|head))"):
            export(str(folder), tmp_path / "out", name)
        return
    manifest = export(str(folder), tmp_path / "out", name and str(tmp_path / "own.yaml"), bits=4)
    todays = {"draft_vocabulary": 24576} if name else {}  # which is no rate
    assert not manifest.architecture.graded and manifest.recipe["tuning"] == then["tuning"] | todays
    assert [mode.rate for mode in manifest.modes.values()] == [1, *(mode["rate"] for mode in then["modes"].values())]
    with pytest.raises(DsaEdgeError, match="already quantized with bits 4"):
        export(str(folder), tmp_path / "out", bits=5)
