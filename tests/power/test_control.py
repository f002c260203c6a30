"""The controller, against the modelled board."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from dsa_edge.power.dvfs.plan import ControlPlan, Rates
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.model import BoardModel
from dsa_edge.power.signals import Reading, Work
from dsa_edge.power.simulation import Plant, compare, fixed, governed, run

MODES = {"dense": 1, "conservative": 0.85, "adaptive": 0.74, "aggressive": 0.62}
CAPS = [("agx-orin-64", 20), ("agx-orin-64", 25), ("agx-orin-64", 30), ("orin-nano-8", 11), ("orin-nano-8", 13)]
# At 20 W and a fifth over the model, even the lowest clock draws too much.
CASES = [(*cap, error) for cap, error in itertools.product(CAPS, (-0.2, 0, 0.2)) if (cap[1], error) != (20, 0.2)]


def cap_of(watts, error):
    """At 11 W and a fifth over the model, the lowest clock holds the cap only with the memory a step down."""
    return f"cap:watts={watts},rate_floor=dense" + ",memory_mhz=2133" * ((watts, error) == (11, 0.2))


def setup(policy, device="agx-orin-64", rate=0.74, ceiling=math.inf, floor=0, **world):
    board = find_board(device)
    steps, model = (board.super_clocks or board.clocks).gpu_steps_mhz, BoardModel.of(board)
    policy, rates = load_policy(policy), Rates([1, 0.85, 0.74, 0.62, 0.5], MODES, rate)
    plan = ControlPlan(policy, rates, model, steps, ceiling, floor).with_memory(policy.memory_mhz or model.memory_mhz)
    return plan, Plant(plan.model, steps[-1], **world)


def trace(plan, world, edit=lambda reading: reading):
    controller = governed(plan)
    return run(world, lambda reading: controller(edit(reading)), plan.rates.asked)


def decisions(policy, rates, **settings):
    """After two seconds at each counted rate."""
    controller, found = governed(setup(policy, **settings)[0]), []
    for index, rate in enumerate(rates):
        for tick in range(10):
            time = 2 * index + 0.2 * tick
            decision = controller(Reading(time, Work("decode", 0, 0.74), 20 + time, 50 - time, 10, 0.2, rate))
        found.append(decision.mhz)
    return found


@pytest.mark.parametrize(("device", "watts", "error"), CASES)
def test_a_cap_holds_under_steady_load_and_wastes_little(device, watts, error):
    plan, world = setup(cap_of(watts, error), device, power_error=error)
    (ours, found), _, (best, _) = compare(plan, world)
    means = found.window_means()
    assert 0.9 * watts <= means.min() <= means.max() <= watts
    assert ours.tokens_per_s >= 0.97 * best.tokens_per_s
    assert np.diff(found.clock_changes[found.clock_changes > 3]).min(initial=1) >= 1 - 1e-6
    assert ours.clock_changes_per_s <= 1


@pytest.mark.parametrize("workload", ["bursts", "back-to-back"])
@pytest.mark.parametrize(("device", "watts", "error"), CASES)
def test_a_cap_holds_on_bursts_that_outrun_the_sensor(device, watts, error, workload):
    plan, world = setup(cap_of(watts, error), device, power_error=error, workload=workload)
    means = trace(plan, world).burst_means()
    assert len(means) > 8 and 0.85 * watts <= means.mean() and means.max() <= 1.05 * watts


def test_the_cap_outranks_prefill():
    found = trace(*setup("cap", workload="long-prompts", seconds=120))
    assert found.burst_means().max() <= 1.05 * 25
    by_phase = {phase: [s.mhz for s in found.slices if s.phase == phase] for phase in ("prefill", "decode")}
    assert np.mean(by_phase["prefill"]) < np.mean(by_phase["decode"])


def test_under_a_cap_the_rate_falls_only_for_the_target_and_stops_at_the_floor():
    def rates(changes):
        return set(trace(*setup(f"cap:{changes}", rate=0.85)).column("rate")[50:])

    assert rates("target_tokens_per_s=5") == {0.85}
    assert rates("target_tokens_per_s=500") == {0.62}
    assert rates("target_tokens_per_s=500,rate_floor=adaptive") == {0.74}


def test_a_request_s_own_floor_outranks_the_cap():
    def floored(reading):
        return reading._replace(work=reading.work._replace(rate_floor=0.85))

    found = trace(*setup("cap:target_tokens_per_s=500", rate=0.85), floored)
    assert set(found.column("rate")) == {0.85} and 24 <= found.window_means().max() <= 25


@pytest.mark.parametrize("rungs", [[1], [1, 0.85, 0.62]])
@pytest.mark.parametrize("workload", ["steady", "bursts"])
def test_dense_is_held_to_a_cap_by_the_clock_alone(rungs, workload):
    plan, world = setup("cap:target_tokens_per_s=500", rate=1, workload=workload)
    plan = replace(plan, rates=replace(plan.rates, rungs=rungs))
    found = trace(plan, world)
    means = found.window_means() if workload == "steady" else found.burst_means()
    assert set(found.column("rate")) == {1} and 23 <= means.min() <= means.max() <= 25
    assert list(plan.notes()) == [] and "rate may fall" not in plan.describe(["VDD_IN"])


@pytest.mark.parametrize("policy", ["cap:target_tokens_per_s=500", "shared:target_tokens_per_s=500"])
@pytest.mark.parametrize(("rate", "floor", "expected"), [(1, 0, None), (0.85, 0.85, None), (0.85, 0.74, 0.74)])
def test_the_next_request_s_floor_holds_from_its_prefill(policy, rate, floor, expected):
    controller = governed(setup(policy)[0])
    for tick in range(20):
        lowered = controller(Reading(0.2 * tick, Work("decode", 0, 0.74), 20 + 0.01 * tick, 50, 10, 0.2, 0.74))
    assert lowered.rate == 0.62
    assert controller(Reading(3.9, Work("prefill", 3.9, rate, floor, 10), 20, 50)).rate == expected


def test_the_shipped_25_watt_policy_acts_with_the_default_recipe():
    plan, world = setup("agx-orin-25w")
    (ours, _), (held, _), (top, _), (best, _) = compare(plan, world)
    assert list(plan.notes()) == []
    assert ours.worst_watts <= 25 < top.mean_watts
    assert ours.activation_rate < 0.65 and ours.tokens_per_s > held.tokens_per_s > best.tokens_per_s


def test_activation_has_hysteresis():
    assert decisions("activation", [0.74, 0.62, 0.74, 0.85, 0.74]) == [1300.5, 816, 816, 1300.5, 1300.5]
    assert decisions("activation-fixed", [0.2, 0.5, 0.62, 0.3]) == [816, 816, 1300.5, 1300.5]


def test_clocks_are_snapped_and_stay_between_the_floor_and_the_mode_s_cap():
    assert decisions("activation:low_mhz=800,high_mhz=1300", [0.5, 1]) == [714, 1224]
    assert decisions("activation:low_mhz=400,floor_mhz=450", [0.5, 1], ceiling=816) == [510, 816]


@pytest.mark.parametrize("gb", [0.3, 1.08, 3])
def test_efficient_learns_the_lowest_clock_that_holds_the_target(gb):
    """The truth is far more memory-bound than the controller's model."""
    world = setup("efficient")[1]
    world = replace(world, model=replace(world.model, gb=gb, memory_mhz=1200))
    target = 0.97 * run(world, fixed(714), 0.74).tokens_per_s
    found = trace(setup(f"efficient:target_tokens_per_s={target}")[0], world)
    assert set(found.column("mhz")[-100:]) == {714}


