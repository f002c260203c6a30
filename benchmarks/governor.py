"""Measures the governor on simulated boards: `python -m benchmarks.governor`."""

import itertools
from dataclasses import replace

import numpy as np

from dsa_edge.cli.console import print_table
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.simulation import INT4_RATES, compare, set_up

CAPS = {"agx-orin-64": (22, 25, 28, 31), "orin-nano-8": (10.5, 11.5, 12.5, 13.5)}
POWER_ERRORS = (-0.2, 0, 0.2)  # of the board's true power, against the model's
SENSOR_LAGS_S = (0.1, 0.28, 0.45)


def steady_figures(board: str, policy: str, at_top_clock: bool = False) -> list[str]:
    """Runs a steady load under a policy, or at the top clock of the policy's nvpmodel mode."""
    plan, world, _ = set_up(load_policy(policy), find_board(board), INT4_RATES)
    governed, *_, top_clock, _ = compare(plan, world)
    outcome, _ = top_clock if at_top_clock else governed
    return [
        board,
        policy,
        f"{outcome.tokens_per_s:.1f}",
        f"{outcome.mean_watts:.1f}",
        f"{outcome.joules_per_token:.3f}",
    ]


def span(shares: list[float]) -> str:
    return f"{min(shares):.1%} to {max(shares):.1%}, mean {np.mean(shares):.1%}"


def cap_figures(workload: str) -> list[str]:
    """Compares the power with its cap, and the speed with that of the best fixed clock, over many cases."""
    shares_of_cap = []
    speeds_rate_held = []
    speeds_rate_free = []
    for name, caps in CAPS.items():
        for seed, (cap, error, lag_s) in enumerate(itertools.product(caps, POWER_ERRORS, SENSOR_LAGS_S)):
            policy = load_policy(f"cap:watts={cap},target_share=1")
            plan, world, _ = set_up(policy, find_board(name), INT4_RATES, power_error=error)
            world = replace(world, workload=workload, lag_s=lag_s, seed=seed)
            *governed, (top_clock, _), (best_clock, _) = compare(plan, world)
            if not best_clock.worst_watts <= cap < top_clock.worst_watts:
                continue  # every clock holds the cap, or none does
            for _, trace in governed:
                watts = trace.window_means() if workload == "steady" else trace.burst_means()
                shares_of_cap.extend(watts / cap)
            (rate_free, _), (rate_held, _) = governed
            speeds_rate_free.append(rate_free.tokens_per_s / best_clock.tokens_per_s)
            speeds_rate_held.append(rate_held.tokens_per_s / best_clock.tokens_per_s)
    return [workload, str(len(speeds_rate_held)), span(shares_of_cap), span(speeds_rate_held), span(speeds_rate_free)]


def main() -> None:
    rows = [
        steady_figures("orin-nano-8", "cap:nvpmodel=15W", at_top_clock=True),
        steady_figures("orin-nano-8", "cap:watts=15,rate_floor=dense"),
        steady_figures("orin-nano-8", "cap:watts=15,rate_floor=dense,memory_mhz=auto"),
        steady_figures("agx-orin-64", "cap:nvpmodel=30W", at_top_clock=True),
        steady_figures("agx-orin-64", "cap:watts=30,rate_floor=dense"),
    ]
    print_table(rows, ("Board", "Policy", "Tokens/s", "Watts", "J a token"))
    rows = [cap_figures(workload) for workload in ("steady", "bursts", "back-to-back")]
    print_table(rows, ("Load", "Cases", "Of the cap", "Speed, rate held", "Speed, rate free"))


if __name__ == "__main__":
    main()
