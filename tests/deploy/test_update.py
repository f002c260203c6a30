import json
import os
import random
import shutil
from pathlib import Path

import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.deploy import system
from dsa_edge.deploy.bundles import identify
from dsa_edge.deploy.layout import HOME, Host
from dsa_edge.deploy.service import UNSETTLED
from tests.support.bundles import resealed
from tests.support.deploying import TRIAL_UNIT, Board, make_kit, unpack_wheels
from tests.support.jetson import write
from tests.support.released import BUNDLE_1

OTHER = identify(BUNDLE_1)


def folders(board):
    return {kind: [number for number, _ in board.layout.numbered(kind)] for kind in ("versions", "software", "bundles")}


def test_a_model_alone_keeps_the_software_and_rollback_toggles(installed, deploy):
    first = installed.running
    assert "no earlier version" in deploy("rollback").stderr
    assert deploy("update", BUNDLE_1).exit_code == 0 and installed.running == ("1.0", OTHER) == installed.boot()
    status = json.loads(deploy("status", "--json").stdout)
    assert [status[key]["bundle_id"] for key in ("current", "serving", "previous")] == [OTHER, OTHER, first[1]]
    assert deploy("rollback").exit_code == 0 and installed.running == first == installed.boot()
    assert deploy("rollback").exit_code == 0 and installed.running == ("1.0", OTHER)
    assert folders(installed) == {"versions": [3, 4], "software": [1], "bundles": [3, 4]}


