"""A user's files in the bundle's folder keep their modes, links and latest edits, and none returns."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from dsa_edge.bundle.adapters import ADAPTERS
from dsa_edge.bundle.profiles import PROFILES
from dsa_edge.deploy import bundles, system
from dsa_edge.deploy.layout import HOME
from dsa_edge.deploy.service import Client
from tests.support.bundles import resealed
from tests.support.deploying import unpack_wheels
from tests.support.jetson import write
from tests.support.released import BUNDLE_1


@pytest.fixture
def folder(blank):
    return blank.path(f"{HOME}/bundle")


@pytest.fixture
def third(tmp_path):
    return resealed(BUNDLE_1, tmp_path / "third", {"chat_template.jinja": b"x"})


@pytest.fixture
def run(deploy):
    def succeed(*words):
        result = deploy(*words)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return succeed


def save(path, text, when=None):
    """Write as an editor does, by a new file."""
    path.unlink(missing_ok=True)
    path.write_text(text)
    if when:
        os.utime(path, (when, when))


def mode(path):
    return path.lstat().st_mode & 0o7777


def furnish(folder, outside):
    write(folder.resolve(), {"secret": "key", "notes/a.txt": "a", "run.sh": "#!/bin/sh"})
    for name, bits in {"secret": 0o600, "notes": 0o700, "run.sh": 0o755}.items():
        (folder / name).chmod(bits)
    outside.write_text("first")
    links = {"latest": ".", "model": "weights.bin", "gone": "nowhere", "absolute": outside}
    links["relative"] = os.path.relpath(outside, folder.resolve())
    links["notes/own"] = folder.resolve() / "secret"
    for name, text in links.items():
        (folder / name).symlink_to(text)


def assert_furnished(folder, outside):
    assert [mode(folder / name) for name in ("secret", "notes", "run.sh")] == [0o600, 0o700, 0o755]
    assert [(folder / name).readlink().name for name in ("latest", "model", "gone")] == ["", "weights.bin", "nowhere"]
    assert (folder / "absolute").resolve() == (folder / "relative").resolve() == outside
    assert (folder / "notes/own").resolve() == folder.resolve() / "secret"


@pytest.mark.parametrize("made_in", ["the board", "the kit", "a board set up by hand", "another disk"])
def test_modes_and_links_outlast_updates_and_rollbacks(blank, folder, kit, third, run, tmp_path, monkeypatch, made_in):
    outside = tmp_path / "outside.yaml"
    if made_in == "the board":
        run("install", kit)
    elif made_in != "the kit":
        unpack_wheels(shutil.copytree(kit, blank.path(HOME)))
    furnish(kit / "bundle" if made_in == "the kit" else folder, outside)
    with monkeypatch.context() as patch:
        if made_in == "another disk":
            patch.setattr(os, "link", Mock(side_effect=OSError))
        run("install", kit)
    for words in (["update", BUNDLE_1], ["rollback"], ["update", third], ["update", kit]):
        run(*words)
        assert_furnished(folder, outside)
    assert "Still serving" in run("update", kit)
    assert sum("weights.bin" in names for _, _, names in os.walk(blank.path(HOME))) == 2


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_owners_stay_and_a_private_file_from_outside_goes_to_the_service(installed, folder, kit, run, monkeypatch):
    monkeypatch.setattr(system, "user_id", lambda: 990)
    write(kit / "bundle", {"private.yaml": "x", "from a stick": "x"})
    (kit / "bundle/private.yaml").chmod(0o600)
    (kit / "bundle/from a stick").chmod(0o4777)
    (folder / "empty").mkdir()
    save(folder / "mine", "x")
    for name in (".", "empty", "mine"):
        os.chown(folder / name, 1000, 1001)
    run("update", kit)
    owners = {name: (folder / name).stat().st_uid for name in (".", "empty", "mine", "private.yaml", "from a stick")}
    assert owners == {".": 1000, "empty": 1000, "mine": 1000, "private.yaml": 990, "from a stick": 0}
    assert (mode(folder / "private.yaml"), mode(folder / "from a stick")) == (0o600, 0o755)


@pytest.mark.parametrize("brought", [False, True])
def test_an_edit_and_a_deletion_outlast_rollbacks_and_the_same_kit(blank, folder, kit, third, run, brought):
    files = {"rules.yaml": "first", "old/notes.txt": "first"}
    write(kit / "bundle", files if brought else {})
    run("install", kit)
    write(folder.resolve(), {} if brought else files)
    run("update", BUNDLE_1)
    save(folder / "rules.yaml", "edited", when=1)  # on a board whose clock was never set
    shutil.rmtree(folder / "old")
    for words in (["rollback"], ["rollback"], ["update", third], ["update", BUNDLE_1], ["update", kit]):
        run(*words)
        assert (folder / "rules.yaml").read_text() == "edited" and not (folder / "old").exists()
    assert "Still serving" in run("update", kit)


def test_a_deleted_profile_does_not_return_with_its_model(installed, folder, kit, third, run):
    shutil.copy(folder / "profiles/prose.npz", folder / "profiles/site.npz")
    away_and_back = (BUNDLE_1, third, kit)
    for source in away_and_back:
        run("update", source)
    assert PROFILES.names(folder) == ["prose", "site"]
    shutil.rmtree(folder / "profiles")
    for source in away_and_back:
        run("update", source)
    assert not (folder / "profiles").exists()


def test_adapters_follow_every_bundle_of_their_source_and_wait_for_it_to_return(installed, folder, kit, run, tmp_path):
    source = {"model": "tiny", "revision": None, "sha256": "0" * 64}
    first, second = (
        resealed(BUNDLE_1, tmp_path / name, {"chat_template.jinja": name.encode()}, source=source) for name in "ab"
    )
    run("update", first)
    write(folder.resolve(), {"adapters/site.npz": "the board's", "adapters/notes.txt": "mine"})
    write(second, {"adapters/fleet.npz": "the fleet's"})
    run("update", second)
    assert ADAPTERS.names(folder) == ["fleet", "site"]
    (folder / "adapters/fleet.npz").unlink()
    run("rollback")
    run("update", second)
    assert ADAPTERS.names(folder) == ["site"]
    for other in (kit, BUNDLE_1):
        run("update", other)
        assert [path.name for path in (folder / "adapters").iterdir()] == ["notes.txt"]
    run("update", second)
    assert (folder / "adapters/site.npz").read_text() == "the board's"


def test_rollback_undoes_a_policy_that_the_update_brought_unless_it_was_edited_since(installed, folder, kit, run):
    rules = folder / "rules.yaml"
    for text in ("first", "second"):
        save(kit / "bundle/rules.yaml", text, when=1)
        run("update", kit)
    for text in ("first", "second"):
        run("rollback")
        assert rules.read_text() == text
    save(rules, "edited")
    run("rollback")
    assert rules.read_text() == "edited"


@pytest.mark.parametrize(("edited", "winner"), [(100, "the kit's"), (300, "the board's")])
def test_of_two_edits_the_later_wins_and_a_private_file_stays_private(installed, folder, kit, run, edited, winner):
    save(folder / "rules.yaml", "the board's", when=edited)
    (folder / "rules.yaml").chmod(0o640)
    save(kit / "bundle/rules.yaml", "the kit's", when=200)
    run("update", kit)
    assert ((folder / "rules.yaml").read_text(), mode(folder / "rules.yaml")) == (winner, 0o640)


def test_a_file_that_was_made_private_in_the_kit_becomes_so_on_the_board(installed, folder, kit, run):
    save(kit / "bundle/secret", "key")
    run("update", kit)
    (kit / "bundle/secret").chmod(0o600)
    run("update", kit)
    assert mode(folder / "secret") == 0o600


def test_a_file_that_only_its_folder_hid_stays_private_in_the_board_s_open_folder(installed, folder, kit, run):
    (folder / "notes").mkdir()
    (folder / "notes").chmod(0o755)
    write(kit / "bundle", {"notes/key": "secret"})
    (kit / "bundle/notes").chmod(0o700)
    run("update", kit)
    assert (mode(folder / "notes"), mode(folder / "notes/key")) == (0o755, 0o600)
    assert "Still serving" in run("update", kit)


def test_a_script_named_as_the_installer_does_not_make_a_kit_of_a_bundle(installed, folder, third, run):
    write(third, {"install.sh": "mine", "wheels/left.yaml": "mine"})
    run("update", third)
    run("install", "--power", "cap:watts=15")
    assert (folder / "install.sh").read_text() == "mine" and "cap:watts=15" in installed.words


def test_nothing_is_written_through_a_link_or_over_a_folder(installed, folder, kit, run, tmp_path):
    outside = write(tmp_path / "outside", {"a.txt": "mine"})
    (folder / "notes").symlink_to(outside)
    (folder / "a.txt").symlink_to(outside / "a.txt")
    write(folder.resolve(), {"logs/today": "mine"})
    write(kit / "bundle", {"notes/b.txt": "new", "a.txt": "new", "logs": "new"})
    run("update", kit)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a.txt": "mine"}
    assert [(folder / name).read_text() for name in ("a.txt", "logs/today")] == ["new", "mine"]


def test_changes_during_the_trial_reach_the_new_version(installed, folder, run, monkeypatch):
    write(folder.resolve(), {"rules.yaml": "first", "old/notes.txt": "first"})

    def ask(*_, **__):
        save(folder / "rules.yaml", "edited")
        shutil.rmtree(folder / "old")
        write(folder.resolve(), {"new/notes.txt": "new", "profiles/late.npz": ""})
        return "Rome."

    monkeypatch.setattr(Client, "ask", ask)
    run("update", BUNDLE_1)
    assert bundles.user_files(folder) == [Path("new"), Path("new/notes.txt"), Path("rules.yaml")]
    assert (folder / "rules.yaml").read_text() == "edited"


def test_what_is_kept_stays_as_private_as_it_was(installed, folder, third, run):
    write(folder.resolve(), {"notes/secret": "key"})
    (folder / "notes").chmod(0o700)
    (folder / "notes/secret").chmod(0o600)
    run("update", BUNDLE_1)
    shutil.rmtree(folder / "notes")
    run("update", third)
    [secret] = installed.path(HOME).glob("kept/*/notes/secret")
    assert (mode(secret.parent), mode(secret)) == (0o700, 0o600)
