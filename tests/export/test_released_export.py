"""What 75da6e0 stored, and programs written against its export.

`released` holds its recipes, and in values.json what it loaded from each.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.export.model.attention import KVCache
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.layer import Layer
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import unpack_layer, unpack_linear, unpack_table
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.pipeline import export
from dsa_edge.export.recipe import Recipe, load_recipe
from dsa_edge.ops.step import ALWAYS, NEVER
from dsa_edge.progress import SILENT

RECIPES, FOLDERS = Path(__file__).parent / "released", Path(__file__).parent.parent / "bundle/released"


@pytest.mark.parametrize("name", ["balanced", "compact", "keep40"])
def test_a_released_recipe_loads_with_the_same_values(name):
    then = json.loads((RECIPES / "values.json").read_text())[name]
    # Only balanced.yaml sets its budgets. The others take the default modes, whose budgets grow with the context.
    shares = {} if name == "balanced" else {"conservative": 0.5, "adaptive": 0.25, "aggressive": 0.125}
    modes = then["modes"] | {mode: then["modes"][mode] | {"attention_share": share} for mode, share in shares.items()}
    assert load_recipe(str(RECIPES / f"{name}.yaml")).model_dump(include=set(then)) == then | {"modes": modes}
    assert Recipe.model_validate(then).scales == "float16"


@pytest.mark.parametrize(("version", "options"), [(1, False), (2, True)])
def test_a_released_quantized_folder_exports_with_its_tensors_unchanged(tmp_path, version, options):
    folder = FOLDERS / f"quantized-{version}"
    assert json.loads((folder / "quantized.json").read_text())["format_version"] == version
    shape, bundle = export(str(folder), tmp_path / "out").architecture, open_bundle(tmp_path / "out")
    assert (shape.head_norms, shape.bypass) == (options, options)
    stored = load_file(folder / "quantized.safetensors")
    del stored["calibration.windows"]
    assert set(stored) == {name for name in shape.tensors() if ".router." not in name}
    for name, array in stored.items():
        np.testing.assert_array_equal(bundle.graph.weights[name], array, name, strict=True)
    assert check_outputs(OrtBackend(bundle.graph, shape, 64, exact=True), bundle.expected()).ok


def test_the_released_arguments_still_work_with_an_architecture_of_sizes_alone():
    tensors, tokens = load_file(FOLDERS / "quantized-2/quantized.safetensors"), torch.arange(9)[None]
    shape = Architecture(**json.loads((FOLDERS / "quantized-2/quantized.json").read_text())["architecture"])
    dense, skipping = Gate(0.0), Gate(0.0, None, (ALWAYS, NEVER))
    Simulation(tensors, shape, SILENT).run(tokens, [dense, skipping], "")
    assert (dense.rate, skipping.rate, skipping.bypassed) == (1, 0.75, {0: 1, 1: 0})

    def by_hand(index):
        linears = {name: unpack_linear(tensors, f"layers.{index}.{name}") for name in shape.projections(index)}
        projections = {name: Linear(linear.weight, linear.mean, linear.bias) for name, linear in linears.items()}
        norms = {name: torch.tensor(tensors[f"layers.{index}.{name}.norm"]) for name in ("qkv", "gate_up")}
        layer = Layer(shape, torch.tensor(tensors["rope.frequencies"]), norms, projections)
        layer.head_norms = unpack_layer(tensors, shape, index).head_norms
        return replace(layer, projections=layer.projections | {"out": replace(projections["out"])})

    table, seen = unpack_table(tensors, "embedding"), {}
    network = Network(shape, table, [by_hand(0), by_hand(1)], torch.tensor(tensors["head.norm"]), table)
    hidden = network.embedding[tokens]
    for layer in network.layers:
        hidden = layer(hidden, lambda name, x: seen.update({name: x}) or x, KVCache(*torch.empty(2, 1, 1, 9, 16)))
    torch.testing.assert_close(hidden, dense.hidden[0])
    assert list(seen) == ["qkv", "out", "gate_up", "down"]
