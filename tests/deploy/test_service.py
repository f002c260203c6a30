"""What the service is started with: a power policy only on request, and on a Jetson the GPU."""

import json
import shutil

import pytest

from dsa_edge.backends import select
from dsa_edge.deploy import system
from dsa_edge.deploy.layout import HOME
from dsa_edge.deploy.service import check_gpu
from dsa_edge.power.dvfs.policy import POLICIES
from tests.support.jetson import jetson, write
from tests.support.manual import parse
from tests.support.released import BUNDLE_1

CAP = "cap:watts=15"


def power(board):
    """The running daemon's policy, which a boot must not change."""
    words = board.words
    board.boot()
    assert board.words == words
    return parse(words[1:], whole=True)["power"]


def test_the_service_has_no_policy_until_one_is_asked_for_and_then_keeps_it(installed, deploy):
    assert power(installed) is None and "left alone" in deploy("status").stdout
    assert CAP in deploy("install", "--power", CAP, "--dry-run").stdout and power(installed) is None
    for changed in (True, False):
        assert json.loads(deploy("install", "--power", CAP, "--json").stdout)["changed"] is changed
        assert power(installed) == CAP and installed.layout.current_number == 1
    write(installed.root, {system.SETTINGS: 'OPTIONS="--port 9000"\n'})
    for words in (["update", BUNDLE_1], ["rollback"]):
        assert deploy(*words).exit_code == 0 and power(installed) == CAP
    assert json.loads(deploy("status", "--json").stdout)["serving"]["power"] == CAP
    assert deploy("install", "--power", "none").exit_code == 0 and power(installed) is None


def test_a_policy_s_file_gets_its_whole_path_as_one_word(blank, kit, deploy, tmp_path, monkeypatch):
    name = 'my "15 W" 100% $x\\\'s.yaml'
    shutil.copy(POLICIES / "cap.yaml", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert deploy("install", kit, "--power", f"{name}:watts=9").exit_code == 0
    assert power(blank) == f"{tmp_path / name}:watts=9"


def test_a_bad_policy_or_one_that_would_vanish_is_refused_at_once(installed, kit, deploy, tmp_path):
    folders = (kit, installed.layout.current().bundle)
    in_kit, in_version = (shutil.copy(POLICIES / "cap.yaml", folder) for folder in folders)
    for policy, message in (
        ("fast", "no power policy 'fast'"),
        ("", "no power policy ''"),
        ("cap:watts=-1", "is invalid"),
        (in_kit, "may be gone"),
        (in_version, "may be gone"),
        (shutil.copy(in_kit, tmp_path / "a\nUser=root"), "cannot hold"),
    ):
        result = deploy("install", kit, "--power", policy)
        assert result.exit_code == 1 and message in result.stderr and installed.calls == []
    assert deploy("install", kit, "--power", installed.path(f"{HOME}/bundle/cap.yaml")).exit_code == 0


def test_a_policy_that_fails_its_trial_leaves_the_one_before(installed, deploy):
    deploy("install", "--power", CAP)
    for policy in ("shared", "none"):
        assert deploy("install", "--power", policy, "--expect", "Paris").exit_code == 1 and power(installed) == CAP


@pytest.mark.parametrize("policy", [CAP, "none"])
def test_a_policy_that_the_user_s_own_settings_override_is_refused(installed, deploy, policy):
    write(installed.root, {system.SETTINGS: 'OPTIONS="--power shared"\n'})
    installed.boot()
    result = deploy("install", "--power", policy)
    assert result.exit_code == 1 and f"is shared, and not {policy}" in result.stderr
    assert power(installed) == "shared" and not installed.path(system.POWER_DROP_IN).exists()


def test_a_first_install_on_a_jetson_needs_the_gpu_unless_the_cpu_is_named(blank, kit, deploy):
    jetson(blank.root)
    blank.faults["1.0"] = "has no GPU"
    result = deploy("install", kit)
    assert result.exit_code == 3 and "fell back to onnxruntime" in result.stderr
    write(blank.root, {system.SETTINGS: 'OPTIONS="--backend onnxruntime"\n'})
    assert deploy("install", kit).exit_code == 0


def test_under_the_unit_a_jetson_does_not_start_without_its_gpu(blank, command, monkeypatch):
    unit = (POLICIES / "dsa-edge.service").read_text()
    assert "\nEnvironment=DSA_EDGE_JETSON_NEEDS_GPU=1\n" in unit and "\nAfter=nv-load-display-modules.service " in unit
    monkeypatch.setattr(select, "why_no_cuda", lambda: "the driver is asleep")
    monkeypatch.setenv("DSA_EDGE_JETSON_NEEDS_GPU", "1")
    check_gpu("auto")  # it is no Jetson yet
    jetson(blank.root)
    check_gpu("onnxruntime")
    result = command("serve", BUNDLE_1, "--port", "0")
    assert result.exit_code == 1 and "needs this Jetson's GPU, but the driver is asleep" in result.stderr
