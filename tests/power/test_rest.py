"""What other programs meet while the model rests: the board as it was found, unless they pass a cap."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from dsa_edge.power.dvfs import actuator, rest, state
from dsa_edge.power.dvfs.policy import policy_names
from dsa_edge.power.signals import Reading, Work
from dsa_edge.power.simulation import governed
from tests.power.test_control import setup, trace
from tests.support.jetson import eventually

TOP = 1300.5
RELEASED = sorted(map(str, (Path(__file__).parent / "released/policies").glob("*.yaml")))
OWN = [
    "cap:watts=20,memory_mhz=2133,nvpmodel=50W,floor_mhz=400",
    "efficient:memory_mhz=665.6,floor_mhz=600",
    "shared:floor_mhz=600,memory_mhz=2133,nvpmodel=50W",
]


@pytest.fixture
def start(start, monkeypatch):
    monkeypatch.setattr(state, "PAUSE_S", 0.02)
    return start


def settings(board):
    return board.mode, board.limits, board.memory_cap


def tick(governor, times=2):
    """Returns once the governor has acted on everything before the call."""
    for _ in range(times):
        before = governor.decision
        eventually(lambda before=before: governor.decision is not before)


def work(governor):
    governor.prefilling(1, 0.62)
    eventually(lambda: governor.decision.stage == "work")
    tick(governor)


@pytest.mark.parametrize("policy", [*policy_names(), *RELEASED, *OWN], ids=lambda policy: Path(policy).name)
def test_before_and_between_requests_the_board_is_as_found(board, start, policy):
    board.set_limits(408, 1224)
    found = settings(board)
    with start(policy + ("," if ":" in policy else ":") + "idle_s=0.03", switch=True) as governor:
        tick(governor)
        assert settings(board) == found
        for _ in range(2):
            work(governor)
            assert (settings(board) == found) == (Path(policy).stem == "shared")
            governor.resting()
            eventually(lambda: settings(board) == found)


def test_the_gpu_s_limits_return_at_once_however_long_the_policy_waits_for_the_rest(board, start):
    with start("cap:idle_s=600,memory_mhz=2133") as governor:
        work(governor)
        governor.resting()
        eventually(lambda: settings(board) == ("MAXN", (306, TOP), 2133))
    assert board.memory_cap == 3199


def test_a_governor_at_rest_is_not_said_to_have_changed_the_board(board, start, command):
    def changed():
        return json.loads(command("power", "status", "--json").stdout)["changed"]

    with start("cap:idle_s=0") as governor:
        work(governor)
        assert changed()
        governor.resting()
        eventually(lambda: not changed())


def test_what_someone_sets_at_rest_is_kept_to_and_left_behind(board, start):
    with start("activation:idle_s=0,memory_mhz=2133") as governor:
        work(governor)
        governor.resting()
        eventually(lambda: settings(board) == ("MAXN", (306, TOP), 3199))
        tick(governor)
        board.set_limits(612, 714)
        board.set_memory_cap(665.6)
        work(governor)
        assert settings(board) == ("MAXN", (714, 714), 665.6)
    assert settings(board) == ("MAXN", (612, 714), 665.6)


def test_a_user_s_cap_that_heat_hides_at_the_first_request_is_left_behind(board, start):
    board.set_limits(306, 714)
    with start("activation") as governor:
        board.throttle(510)
        work(governor)
    assert board.limits == (306, 714)


def test_a_mode_that_cannot_be_put_back_is_tried_again(board, start, caplog, monkeypatch):
    monkeypatch.setattr(actuator, "MODE_DWELL_S", 0.05)
    with start("cap:nvpmodel=50W,idle_s=0", switch=True) as governor:
        work(governor)
        (board.root / "reboot").touch()
        governor.resting()
        eventually(lambda: "keeps trying" in caplog.text)
        (board.root / "reboot").unlink()
        eventually(lambda: board.state == ("MAXN", (306, TOP)))


@pytest.mark.parametrize("found", [(306, TOP), (TOP, TOP)], ids=["stock", "jetson_clocks"])
def test_a_passed_cap_lowers_only_the_ceiling_and_only_while_it_is_passed(board, start, caplog, monkeypatch, found):
    monkeypatch.setattr(rest, "WINDOW_S", 0.1)
    monkeypatch.setattr(rest, "_SETTLE_S", 0.02)
    board.set_limits(*found)
    with start("cap:watts=25,floor_mhz=400,memory_mhz=2133"):
        board.set_watts("VDD_GPU_SOC", 30)
        eventually(lambda: "even at the lowest clock" in caplog.text)
        assert settings(board) == ("MAXN", (min(found[0], 408), 408), 3199)
        board.set_watts("VDD_GPU_SOC", 18)
        eventually(lambda: board.limits == found)


def other_program(watts, exponent, period_s=1, duty=1):
    """Adds `watts` at the top clock, from 20 s to 200 s."""
    return lambda time, mhz: watts * (mhz / TOP) ** exponent * (20 < time < 200 and time % period_s < duty * period_s)


def ceilings(others, policy="cap", seconds=240):
    """Each change of the ceiling with its time, and each reading's true watts, on an AGX Orin that gets no request."""
    plan, world = setup(policy)
    controller = governed(plan)
    changes, drawn = [(0, None)], []
    sensed = world.model.draw.idle_watts
    for time in (0.2 * tick for tick in range(5 * seconds)):
        decision = controller(Reading(time, Work(), sensed, 50))
        assert decision.mhz is None
        if decision.ceiling_mhz != changes[-1][1]:
            changes.append((time, decision.ceiling_mhz))
        drawn.append(world.model.draw.idle_watts + others(time, decision.ceiling_mhz or TOP))
        sensed += 0.5 * (drawn[-1] - sensed)
    return changes[1:], drawn


