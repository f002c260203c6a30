import json
from pathlib import Path

import numpy as np
import pytest
import torch

from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.export.model.blocks.mlp import bypass_cost
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.pipeline import export
from dsa_edge.export.sparsity.bypass import fit_gate
from dsa_edge.progress import SILENT
from tests.support.tiny import TEXT


@pytest.fixture
def exported(checkpoint, quick_recipe, tmp_path):
    def run(bypass):
        (tmp_path / "r.yaml").write_text(f"{Path(quick_recipe).read_text()}bypass: {bypass}\n")
        return export(str(checkpoint), tmp_path / "out", str(tmp_path / "r.yaml"))

    return run


def test_a_gate_learns_a_cost_that_depends_on_its_input():
    random = torch.Generator().manual_seed(0)
    inputs = 3 + 2 * torch.randn(3000, 64, generator=random)
    costs = (inputs[:, 0] - 3).abs() / 2 - 20
    gate = fit_gate(inputs[:2000], costs[:2000], 8, 300, random)
    assert (bypass_cost(gate, inputs[2000:]) - costs[2000:]).std() < 0.4 * costs.std()


def test_a_bundle_that_bypasses_counts_the_rates_that_export_measured(bypassing, command):
    manifest = bypassing.manifest
    backend = OrtBackend(bypassing.graph, 64, exact=True)
    assert check_outputs(backend, bypassing.expected()).ok and manifest.sparsity("dense").cutoffs == ()
    windows = text_windows(bypassing, TEXT, 64, 12)
    for rung in manifest.bypass.ladder:
        sparsity = manifest.sparsity(rate=rung.rate)
        rates = np.array([score(backend, window, 1, sparsity)[1][1:] for window in windows.tolist()])
        gate = Gate(sparsity.threshold, cutoffs=sparsity.cutoffs)
        Simulation(bypassing.graph.weights, manifest.architecture, SILENT).run(torch.tensor(windows), [gate], "")
        assert rates.mean() == pytest.approx(gate.rate, abs=0.002) and sum(gate.bypassed.values()) > 0.05
        assert rates.min() < np.median(rates) - 0.1
    assert manifest.sparsity(rate=0.8).cutoffs and not manifest.sparsity(rate=0.9).cutoffs
    assert json.loads(command("inspect", bypassing.path, "--json").stdout)["format_version"] == 4
    assert "Blocks skipped" in command("inspect", bypassing.path).stdout


def test_a_recipe_forces_blocks(exported):
    manifest = exported("{use: always, steps: 1, keep: [0], skip: [1]}")
    assert manifest.sparsity(rate=0.62).cutoffs == (-1e38, 1e38) and manifest.bypass.ladder[0].share == pytest.approx(
        0.5
    )


def test_gates_that_win_nowhere_are_left_out(exported, tmp_path):
    manifest = exported("{use: winning, steps: 40, shares: [0.5]}")
    assert manifest.bypass is None and not any(block.bypass for block in manifest.architecture.blocks_of(Mlp))
    assert not any("bypass" in name for name in open_bundle(tmp_path / "out").graph.weights)


@pytest.mark.parametrize(
    ("bypass", "cause"),
    [
        ("{use: always, keep: [2]}", "names block 2"),
        ("{use: always, skip: [0, 1]}", "leave a rate of"),
        ("{use: winning, skip: [0]}", "use: always"),
        ("{use: always, keep: [0], skip: [0]}", "both kept and skipped"),
    ],
)
def test_bad_blocks_are_refused(exported, bypass, cause):
    with pytest.raises(DsaEdgeError, match=cause):
        exported(bypass)