def test_the_same_again_restarts_nothing_and_keeps_the_way_back_unless_it_mends_damage(installed, next_kit, deploy):
    deploy("update", next_kit)
    installed.calls.clear()
    for words in (["update", next_kit], ["update", BUNDLE_1], ["install", next_kit]):
        assert json.loads(deploy(*words, "--json").stdout)["changed"] is False
    assert ("systemctl", "stop", "dsa-edge.service") not in installed.calls
    assert installed.layout.previous().software_version == "1.0"
    installed.path(f"{HOME}/bundle/weights.bin").write_bytes(b"rot")
    assert deploy("update", BUNDLE_1).exit_code == 0 and installed.boot() == ("2.0", OTHER)
    assert "weights.bin has 3 bytes" in deploy("rollback").stderr
    assert deploy("update", next_kit, "--reinstall").exit_code == 0 and folders(installed)["software"] == [2, 4]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("bundle/weights.bin", lambda data: data[:-1] + b"?", "weights.bin was altered"),
        ("bundle/manifest.json", lambda data: data[:99], "manifest.json is cut"),
        ("wheels/*.whl", lambda data: data[:-30], "any.whl is damaged"),
        ("wheels/*.whl", lambda data: data.replace(b"new rules", b"old rules"), "fails its checksum"),
        ("wheels/*.whl", None, "lacks its dsa_edge wheel"),
        ("requirements.txt", lambda data: data + b"numpy==1.26.4\r\n", "lacks the wheel of numpy==1.26.4"),
        ("requirements.txt", lambda data: b"", "does not name dsa-edge"),
        ("target", None, "lacks target"),
    ],
)
def test_a_damaged_kit_is_refused_before_anything_runs(installed, next_kit, deploy, name, damage, message):
    [path] = next_kit.glob(name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    for options in ([], ["--dry-run"]):
        result = deploy("update", next_kit, *options)
        assert result.exit_code == 1 and message in result.stderr and installed.calls == []


def test_a_dry_run_refuses_a_kit_for_another_jetpack(installed, next_kit, deploy, monkeypatch):
    write(installed.root, {"usr/bin/python3": ""})
    monkeypatch.delenv("PYTHON", raising=False)
    monkeypatch.setattr(Host, "run", lambda *_: "3.12 aarch64\n")
    result = deploy("update", next_kit, "--dry-run")
    assert result.exit_code == 1 and "is for Python 3.10 aarch64" in result.stderr


@pytest.mark.parametrize("kind", ["other weights", "not finite", "in a kit"])
def test_wrong_weights_fail_the_trial_though_they_answer(installed, next_kit, deploy, tmp_path, kind):
    old = installed.running
    weights = bytearray((BUNDLE_1 / "weights.bin").read_bytes())
    if kind == "not finite":
        weights[:] = b"\xff" * len(weights)
    else:
        for name, array in open_bundle(BUNDLE_1).graph.weights.items():
            if name.endswith(".codes") and (at := weights.find(array.tobytes())) >= 0:
                weights[at : at + array.nbytes] = random.Random(at).randbytes(array.nbytes)
    source = wrong = resealed(BUNDLE_1, tmp_path / "wrong", {"weights.bin": weights})
    if kind == "in a kit":
        source = make_kit(tmp_path / "wrong kit", wrong, "0.1.0")
    result = deploy("update", source)
    assert result.exit_code == 1 and "from the stored outputs" in result.stderr and installed.running == old


def test_check_passes_a_sound_bundle_and_prints_its_figures(deploy):
    result = deploy("check", BUNDLE_1, "--backend", "onnxruntime")
    assert result.exit_code == 0 and result.stdout.startswith("KL 0.00")


def test_what_was_read_or_copied_leaves_the_page_cache_before_each_start(installed, next_kit, deploy, monkeypatch):
    def advise(descriptor, start, length, advice):
        if (start, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED):
            installed.calls.append(("evict", str(Path(f"/proc/self/fd/{descriptor}").readlink())))

    def evicted(first, last):
        return {call[1] for call in installed.calls[first:last] if call[0] == "evict"}

    monkeypatch.setattr(os, "posix_fadvise", advise)
    given = {str(path) for path in (next_kit / "bundle/weights.bin", *next_kit.glob("wheels/*"))}
    assert deploy("update", next_kit, "--dry-run").exit_code == 0 and given <= evicted(0, None)
    installed.calls.clear()
    assert deploy("update", next_kit).exit_code == 0
    version = installed.layout.current()
    flush, check, start = (
        next(at for at, call in enumerate(installed.calls) if word in call) for word in ("sync", "check", "start")
    )
    copied = {str(path) for path in (*version.bundle.iterdir(), *version.software.rglob("*")) if path.is_file()}
    assert given | copied <= evicted(flush, check)
    assert str(version.bundle / "weights.bin") in evicted(check, start)


def test_what_the_software_cannot_use_is_refused_with_the_old_still_running(installed, kit, deploy, tmp_path):
    newer, stale = resealed(BUNDLE_1, tmp_path / "newer", {}, 99), shutil.copytree(BUNDLE_1, tmp_path / "stale")
    write(stale, {"profiles/cut.npz": "PK"})
    for folder, message in (
        (newer, f"{newer} has format version 99"),
        (stale, "cut is damaged"),
        (tmp_path, "neither"),
    ):
        for options in ([], ["--dry-run"]):
            result = deploy("update", folder, *options)
            assert result.exit_code == 1 and message in result.stderr
    assert "systemctl" not in [call[0] for call in installed.calls] and folders(installed)["bundles"] == [1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crashes", "did not start"),
        ("hangs", "did not answer"),
        ("says nothing", "answer was empty"),
        ("has no GPU", "fell back to onnxruntime"),
        ("runs another bundle", "serves the bundle 000"),
        ("is interrupted", "Aborted"),
        (None, "does not hold 'Paris'"),
    ],
)
def test_a_version_that_fails_its_trial_leaves_the_board_as_it_was(installed, next_kit, deploy, fault, message):
    old, files = installed.running, {name: installed.path(name).read_bytes() for name in system.SHIPPED_AS}
    installed.faults["2.0"] = fault
    result = deploy("update", next_kit, "--expect", "ROME" if fault else "Paris")
    assert result.exit_code == 1 and message in result.stderr and installed.running == old
    assert files == {name: installed.path(name).read_bytes() for name in files}
    assert folders(installed) == {"versions": [1], "software": [1], "bundles": [1]} and deploy("status").exit_code == 0


def test_the_exit_status_tells_when_the_old_version_does_not_answer_either(installed, next_kit, deploy):
    installed.faults |= {"1.0": "hangs", "2.0": "hangs"}
    result = deploy("update", next_kit)
    assert result.exit_code == 3 and "but that is not serving" in result.stderr
    installed.running = None
    assert (deploy("status").exit_code, "inactive" in deploy("status").stdout) == (3, True)


