"""The controller on boards whose steps are coarse and fine, and what a policy says that it will do."""

import logging
import math
from itertools import pairwise

import pytest

from dsa_edge.power.dvfs.plan import ControlPlan, Rates
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board, load_boards
from dsa_edge.power.model import BoardModel
from dsa_edge.power.signals import Reading, Work
from dsa_edge.power.simulation import Plant, governed, run, set_up
from tests.support.doomed_governor import MODES

RATES = Rates([1, 0.85, 0.74, 0.62, 0.5], MODES, 0.74)


def plan_on(policy, device, floor=0):
    board = find_board(device)
    return ControlPlan(
        load_policy(policy), RATES, BoardModel.of(board), board.fastest_clocks.gpu_steps_mhz, math.inf, floor
    )


def test_an_orin_keeps_every_step_and_thor_steps_by_tenths():
    for board in load_boards().values():
        for clocks in filter(None, (board.clocks, board.super_clocks)):
            steps = ControlPlan(
                load_policy("cap"), RATES, BoardModel.of(board), clocks.gpu_steps_mhz, math.inf, 300
            ).steps
            if board.arch == "sm_87":
                assert list(steps) == clocks.gpu_steps_mhz
            else:
                assert (steps[0], steps[-1]) == (306, clocks.gpu_top_mhz)
                assert all(0.9 <= low / high < 0.93 for low, high in pairwise(steps[1:]))


@pytest.mark.parametrize(("device", "floor"), [("agx-orin-64", 0), ("agx-thor", 314)])
def test_heat_sheds_30_percent_in_seconds_and_the_clock_is_back_within_a_minute(device, floor):
    plan = plan_on("activation:high_mhz=2000", device, floor)
    controller, top, ticks = governed(plan), plan.steps[-1], iter(range(1, 5000))

    def seconds_until(headroom_c, reached):
        for count, tick in enumerate(ticks):
            reading = Reading(0.2 * tick, Work("decode", 0, 1), None, headroom_c - 1e-4 * tick, 10, 0.2, 1)
            if reached(controller(reading).mhz):
                return 0.2 * count

    seconds_until(30, lambda mhz: mhz == top)
    assert seconds_until(3, lambda mhz: mhz <= 0.7 * top) <= 6
    assert seconds_until(30, lambda mhz: mhz == top) <= 50


@pytest.mark.parametrize("watts", [30, 45])
def test_a_cap_holds_on_thor_s_steps(watts):
    plan = plan_on(f"cap:watts={watts},rate_floor=dense", "agx-thor", 314)
    means = run(Plant(plan.model, 1575, seconds=30, power_error=0.1), governed(plan), 0.74).window_means()
    assert 0.9 * watts <= means.min() <= means.max() <= watts


def test_efficient_settles_within_seconds_on_thor_s_steps():
    plan = plan_on("efficient:target_share=0.8", "agx-thor", 314)
    trace = run(Plant(plan.model, 1575, seconds=20), governed(plan), 0.74)
    assert trace.clock_changes.max() < 6
    assert 0.8 <= plan.model.token_s(1575, 0.74) / plan.model.token_s(trace.slices[-1].mhz, 0.74) < 0.85


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("agx-orin-64", "30W"),
        ("agx-orin-64", "MAXN"),
        ("orin-nx-16", "15W"),
        ("orin-nano-8", "15W"),
        ("orin-nano-8", "25W"),
    ],
)
def test_efficient_at_four_fifths_lowers_the_clock_under_load_in_the_boards_default_modes(device, mode):
    policy = load_policy(f"efficient:target_share=0.8,nvpmodel={mode}")
    plan, world, _ = set_up(policy, find_board(device), RATES)
    last = run(world, governed(plan), 0.74).slices[-1]
    assert list(plan.notes()) == [] and last.mhz < plan.steps[-1]
    assert last.watts < 0.96 * world.watts(plan.steps[-1], 0.74, "decode")
    assert world.model.token_s(plan.steps[-1], 0.74) / world.model.token_s(last.mhz, 0.74) >= 0.8


@pytest.mark.parametrize(
    ("policy", "line"),
    [
        ("activation", "sets 816 MHz under an activation rate of 0.68, and 1300.5 MHz over 0.795. At rest the board"),
        ("efficient", "takes the lowest clock from 306 to 1300.5 MHz that keeps 90% of the top clock's speed. At rest"),
        ("efficient:target_tokens_per_s=20,floor_mhz=500", "from 510 to 1300.5 MHz that keeps 20 tokens/s"),
        ("cap:watts=30", "The clock moves from 306 to 1300.5 MHz. The activation rate may fall from 0.85 to 0.62, to"),
        ("shared", "leaves the clock alone. The activation rate may fall from 0.85 to 0.62, to keep 80% of the best"),
        (
            "shared:floor_mhz=600,rate_floor=dense",
            "keeps the clock at 612 MHz or more. At rest the board is as it was found.\n",
        ),
    ],
)
def test_a_governor_says_at_start_what_its_policy_will_do(board, start, caplog, policy, line):
    with caplog.at_level(logging.INFO), start(policy, rate=0.85):
        assert line in caplog.text


def test_a_governor_without_permission_promises_no_clock(board, start, caplog, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    with caplog.at_level(logging.INFO), start("efficient"):
        assert "Policy efficient leaves the clock alone.\n" in caplog.text
