"""`released` holds what commit bc95f04, which is release 0.1.0, wrote. Nothing in it may be written again.

board.tar.xz is a board after an install and two updates of the model. Between those, a user added the profile `site`
and the policy rules.yaml. status.json is what that release said of it. kit.tar.xz is a kit for JetPack 6 without its
bundle. Its wheels are empty, but for the service's files in dsa-edge's own, and so the board's venv holds only those.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from dsa_edge.bundle.profiles import read_profiles
from dsa_edge.bundle.store import open_bundle
from dsa_edge.deploy import system
from dsa_edge.deploy.bundles import identify
from dsa_edge.deploy.layout import HOME
from dsa_edge.power.dvfs.policy import POLICIES
from tests.support.deploying import Board, make_kit
from tests.support.jetson import write
from tests.support.released import BUNDLE_1

RELEASED = Path(__file__).with_name("released")
FIRST_MODEL = BUNDLE_1.with_name("bundle-1-untied")
# Release 0.1.0 takes these words too.
SERVE = [f"{HOME}/venv/bin/dsa-edge", "serve", f"{HOME}/bundle"]
LOG = ["--power-log", "/var/log/dsa-edge/power.csv"]


def unpacked(name, folder):
    folder.mkdir()
    subprocess.run(["tar", "-xpf", RELEASED / name, "-C", folder], check=True)
    return folder


@pytest.fixture
def old_board(tmp_path, monkeypatch):
    board = Board(unpacked("board.tar.xz", tmp_path / "board"), enabled=True).connect(monkeypatch)
    board.boot()
    return board


@pytest.fixture
def old_kit(tmp_path):
    return shutil.copytree(FIRST_MODEL, unpacked("kit.tar.xz", tmp_path / "old kit") / "bundle").parent


@pytest.fixture
def new_kit(tmp_path):
    return make_kit(tmp_path / "new kit", BUNDLE_1, "0.2.0")


def profiles(board):
    return sorted(read_profiles(open_bundle(board.path(f"{HOME}/bundle"))))


def test_status_says_what_that_release_said(old_board, deploy):
    result = deploy("status", "--json")
    said = json.loads(result.stdout.replace(str(old_board.root), ""))
    assert said["serving"].pop("power") == "efficient:target_share=0.8"
    assert said["current"].pop("adapters") == said["previous"].pop("adapters") == []
    assert result.exit_code == 0 and said == json.loads((RELEASED / "status.json").read_text())


def test_rollback_and_update_find_every_profile_and_the_policy(old_board, deploy, tmp_path):
    rules = old_board.path(f"{HOME}/bundle/rules.yaml")
    text = rules.read_text() + "# edited\n"
    rules.write_text(text)
    assert deploy("rollback").exit_code == 0 and profiles(old_board) == ["prose", "site"]
    bare = shutil.copytree(FIRST_MODEL, tmp_path / "bare", ignore=shutil.ignore_patterns("profiles"))
    assert deploy("update", bare).exit_code == 0 and profiles(old_board) == ["prose"]
    assert old_board.boot() == ("0.1.0", identify(FIRST_MODEL)) and rules.read_text() == text


def test_an_update_ends_the_policy_that_nobody_asked_for_and_a_rollback_does_not_revive_it(
    old_board, new_kit, deploy, caplog
):
    for words, version in ((["update", new_kit], "0.2.0"), (["rollback"], "0.1.0"), (["rollback"], "0.2.0")):
        assert deploy(*words).exit_code == 0 and old_board.words == SERVE + LOG
        assert old_board.boot()[0] == version and old_board.words == SERVE + LOG
        assert json.loads(deploy("status", "--json").stdout)["edited"] == []
    assert caplog.text.count("deploy install --power") == 1
    assert old_board.unit == (POLICIES / "dsa-edge.service").read_text()


def test_a_rollback_to_that_release_names_the_newer_command_that_undoes_it(old_board, new_kit, deploy, caplog):
    for words in (["rollback"], ["update", new_kit]):
        assert deploy(*words).exit_code == 0 and "To undo" not in caplog.text
    newer = old_board.layout.current().software
    assert deploy("rollback").exit_code == 0 and newer.is_dir()
    assert f"`sudo {newer}/venv/bin/dsa-edge deploy rollback`" in caplog.text


def test_a_policy_that_was_asked_for_holds_under_both_releases(old_board, new_kit, deploy):
    for words in (["install", new_kit, "--power", "cap:watts=15"], ["rollback"]):
        assert deploy(*words).exit_code == 0 and old_board.boot()
        assert old_board.words == [*SERVE, "--power", "cap:watts=15", *LOG]
    assert old_board.running[0] == "0.1.0"


@pytest.mark.parametrize("place", [system.SETTINGS, system.UNIT])
def test_a_policy_that_the_user_wrote_down_stays(old_board, new_kit, deploy, place):
    unit = old_board.path(system.UNIT).read_text().replace("efficient:target_share=0.8", "cap:watts=9")
    write(old_board.root, {place: unit if place == system.UNIT else 'OPTIONS="--power cap:watts=9"\n'})
    for words in (["update", new_kit], ["rollback"]):
        assert deploy(*words).exit_code == 0 and old_board.words[:5] == [*SERVE, "--power", "cap:watts=9"]


def test_an_update_that_fails_leaves_that_release_as_it_was(old_board, new_kit, deploy):
    before = old_board.unit, old_board.words
    assert deploy("update", new_kit, "--expect", "Paris").exit_code == 1
    assert (old_board.unit, old_board.words) == before and not old_board.path(system.OLD_UNIT_DROP_IN).exists()


def test_its_kit_installs_with_the_id_that_it_had(blank, old_kit, deploy):
    current = json.loads(deploy("install", old_kit, "--json").stdout)["current"]
    assert current["software_id"] == json.loads((RELEASED / "status.json").read_text())["current"]["software_id"]
    assert blank.boot() == ("0.1.0", identify(FIRST_MODEL)) and blank.words == SERVE + LOG
    assert profiles(blank) == ["prose"]


@pytest.mark.parametrize("name", ["pip", "nvidia_cuda_nvrtc_cu12", "wordllama"])
def test_a_dry_run_names_a_wheel_that_is_absent_or_of_another_version(old_board, old_kit, deploy, name):
    assert deploy("update", old_kit, "--dry-run").exit_code == 0
    [wheel] = old_kit.glob(f"wheels/{name}-*")
    wheel.rename(wheel.with_name("wordllama-0.1-py3-none-any.whl"))
    result = deploy("update", old_kit, "--dry-run")
    assert result.exit_code == 1 and f"lacks the wheel of {name.replace('_', '-')}" in result.stderr