def test_profiles_follow_their_model_and_policies_follow_every_model(installed, kit, next_kit, deploy, tmp_path):
    folder, profile = installed.path(f"{HOME}/bundle"), (kit / "bundle/profiles/prose.npz").read_bytes()
    (folder / "profiles/site.npz").write_bytes(profile)
    write(installed.layout.current().bundle, {"rules.yaml": "mine", "model.engine": "built"})
    deploy("update", kit, "--reinstall")
    assert (folder / "profiles/site.npz").read_bytes() == profile and (folder / "model.engine").exists()
    for model in (BUNDLE_1, resealed(BUNDLE_1, tmp_path / "third", {"chat_template.jinja": b"x"})):
        assert deploy("update", model).exit_code == 0 and (folder / "rules.yaml").read_text() == "mine"
        assert not (folder / "profiles").exists() and not (folder / "model.engine").exists()
    [kept] = json.loads(deploy("status", "--json").stdout)["kept"]
    assert sorted(name for _, _, names in os.walk(kept) for name in names) == ["prose.npz", "site.npz"]
    assert deploy("update", kit).exit_code == 0 and (folder / "profiles/site.npz").read_bytes() == profile


def test_a_file_that_an_update_replaces_is_kept(installed, kit, deploy):
    write(installed.layout.current().bundle, {"rules.yaml": "the board's"})
    for text in ("second", "third"):
        assert deploy("update", write(kit / "bundle", {"rules.yaml": text})).exit_code == 0
    assert [path.read_text() for path in installed.path(HOME).glob("kept/*/*")] == ["the board's"]
    assert installed.path(f"{HOME}/bundle/rules.yaml").read_text() == "third"


@pytest.mark.parametrize("verb", ["update", "rollback", "take-over"])
def test_a_stop_before_any_change_leaves_one_whole_version(blank, kit, next_kit, deploy, verb, tmp_path, monkeypatch):
    """The board is copied before each rename, link and deletion. Each copy must boot, and take the next update."""
    if verb == "take-over":
        unpack_wheels(shutil.copytree(kit, blank.path(HOME)))
        write(blank.root, {system.UNIT: "ExecStart=mine"})
    else:
        deploy("install", kit)
    write(blank.path(f"{HOME}/bundle").resolve(), {"rules.yaml": "mine"})
    if verb != "take-over":
        deploy("update", next_kit if verb == "rollback" else BUNDLE_1)
    before, copies = blank.boot(), []

    def copying(real):
        def call(*words, **options):
            if not options.get("dir_fd") or str(words[0]).endswith((".json", ".yaml")):
                with monkeypatch.context() as plain:
                    plain.setattr(os, "symlink", symlink)
                    copies.append(shutil.copytree(blank.root, tmp_path / str(len(copies)), symlinks=True))
            return real(*words, **options)

        return call

    with monkeypatch.context() as patch:
        symlink = os.symlink
        for name in ("rename", "replace", "symlink", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        words = {"update": ["update", next_kit], "rollback": ["rollback"], "take-over": ["install", next_kit]}[verb]
        assert deploy(*words).exit_code == 0
    after, booted = blank.running, set()
    for copy in copies:
        board = Board(copy).connect(monkeypatch)
        booted.add(board.boot())
        assert deploy("install", kit).exit_code == 0 and board.boot() == ("1.0", identify(kit / "bundle"))
        assert board.path(f"{HOME}/bundle/rules.yaml").read_text() == "mine"
        assert board.path(f"{HOME}/bundle/profiles/prose.npz").exists() and len(folders(board)["bundles"]) <= 2
    assert booted == {before, after} and before != after


def test_the_next_command_ends_a_trial_that_was_left_behind(installed, deploy):
    old = installed.running
    write(installed.root, {TRIAL_UNIT: "ExecStart=x", UNSETTLED: ""})
    installed.running = "9.0", "f" * 12
    assert "under way" in deploy("status").stdout
    deploy("rollback")
    assert installed.running == old and not installed.path(TRIAL_UNIT).exists()
