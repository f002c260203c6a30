import json
import os
import shutil

import pytest

from dsa_edge.deploy import layout, system
from dsa_edge.deploy.bundles import identify
from dsa_edge.deploy.layout import HOME, Host
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.policy import POLICIES
from tests.support.deploying import unpack_wheels
from tests.support.jetson import write


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_install_makes_the_user_the_rules_and_a_unit_that_starts_at_boot(blank, kit, deploy):
    write(blank.root, {"etc/group": "jtop:x:999:\n"})
    mask = os.umask(0o077)
    try:
        result = json.loads(deploy("install", kit, "--json").stdout)
    finally:
        os.umask(mask)
    assert (result["changed"], result["answer"], result["current"]["profiles"]) == (True, "Rome.", ["prose"])
    for name, shipped in system.SHIPPED_AS.items():
        assert blank.path(name).read_bytes() == (POLICIES / shipped).read_bytes()
    [users] = [call for call in blank.calls if call[0] == "systemd-sysusers"]
    assert users[2].startswith("u dsa-edge ") and "m dsa-edge jtop" in users
    assert blank.enabled and blank.boot() == ("1.0", identify(kit / "bundle"))
    assert str(blank.path(system.COMMAND).readlink()) == f"{HOME}/venv/bin/dsa-edge"
    private = [path.name for path in blank.path(HOME).rglob("*") if not path.stat().st_mode & 0o004]
    assert sorted(private) == [".lock", "brought.json"]


def test_a_dry_run_lists_the_steps_and_changes_nothing(blank, kit, deploy):
    before, result = tree(blank.root), deploy("install", kit, "--dry-run")
    assert result.exit_code == 0 and system.UNIT in result.stdout and identify(kit / "bundle") in result.stdout
    assert tree(blank.root) == before and blank.calls == []
    (kit / "bundle/weights.bin").write_bytes(b"")
    assert "weights.bin has 0 bytes" in deploy("install", kit, "--dry-run").stderr


def test_a_first_install_that_fails_leaves_no_service_and_can_be_run_again(blank, kit, deploy):
    blank.faults["1.0"] = "crashes"
    result = deploy("install", kit)
    assert result.exit_code == 3 and "last words" in result.stderr
    assert not (blank.enabled or blank.running or blank.path(system.UNIT).exists() or blank.layout.numbered("software"))
    blank.faults.clear()
    assert deploy("install", kit).exit_code == 0 and blank.boot()


def test_a_board_set_up_by_hand_is_taken_over_whole_and_can_be_gone_back_to(blank, kit, next_kit, deploy):
    unpack_wheels(shutil.copytree(kit, blank.path(HOME)))
    unit = (POLICIES / "dsa-edge.service").read_text()
    write(blank.root, {system.UNIT: unit, f"{HOME}/power/mine.yaml": "mine", f"{HOME}/bundle/rules.yaml": "rules"})
    own = {f"{HOME}/{name}/notes": "mine" for name in ("bundles/135", "bundles/2-smol", "versions/9", "software/12")}
    write(blank.root, own)
    old = blank.boot()
    assert "deploy install" in deploy("update", next_kit).stderr
    assert deploy("install", next_kit).exit_code == 0 and blank.boot() == ("2.0", identify(next_kit / "bundle"))
    assert blank.path(f"{HOME}/bundle/rules.yaml").read_text() == "rules" and "ExecStart=new" in blank.unit
    assert deploy("rollback").exit_code == 0 and blank.boot() == old and blank.unit == unit
    assert blank.path(f"{HOME}/bundle/profiles/prose.npz").exists()
    assert {blank.path(name).read_text() for name in (f"{HOME}/power/mine.yaml", *own)} == {"mine"}


def test_an_edited_unit_stays_and_is_the_one_on_trial(installed, next_kit, deploy):
    mine = (
        installed.path(system.UNIT)
        .read_text()
        .replace("OPTIONS=--power-log", "OPTIONS=--power cap:watts=9 --power-log")
    )
    installed.path(system.UNIT).write_text(mine)
    assert deploy("update", next_kit).exit_code == 0
    assert installed.unit == mine and installed.path(system.UDEV_RULES).read_text() == "new rules\n"
    assert json.loads(deploy("status", "--json").stdout)["edited"] == [system.UNIT]
    installed.path(system.UNIT).unlink()
    assert deploy("update", next_kit).exit_code == 0 and "ExecStart=new" in installed.unit


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("BUNDLE=/data/model\n", True),
        (' BUNDLE = "/data/my model"\r\n', True),
        ("BUNDLE=/data/model\nBUNDLE='/opt/dsa-edge/bundle/'\r\n", False),
        ("#BUNDLE=/data/model\nOPTIONS=--port 9\n", False),
    ],
)
def test_settings_that_name_another_bundle_are_refused(blank, kit, deploy, text, refused):
    write(blank.root, {system.SETTINGS: text})
    result = deploy("install", kit, "--dry-run")
    assert (result.exit_code, "sets BUNDLE to '/data/" in result.stderr) == (refused, refused)


def test_what_is_lacking_is_named(blank, kit, deploy, monkeypatch):
    for words in (["update", kit], ["rollback"], ["status"]):
        assert "Nothing is deployed" in deploy(*words).stderr
    assert "is not a kit" in deploy("install", kit / "bundle").stderr
    assert "Name the kit's folder" in deploy("install").stderr
    monkeypatch.setattr(layout, "LOCK_WAIT_S", 0)
    with blank.layout.locked():
        assert "Another `dsa-edge deploy`" in deploy("install", kit).stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 5e7))
    assert "50 MB is free" in deploy("install", kit).stderr
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
    assert "sudo" in deploy("install", kit).stderr
    shutil.rmtree(blank.path("/run/systemd"))
    assert "systemd does not run" in deploy("install", kit).stderr


def test_programs_come_from_the_board_s_root_and_take_words_as_they_are(tmp_path):
    host = Host(write(tmp_path, {"usr/bin/say": '#!/bin/sh\necho "$1"; echo "Error: $1" >&2; exit $2\n'}))
    (tmp_path / "usr/bin/say").chmod(0o755)
    assert host.run("say", "a b; $HOME", "0") == "a b; $HOME\n"
    with pytest.raises(DsaEdgeError, match=r"^no$"):
        host.run("say", "no", "1")
    with pytest.raises(DsaEdgeError, match="true is not installed"):
        host.run("true")
