"""Reading a board and switching its mode. A link names the public report that a test guards against."""

import json
import os
import shutil
import threading

import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware import nvpmodel
from dsa_edge.power.hardware.clocks import Limits, snap_down
from dsa_edge.power.hardware.jetson import open_jetson
from tests.support.jetson import write


def status(command):
    return json.loads(command("power", "status", "--json").stdout)


@pytest.mark.parametrize(
    ("board", "total", "rails"),
    [("agx", 11.2, 4), ("nano", 4.55, 3), ("thor", 21, 4)],
    indirect=["board"],
)
def test_the_total_counts_no_rail_twice(board, total, rails, command):
    """github.com/rbonghi/jetson_stats/issues/51, /issues/344 and /pull/900"""
    found = status(command)
    assert found["total_watts"] == pytest.approx(total)
    assert len(found["rail_watts"]) == rails
    assert f"{total:.2f} W" in command("power", "status").stdout


@pytest.mark.parametrize("board", ["thor"], indirect=True)
def test_thor_without_its_input_rail_has_no_total(board, command):
    shutil.rmtree(board.root / "sys/bus/i2c/drivers/ina238")
    assert status(command)["total_watts"] is None


@pytest.mark.parametrize("board", ["agx", "nano", "thor"], indirect=True)
def test_the_gpu_is_found_among_the_video_engines(board):
    """github.com/NVIDIA-AI-IOT/jetson_benchmarks/issues/37"""
    clock = open_jetson().clock
    assert (clock.folder, list(clock.steps)) == (board.node, board.kind.steps)


def test_a_clock_is_rounded_down_to_a_step(board):
    """github.com/Qengineering/Jover/issues/3"""
    clock = open_jetson().clock
    assert [snap_down(mhz, clock.steps) for mhz in (950, 1300, 1300.5, 100, 9999)] == [918, 1224, 1300.5, 306, 1300.5]
    clock.set_limits(Limits(918, 918))
    assert (clock.mhz(), clock.limits(), board.limits) == (918, (918, 918), (918, 918))


@pytest.mark.parametrize("board", ["nano"], indirect=True)
def test_modes_go_by_name_and_not_by_number(board, command):
    """github.com/almond-bot/axol/pull/220"""
    modes = {mode["name"]: (mode["gpu_cap_mhz"], mode["needs_reboot"]) for mode in status(command)["modes"]}
    assert modes == {"15W": (612, False), "25W": (918, False), "MAXN_SUPER": (None, False), "7W": (408, True)}
    assert command("power", "mode", "maxn_super").stdout == "The mode is MAXN_SUPER.\n"
    assert board.state == ("MAXN_SUPER", (306, 1020))
    assert "Choose one of 15W, 25W, MAXN_SUPER, 7W" in command("power", "mode", "0").stderr


def test_a_mode_that_needs_a_reboot_is_never_tried(board, command):
    """github.com/almond-bot/axol/pull/107"""
    result = command("power", "mode", "30W")
    assert result.exit_code == 1 and "needs a reboot" in result.stderr
    assert not (board.root / "calls").exists()


def test_an_unforeseen_offer_of_a_reboot_is_declined(board, command):
    (board.root / "reboot").touch()
    result = command("power", "mode", "50W", stdin="yes\n")
    assert result.exit_code == 1 and "did not switch to MODE_50W (exit 234)" in result.stderr
    assert board.mode == "MAXN" and not (board.root / "rebooted").exists()
    assert (board.root / "calls").read_text() == "-m 3\n"


def test_a_failed_switch_is_reported_with_the_live_limits(board, command):
    """github.com/OE4T/meta-tegra/issues/1864"""
    (board.root / "fail").touch()
    result = command("power", "mode", "50W")
    assert result.exit_code == 1 and "NVPM ERROR" in result.stderr and "from 306 to 816 MHz" in result.stderr
    assert (status(command)["mode"], status(command)["max_mhz"]) == ("MAXN", 816)


def test_a_switch_that_hangs_is_given_up(board, command, monkeypatch):
    monkeypatch.setattr(nvpmodel, "SWITCH_TIMEOUT_S", 0.2)
    (board.root / "hang").touch()
    assert "timed out" in command("power", "mode", "50W").stderr


def test_no_mode_is_a_valid_state(board, command):
    """github.com/rbonghi/jetson_stats/issues/567"""
    (board.root / "var/lib/nvpmodel/status").unlink()
    assert (status(command)["mode"], status(command)["total_watts"]) == (None, pytest.approx(11.2))
    assert command("power", "mode", "MAXN").exit_code == 0
    assert board.mode == "MAXN"


def test_nodes_that_appear_late_in_a_boot_are_waited_for(board):
    """github.com/anduril/jetpack-nixos/pull/202"""
    drivers = board.root / "sys/bus/i2c/drivers"
    drivers.rename(board.root / "later")
    assert open_jetson(wait_s=0).total_rails == ()
    threading.Timer(0.2, (board.root / "later").rename, [drivers]).start()
    assert len(open_jetson(wait_s=60).total_rails) == 3


def test_zones_that_fail_or_would_block_are_skipped(board, command):
    """github.com/giampaolo/psutil/issues/2477 and github.com/prometheus/node_exporter/issues/3071"""
    os.mkfifo(board.add_zone("cv1-thermal", None, []) / "temp")
    assert status(command)["temperatures_c"] == {"cpu-thermal": 45, "gpu-thermal": 44.5, "tj-thermal": 45}
    assert open_jetson().sensors.headroom_c() == 54


def test_minus_256_is_no_temperature(board, command):
    """github.com/laminair/jetson_stats_node_exporter/issues/29"""
    write(board.zone(1), {"temp": "-256000\n"})
    assert status(command)["temperatures_c"] == {"cpu-thermal": 45, "tj-thermal": 45}


def test_status_writes_nothing(board, command):
    before = {path: path.lstat().st_mtime_ns for path in board.root.rglob("*")}
    assert status(command)["steps_mhz"][-1] == 1300.5
    assert before == {path: path.lstat().st_mtime_ns for path in board.root.rglob("*")}


def test_a_machine_that_is_no_jetson_is_named(command):
    result = command("power", "status")
    assert result.exit_code == 1 and "no Jetson GPU" in result.stderr and "power simulate" in result.stderr


def test_a_damaged_conf_is_named(board):
    write(board.root, {"etc/nvpmodel.conf": "< POWER_MODEL ID=x NAME=A >\n"})
    with pytest.raises(DsaEdgeError, match=r"nvpmodel_p3701_0005\.conf has a mode with a bad ID"):
        open_jetson()
