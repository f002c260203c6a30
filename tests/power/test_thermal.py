"""Which zones and trips govern, and a board that the kernel already throttles."""

import json
import logging
from contextlib import closing

import pytest

from dsa_edge.power.hardware.clocks import Limits
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction
from tests.support.jetson import eventually, write

EVERY_BOARD = pytest.mark.parametrize("board", ["agx", "nano", "thor"], indirect=True)


@pytest.mark.parametrize(
    ("name", "celsius", "trips"),
    [
        ("iwlwifi_2", 45, [("passive", -32768)] * 8),
        ("iwlwifi_2", 45, [("passive", -274)] * 8),
        ("mt7921_phy0", 97, []),
        ("nvme", 69, [("passive", 70)]),
        ("Tboard_tegra", 95, [("critical", 107)]),
        ("PMIC-Die", 100, [("active", 120)]),
    ],
)
def test_a_zone_that_is_not_the_soc_s_does_not_govern(board, start, name, celsius, trips):
    board.add_zone(name, celsius, trips)
    assert open_jetson().sensors.headroom_c() == 54
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1300.5, 1300.5))


@pytest.mark.parametrize("name", ["soc0-thermal", "soc345-thermal", "cv2-thermal", "GPU-therm", "tj-therm"])
def test_each_of_the_soc_s_zones_governs(board, name):
    board.add_zone(name, 95, [("passive", 99)])
    assert open_jetson().sensors.headroom_c() == 4


@pytest.mark.parametrize("unset", [-32768, -274, 0, 2147483.647])
def test_an_unset_trip_of_the_soc_is_no_trip(board, unset):
    board.add_zone("soc0-thermal", 45, [("passive", unset)])
    board.add_zone("soc1-thermal", 45, [("passive", 92), ("passive", unset)])
    zones = open_jetson().sensors.zones
    assert (zones["soc0-thermal"].trip_c, zones["soc1-thermal"].trip_c) == (99, 92)


@pytest.mark.parametrize(("board", "trip_c"), [("agx", 99), ("thor", 109)], indirect=["board"])
def test_the_trip_is_the_one_that_throttles(board, trip_c):
    """Not the fan's, the hot surface's or the shutdown's; and tj-thermal, which has none, takes the others'."""
    assert {zone.trip_c for zone in open_jetson().sensors.zones.values()} == {trip_c}
    write(board.zone(1), {"trip_point_0_temp": "65000\n"})
    assert open_jetson().sensors.zones["gpu-thermal"].trip_c == 65


@EVERY_BOARD
def test_a_start_while_throttled_leaves_the_mode_s_cap(board, start, caplog):
    found, throttled = board.state, board.kind.steps[-6]
    board.throttle(throttled)
    assert open_jetson().clock.limits().high == throttled
    with caplog.at_level(logging.INFO), start("activation:high_mhz=2000") as running:
        assert f"the kernel holds the GPU to {throttled:g} MHz" in caplog.text
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (found[1][1],) * 2)
        board.throttle(None)
        assert open_jetson().clock.mhz() == found[1][1]
    assert board.state == found


@pytest.mark.parametrize(
    ("board", "written", "throttled", "restored"),
    [
        ("agx", (408, 1300.5), 816, (408, 1300.5)),
        ("agx", (306, 1300.5), 306, (306, 1300.5)),
        ("agx", (306, 714), 1020, (306, 714)),  # the user's own cap is the lower, and so is known
        ("agx", (1300.5, 1300.5), 816, (1300.5, 1300.5)),  # jetson_clocks
        ("thor", (314, 1575), 198, (314, 1575)),
    ],
    indirect=["board"],
)
def test_the_journal_never_holds_the_kernel_s_limit(board, command, written, throttled, restored):
    board.set_limits(*written)
    board.throttle(throttled)
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.set_limits(Limits(board.kind.steps[3], board.kind.steps[3]))
    command("power", "restore")
    assert board.limits == restored


def test_a_cooling_device_with_other_states_is_taken_to_hold_the_limit(board):
    write(board.root, {"sys/class/thermal/cooling_device1/max_state": "3\n"})
    board.set_limits(306, 612)
    board.throttle(1224)
    assert open_jetson().requested_limits() == (306, 1300.5)


def test_a_lower_clock_is_written_though_the_kernel_already_holds_it(board, start):
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1300.5, 1300.5))
        board.throttle(816)
        running.prefilling(1, 0.62)
        eventually(lambda: board.limits == (816, 816))


def test_a_switch_of_mode_while_throttled_reaches_that_mode_s_cap(board, start):
    board.throttle(510)
    with start("activation:low_nvpmodel=null,high_nvpmodel=null,nvpmodel=50W", switch=True) as running:
        running.prefilling(1, 1)
        eventually(lambda: board.state == ("MODE_50W", (816, 816)))
    assert board.state == ("MAXN", (306, 1300.5))


def test_a_mode_that_the_user_sets_while_throttled_keeps_its_cap(board, start):
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1300.5, 1300.5))
        board.throttle(510)
        write(board.root, {"var/lib/nvpmodel/status": "pmode:0003"})
        eventually(lambda: board.limits == (816, 816))
    assert board.state == ("MODE_50W", (306, 816))


def test_status_shows_the_throttle(board, command):
    assert json.loads(command("power", "status", "--json").stdout)["throttled_mhz"] is None
    board.throttle(918)
    assert "to 918 MHz by the kernel" in command("power", "status").stdout
