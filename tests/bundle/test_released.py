"""`released` holds what earlier releases made of tiny random models.

75da6e0 wrote formats 1 and 2. `bundle-2` has bypass gates, a pooled router and norms on its heads. `outputs.npz` has
that release's exact logits, each followed by the counted rate, for the tokens at positions 47 down to 40 of
expected.json.

bc95f04 wrote format 3, and `outputs-3.npz` by tests/support/stored_outputs.py.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import dsa_edge
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.running import prefill
from dsa_edge.bundle.profiles import read_profile
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.pipeline import export
from dsa_edge.ops.graph import load_weights
from dsa_edge.ops.step import Sparsity
from tests.support.operators import assert_close
from tests.support.rows import decode
from tests.support.stored_outputs import FRAME, answer_tokens, backend_outputs, draft_tokens
from tests.support.tiny import TEXT

RELEASED = Path(__file__).parent / "released"
each_bundle = pytest.mark.parametrize("name", ["bundle-1", "bundle-1-untied", "bundle-2"])
each_of_format_3 = pytest.mark.parametrize("name", ["bundle-3-tuned", "bundle-3-sliding", "bundle-3-images"])


def assert_as_stored(outputs, stored, name, backend):
    for case, got in outputs.items():
        expected = stored[f"{name}.{case}"]
        if backend.name == "onnxruntime":
            assert_close(got, expected, 1e-5)
        elif case == "dense":
            assert_close(got, expected, 5e-3)
        else:  # FP16 flips a gate or a tile in some rows, so the error is held against what sparsity itself changes
            error, effect = (np.square(x - expected)[:, :-1].sum(axis=1) for x in (got, stored[f"{name}.dense"]))
            assert np.median(error / effect) < 1e-3 and error.sum() < 0.1 * effect.sum(), case
        assert got[:, -1].mean() == pytest.approx(expected[:, -1].mean(), abs=0.005)


@each_bundle
def test_a_released_bundle_and_its_profile_give_their_stored_outputs(name, start_backend):
    bundle, stored = open_bundle(RELEASED / name), np.load(RELEASED / "outputs.npz")
    backend, tokens = start_backend(bundle.graph, 64), bundle.expected().tokens
    cases = {"dense": Sparsity(), "routed": Sparsity(0, 8), "gated": bundle.manifest.sparsity(rate=0.62)}
    if name != "bundle-1":
        cases["profile"] = bundle.manifest.sparsity(rate=0.62, profile=read_profile(bundle, "prose")[1])
    prefill(backend, tokens[:48], 0)
    steps = [[np.append(*decode(backend, tokens[at], at, s)) for s in cases.values()] for at in range(47, 39, -1)]
    assert_as_stored(dict(zip(cases, np.swapaxes(steps, 0, 1), strict=True)), stored, name, backend)
    assert check_outputs(backend, bundle.expected()).ok


@each_of_format_3
def test_a_released_bundle_of_format_3_gives_its_stored_outputs(name, start_backend):
    bundle, stored = open_bundle(RELEASED / name), np.load(RELEASED / "outputs-3.npz")
    backend = start_backend(bundle.graph, 128)
    outputs = backend_outputs(bundle, backend)
    assert ("profile" in outputs) == (name == "bundle-3-tuned")
    assert_as_stored(outputs, stored, name, backend)
    if f"{name}.draft" in stored:
        assert list(draft_tokens(backend)) == stored[f"{name}.draft"].tolist()
    if f"{name}.features" in stored:
        limit = 1e-5 if backend.name == "onnxruntime" else 5e-3
        assert_close(backend.encode(FRAME[:48, :48]), stored[f"{name}.features"], limit)
    assert check_outputs(backend, bundle.expected()).ok


@each_of_format_3
def test_a_released_bundle_of_format_3_gives_its_stored_answer(name):
    stored = np.load(RELEASED / "outputs-3.npz")
    assert answer_tokens(open_bundle(RELEASED / name)) == stored[f"{name}.answer"].tolist()


def test_a_quantized_folder_of_format_3_exports_with_its_tensors_unchanged(tmp_path):
    folder = RELEASED / "quantized-3"
    manifest = export(str(folder), tmp_path / "out")
    weights, stored = open_bundle(tmp_path / "out").graph.weights, load_file(folder / "quantized.safetensors")
    del stored["calibration.windows"]
    assert all(weights[name].tobytes() == array.tobytes() for name, array in stored.items())
    assert (manifest.sampling.temperature, manifest.sampling.top_p) == (0.6, 0.9)


@each_bundle
def test_lifting_changes_no_weight_and_no_file(name, tmp_path):
    folder = shutil.copytree(RELEASED / name, tmp_path / "old")
    bundle, old = open_bundle(folder), load_weights(folder)[0]
    assert bundle.manifest.format_version == int(name[7])
    assert old.keys() - bundle.graph.weights.keys() <= {"attention.no_head_norms"}
    assert all(old[key].tobytes() == array.tobytes() for key, array in bundle.graph.weights.items())
    assert all(path.read_bytes() == (RELEASED / name / path.name).read_bytes() for path in folder.glob("*.*"))


@each_bundle
def test_an_older_bundle_reads_its_budget_whole_and_covers_a_longer_context(name):
    sparsity = open_bundle(RELEASED / name).manifest.sparsity()
    assert [sparsity.budget_at(position) for position in (100, 8191, 32767)] == [2048, 2048, 8192]
    assert sparsity.attention_coverage in (0.99, 0.995) and not sparsity.prefill_coverage


def test_a_bundle_of_format_1_takes_a_new_profile(tmp_path, command):
    folder = shutil.copytree(RELEASED / "bundle-1", tmp_path / "old")
    assert command("profile", "add", folder, "mine", "--text", TEXT).exit_code == 0
    with dsa_edge.load(folder, backend="onnxruntime", profile="mine") as model:
        assert check_outputs(model.backend, open_bundle(folder).expected()).ok
        model.generate("Hi", max_tokens=4)
        assert 0.3 < model.usage.activation_rate < 1


def test_a_quantized_folder_of_format_1_still_exports(tmp_path):
    manifest = export(str(RELEASED / "quantized-1"), tmp_path / "out")
    assert (manifest.format_version, manifest.ladder) == (4, open_bundle(RELEASED / "bundle-1").manifest.ladder)
    assert manifest.sparsity().budget_at(32767) == 8192