def test_shared_leaves_the_clock_and_answers_a_neighbour_with_the_rate():
    def crowded(reading):
        return reading._replace(token_s=reading.token_s * (1.4 if 20 < reading.time < 40 else 1))

    found = trace(*setup("shared", rate=0.85), crowded)
    assert set(found.column("mhz")) == {1300.5}
    before, during, after = (found.column("rate")[np.searchsorted(found.column("start"), t)] for t in (19, 39, 59))
    assert (before, after) == (0.85, 0.85) and 0.62 <= during < 0.85


@pytest.mark.parametrize("policy", ["activation", "cap:watts=60", "efficient:target_share=1"])
def test_every_policy_backs_off_before_the_trip(policy):
    plan, world = setup(policy, rate=1, ambient_c=65, seconds=300)
    assert run(world, fixed(1300.5), 1).column("temperature_c").max() > 105
    found = trace(plan, world)
    assert found.column("temperature_c").max() < 94 and found.column("temperature_c")[-1] > 82


def test_shared_backs_off_by_rate():
    ends = [trace(*setup("shared", rate=rate, ambient_c=65, seconds=120)).slices[-1].rate for rate in (0.85, 1)]
    assert ends == [0.62, 1]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"watts": None}, "the power sensor does not answer"),
        ({"watts": 24.0}, "the power sensor is stuck"),
        ({"headroom_c": None}, "no thermal zone answers"),
    ],
)
def test_a_broken_sensor_gives_the_safe_clock_until_it_recovers(changes, fault):
    plan, world = setup("cap", seconds=90)
    controller, seen = governed(plan), {}

    def broken(reading):
        seen[int(reading.time)] = controller(reading._replace(**changes) if 10 < reading.time < 60 else reading)
        return seen[int(reading.time)]

    assert run(world, broken, 0.74).window_means().max() <= 25.5
    assert (seen[55].mhz, seen[55].faults) == (306, (fault,))
    assert seen[85].mhz > 500 and not seen[85].faults


@pytest.mark.parametrize(
    ("policy", "settings", "note"),
    [
        ("activation-fixed", {}, "no rung lies under its low rate of 0.25"),
        ("activation", {"ceiling": 612}, "caps the GPU at 612 MHz"),
        ("cap:watts=5", {}, "over the cap"),
        ("cap", {"ceiling": 408}, "may never bind"),
        ("cap", {"rate": 0.62}, "the rate stays"),
        ("shared", {"rate": 1}, "the rate 1 is a floor"),
        ("efficient", {"ceiling": 612}, "the clock may stay at 612"),
        ("efficient:floor_mhz=900", {"ceiling": 612}, "above the 612"),
    ],
)
def test_a_policy_that_cannot_act_says_why(policy, settings, note):
    assert note in " ".join(setup(policy, **settings)[0].notes())
