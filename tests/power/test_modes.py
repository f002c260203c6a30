"""A mode's floor, nvpmodel's own choice of file, and a board that is seen from a container."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.clocks import Limits
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction
from dsa_edge.power.hardware.sysfs import in_root
from tests.support.jetson import eventually, link, write

THOR = pytest.mark.parametrize("board", ["thor"], indirect=True)
OWN_CONF, OWN_MODES = "/opt/robot/modes.conf", [("QUIET", 510, 0), ("MAXN", 918, 0)]


@THOR
@pytest.mark.parametrize("policy", ["activation", "efficient", "cap:watts=1", "activation:floor_mhz=100,low_mhz=54"])
def test_thor_never_goes_under_its_mode_s_floor(board, start, monkeypatch, policy):
    written, write_text = [], Path.write_text

    def noting(path, text):
        written.extend([int(text) / 1e6] if path.name.endswith("_freq") else [])
        return write_text(path, text)

    monkeypatch.setattr(Path, "write_text", noting)
    with start(policy, rate=0.62) as running:
        running.prefilling(1, 0.62)
        eventually(lambda: board.limits[0] == board.limits[1] > 0)
    assert min(written) == 314 and board.limits == (314, 1575)


@THOR
def test_with_no_mode_the_floor_that_was_found_holds(board, start):
    (board.root / "var/lib/nvpmodel/status").unlink()
    with start("cap:watts=1") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (315, 315))


@THOR
def test_a_mode_that_the_user_sets_on_thor_keeps_its_floor(board, start):
    with start("activation:high_mhz=1575") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1575, 1575))
        write(board.root, {"var/lib/nvpmodel/status": "pmode:0001"})
        eventually(lambda: board.limits == (1386, 1386))
    assert board.state == ("120W", (314, 1386))


@THOR
def test_status_sums_up_thor_s_steps(board, command):
    assert "170, from 54 to 1575" in command("power", "status").stdout
    assert [m["gpu_floor_mhz"] for m in json.loads(command("power", "status", "--json").stdout)["modes"]] == [314, 314]


def test_the_modes_are_those_of_the_file_that_nvpmodel_was_given(board, start):
    board.write_conf(OWN_CONF, OWN_MODES)
    board.set_mode(0, OWN_CONF)
    assert (open_jetson().nvpmodel.current().name, open_jetson().nvpmodel.current().gpu_mhz) == ("QUIET", 510)
    with start("activation", switch=True) as running:
        running.prefilling(1, 1)
        eventually(lambda: board.state == ("MAXN", (918, 918)))
    assert board.state == ("QUIET", (306, 510))
    assert (board.root / "calls").read_text() == f"-m 1 -f {OWN_CONF}\n-m 0 -f {OWN_CONF}\n"


def test_a_file_that_the_user_gives_meanwhile_is_obeyed(board, start):
    board.write_conf(OWN_CONF, OWN_MODES)
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1300.5, 1300.5))
        write(board.root, {"var/lib/nvpmodel/conf_file_path": f"{OWN_CONF}\n"})
        eventually(lambda: board.limits == (510, 510))
    assert board.limits == (306, 510)


def test_a_mode_of_the_same_name_from_another_file_outranks_the_journal(board, command):
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.set_limits(Limits(510, 510))
    board.write_conf(OWN_CONF, OWN_MODES)
    board.set_mode(1, OWN_CONF)
    assert "someone has set MAXN" in command("power", "restore").stdout and board.limits == (306, 918)


def test_a_file_that_is_gone_is_named_and_the_limits_found_hold(board, start, command, caplog):
    board.write_conf(OWN_CONF, OWN_MODES)
    board.set_mode(0, OWN_CONF)
    in_root(board.root, OWN_CONF).unlink()
    assert "modes.conf cannot be read" in command("power", "status").stdout
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (510, 510))
    assert "modes.conf cannot be read" in caplog.text and board.limits == (306, 510)


def test_without_a_record_the_default_file_counts(board):
    (board.root / "var/lib/nvpmodel/conf_file_path").unlink()
    assert open_jetson().nvpmodel.current().name == "MAXN"


def test_absolute_links_resolve_inside_the_root(board, command):
    assert all((board.root / name).readlink().is_absolute() for name in ("etc/nvpmodel.conf", "proc/device-tree"))
    (board.root / "usr/sbin").rename(board.root / "usr/real")
    link(board.root / "usr/sbin/nvpmodel", "/usr/real/nvpmodel")
    link(board.root / "var/lib/dsa-edge", "/data/dsa-edge")
    assert command("power", "mode", "50W").exit_code == 0 and (board.root / "data/dsa-edge/holder").exists()
    found = json.loads(command("power", "status", "--json").stdout)
    assert (found["board"], found["mode"]) == ("Jetson AGX Orin 64 GB", "MODE_50W")


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ({"a": "/b", "b": "c/d", "c": "/e"}, "e/d/f"),
        ({"a": "../../../b"}, "b/f"),
        ({"a": "b/../c", "b": "/d/e"}, "d/c/f"),
    ],
)
def test_no_chain_of_links_leaves_the_root(tmp_path, links, expected):
    for name, target in links.items():
        link(tmp_path / name, target)
    assert in_root(tmp_path, "/a/f") == tmp_path / expected
    assert in_root(Path("/"), tmp_path / "x") == (tmp_path / "x").resolve()


def test_a_loop_of_links_is_named(tmp_path):
    link(tmp_path / "a", "/a")
    with pytest.raises(DsaEdgeError, match="form a loop"):
        in_root(tmp_path, "a")


def test_a_policy_s_mode_is_checked_even_without_leave_to_switch(board, start, caplog):
    board.set_mode(3)
    with start("efficient:nvpmodel=50w"):
        assert "names the mode" not in caplog.text
    with start("efficient:nvpmodel=banana"):
        assert "banana, which this board lacks" in caplog.text