@pytest.mark.parametrize(
    "load", [(29, 1), (22, 0.6), (34, 2.5), (14.3, 1), (33, 1.3, 6, 0.6), (35, 1.3, 3, 0.5), (30, 1, 14, 0.5)], ids=str
)
def test_another_program_is_held_to_the_cap_without_hunting_and_then_released(load):
    changes, drawn = ceilings(other_program(*load))
    held = [mhz or TOP for time, mhz in changes if time < 200]
    assert changes[0][0] < 35 and sum(later > earlier for earlier, later in pairwise(held)) <= 2
    assert all(later < earlier for (_, earlier), (time, later) in pairwise(changes) if 70 < time < 200)
    assert 18 < sum(drawn[500:1000]) / 500 <= 25
    assert changes[-1][1] is None and changes[-1][0] < 220
    assert all(later - earlier > 5 for (earlier, _), (later, _) in pairwise(changes))


def test_under_a_load_that_stays_the_step_above_is_tried_now_and_then(monkeypatch):
    monkeypatch.setattr(rest, "_PROBE_S", 50)
    changes, _ = ceilings(other_program(29, 1), seconds=120)
    assert [mhz for _, mhz in changes] == [612, 714, 612]


def test_a_settled_load_that_grazes_the_cap_loses_one_step():
    changes, _ = ceilings(lambda time, mhz: other_program(29, 1)(time, mhz) + 0.5 * (time > 100), seconds=190)
    assert [mhz for _, mhz in changes] == [612, 510]


@pytest.mark.parametrize(
    ("policy", "load"), [("cap", (13.5, 1)), ("cap", (25, 1, 5, 0.4)), ("efficient", (40, 1)), ("activation", (40, 1))]
)
def test_another_program_that_passes_no_cap_is_left_alone(policy, load):
    assert ceilings(other_program(*load), policy, 60)[0] == []


def test_a_load_that_the_clock_does_not_move_is_released_once_it_is_just_under_the_cap():
    changes, _ = ceilings(lambda time, _: 18 if time < 60 else 13, seconds=80)
    assert [mhz for _, mhz in changes[-2:]] == [306, None]


def test_a_load_that_ends_as_the_ceiling_falls_is_not_taken_for_its_effect():
    fell = ceilings(lambda *_: 15, seconds=15)[0][0][0]
    changes, _ = ceilings(lambda time, _: 15 * (time < fell), seconds=40)
    assert changes[-1][1] is None


def test_a_sensor_that_dies_at_rest_lifts_the_ceiling():
    controller = governed(setup("cap")[0])
    seen = [controller(Reading(0.2 * tick, Work(), 40 if tick < 50 else None, 50)) for tick in range(60)]
    assert seen[49].ceiling_mhz and seen[-1].ceiling_mhz is None and seen[-1].mhz is None and seen[-1].faults


def test_the_model_s_own_work_over_the_cap_sets_no_ceiling():
    found = trace(*setup("cap:watts=12", workload="bursts"))
    assert found.window_means().max() > 12 and {piece.ceiling_mhz for piece in found.slices} == {None}


@pytest.mark.parametrize("load", [(12, 1), (29, 1), (22, 1, 6, 0.4)], ids=str)
def test_another_program_s_watts_between_requests_do_not_mislead_the_cap(load):
    alone, beside = (trace(*setup("cap", workload="bursts", others=each)) for each in (None, other_program(*load)))
    assert beside.burst_means().max() <= 25
    assert beside.tokens_per_s == pytest.approx(alone.tokens_per_s, rel=0.03)
