"""`released` holds what the release that wrote format 1 made of a tiny random model."""

import shutil
from pathlib import Path

import dsa_edge
from dsa_edge.backends.check import check_outputs
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.pipeline import export
from tests.support.tiny import TEXT

RELEASED = Path(__file__).parent / "released"


def test_a_bundle_of_format_1_gives_its_stored_outputs_and_takes_a_profile(tmp_path, command):
    folder = shutil.copytree(RELEASED / "bundle-1", tmp_path / "old")
    assert command("profile", "add", folder, "mine", "--text", TEXT).exit_code == 0
    with dsa_edge.load(folder, backend="onnxruntime", profile="mine") as model:
        assert check_outputs(model.backend, open_bundle(folder).expected()).ok
        model.generate("Hi", max_tokens=4)
        assert 0.3 < model.usage.activation_rate < 1


def test_a_quantized_folder_of_format_1_still_exports(tmp_path):
    manifest = export(str(RELEASED / "quantized-1"), tmp_path / "out")
    assert (manifest.format_version, manifest.ladder) == (1, open_bundle(RELEASED / "bundle-1").manifest.ladder)
