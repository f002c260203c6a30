import errno
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from dsa_edge import files
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.bundle.profiles import read_profile
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.drift import Drift, DriftLimits
from tests.support.released import copy_bundle, save_plain_profile
from tests.support.tiny import TEXT


def numbers(path, seed):
    draw = random.Random(seed)
    path.write_text("".join(f"{draw.randint(0, 999)},{draw.randint(0, 99)}\n" for _ in range(700)))
    return path


@pytest.fixture(scope="module")
def profiled(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    opened = open_bundle(shutil.copytree(bundle.path, folder / "bundle"))
    add_profile(opened, "csv", numbers(folder / "a.csv", 0))
    held_out = text_windows(opened, numbers(folder / "b.csv", 1), 512, 4).tolist()
    return (
        opened,
        read_profile(opened, "csv")[1],
        OrtBackend(opened.graph, 512, True),
        held_out,
    )


def test_a_profile_gives_each_rung_its_rate_and_a_smaller_error(profiled):
    bundle, profile, backend, windows = profiled
    dense = score(backend, windows[0], 1, Sparsity())[0]
    np.testing.assert_allclose(score(backend, windows[0], 1, Sparsity(profile=profile))[0], dense, atol=1e-3)
    for rung in bundle.manifest.ladder[1:]:
        runs = [score(backend, w, 1, bundle.manifest.sparsity(rate=rung.rate, profile=profile)) for w in windows]
        assert np.mean([rates[1:] for _, rates in runs]) == pytest.approx(rung.rate, abs=0.01)
        without, rates = score(backend, windows[0], 1, bundle.manifest.sparsity(rate=rung.rate))
        assert rates[1:].mean() > rung.rate and np.abs(runs[0][0] - dense).mean() < np.abs(without - dense).mean()


def test_drift_fires_on_other_text_and_clears_but_not_on_a_profile_s_own(profiled, caplog):
    bundle, profile, backend, windows = profiled

    def after(drift, windows, profile=None):
        for window in windows:
            states, rates = score(backend, window, 1, bundle.manifest.sparsity(rate=0.74, profile=profile))
            for state, rate in zip(states[1:], rates[1:], strict=True):
                drift.observe(state, rate, 0.74)
        return drift.drifting

    drift, prose = Drift(bundle, profile, DriftLimits()), text_windows(bundle, TEXT, 512, 4).tolist()
    assert not after(drift, windows, profile) and not after(drift, prose[:1], profile) and not caplog.text
    assert after(drift, prose[1:], profile) and "has drifted from what the profile csv" in caplog.text
    assert after(drift, windows[:1], profile) and not after(drift, windows[1:], profile)
    assert after(Drift(bundle, None, DriftLimits()), windows)


def test_add_list_and_remove(bundle_copy, command, tmp_path):
    text, before = numbers(tmp_path / "a.csv", 0), {path.name: path.read_bytes() for path in bundle_copy.iterdir()}
    code = "import sys; sys.modules['torch'] = None; from dsa_edge.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "profile", "add", bundle_copy, "csv", "--text", text], check=True)
    assert "--replace" in command("profile", "add", bundle_copy, "csv", "--text", text).stderr
    [listed] = json.loads(command("profile", "list", bundle_copy, "--json").stdout)["profiles"]
    assert (listed["name"], listed["text"], listed["tokens"]) == ("csv", "a.csv", 4096)
    runs = [
        command("run", bundle_copy, "1,2", "--json", "--max-tokens", 9, *more) for more in ([], ["--profile", "csv"])
    ]
    assert len({json.loads(run.stdout)["activation_rate"] for run in runs}) == 2
    assert command("profile", "remove", bundle_copy, "csv").exit_code == 0
    assert before == {path.name: path.read_bytes() for path in bundle_copy.iterdir()}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["add", "../up", "--text", TEXT], "cannot name a profile"),
        (["add", "short", "--text", "LICENSE-absent"], "Cannot read"),
        (["add", "short", "--text", ".gitignore"], "a profile needs 1,024"),
        (["remove", "absent"], "has no profile 'absent'"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(bundle_copy, command, words, cause):
    assert cause in command("profile", words[0], bundle_copy, *words[1:]).stderr
    assert not (bundle_copy / "profiles").exists()


def test_a_damaged_or_foreign_profile_is_refused_and_an_export_does_not_lose_one(
    profiled, bundle_copy, checkpoint, command
):
    data = (profiled[0].path / "profiles/csv.npz").read_bytes()
    (bundle_copy / "profiles").mkdir()
    for damaged in (b"", data[:900], data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]):
        (bundle_copy / "profiles/csv.npz").write_bytes(damaged)
        assert "csv is damaged" in command("run", bundle_copy, "Hi", "--profile", "csv").stderr
    assert "holds profiles" in command("export", checkpoint, "-o", bundle_copy).stderr
    other = shutil.copytree("tests/bundle/released/bundle-1", bundle_copy.parent / "other")
    shutil.copytree(profiled[0].path / "profiles", other / "profiles")
    assert "for another bundle" in command("profile", "list", other).stderr


def test_an_interrupted_add_leaves_nothing_in_an_export_s_way(tmp_path, monkeypatch, command):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bundle = copy_bundle(tmp_path / "bundle")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files, "sync", full)
        save_plain_profile(bundle, "mine")
    assert not (bundle.path / "profiles").exists()
    for left in ("profiles", "profiles/.partial-killed", ".partial-killed"):  # by a kill or a power cut
        (bundle.path / left).mkdir()
        BUNDLE.check_replaceable(bundle.path)
    save_plain_profile(bundle, "mine")
    assert [path.name for path in (bundle.path / "profiles").iterdir()] == ["mine.npz"]
    (bundle.path / "profiles/.partial-killed").mkdir()
    assert command("profile", "remove", bundle.path, "mine").exit_code == 0
    assert not (bundle.path / "profiles").exists()


@pytest.mark.parametrize(
    ("changes", "renamed", "cause"),
    [
        ({"bundle": "0" * 64}, "old", "old was made for another bundle"),
        ({"thresholds": {1: 0, 0.33: 1}}, "old", "old was made for another ladder"),
        ({"version": 99}, "old", "old has format version 99"),
        ({}, "old (1)", "'old (1)' cannot name a profile"),
    ],
)
def test_inspect_list_and_serve_all_refuse_a_stale_profile(tmp_path, command, changes, renamed, cause):
    bundle = copy_bundle(tmp_path / "bundle", "good")
    assert command("inspect", bundle.path).exit_code == 0
    save_plain_profile(bundle, "old", **changes)
    (bundle.path / "profiles/old.npz").rename(bundle.path / f"profiles/{renamed}.npz")
    lines = (["inspect"], ["inspect", "--json"], ["profile", "list"], ["serve", "--port", 0])
    table, report, listed, _ = results = [command(*words, bundle.path) for words in lines]
    assert all(result.exit_code == 1 and cause in result.stderr for result in results)
    assert f"good, {renamed} (unusable)" in table.stdout and "good" in listed.stdout
    assert list(json.loads(report.stdout)["profile_faults"]) == [renamed]
