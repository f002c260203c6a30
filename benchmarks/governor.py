"""The governor's figures in docs/power.md, all on a simulated board: `python -m benchmarks.governor`."""

import itertools
import os
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dsa_edge.cli.console import print_table
from dsa_edge.evaluate.shapes import SHAPES, default_ladder, default_modes
from dsa_edge.export.preview import preview
from dsa_edge.export.recipe import load_recipe
from dsa_edge.ops.step import Sparsity
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.simulation import compare, governed, outcome, run, set_up
from dsa_edge.runtime.steering import Steering
from tests.support.jetson import SimulatedBoard

CAPS = {"agx-orin-64": (22, 25, 28, 31), "orin-nano-8": (10.5, 11.5, 12.5, 13.5)}
MEMORY_CAPS = {"orin-nano-8": (8, 10, 12, 15, 17), "orin-nx-16": (15, 20), "agx-orin-64": (18, 25)}
ERRORS, LAGS_S = (-0.2, 0, 0.2), (0.1, 0.28, 0.45)
COST_S, TOKEN_S = 30, 0.02
MODES = {name: mode.rate for name, mode in default_modes().items()}
RATES = Rates(default_ladder(), MODES, MODES["adaptive"])


def mode_figures(name: str, mode: str, watts: float) -> list[list[str]]:
    """A stock mode at its top clock, beside the fastest mode under a cap of the same watts, with the rate held."""
    rows = []
    for label, policy, row in ((mode, f"cap:nvpmodel={mode}", -2), ("a cap", f"cap:watts={watts},rate_floor=dense", 0)):
        plan, world, _ = set_up(load_policy(policy), find_board(name), RATES)
        steady, prompts = (compare(plan, replace(world, workload=w))[row][0] for w in ("steady", "long-prompts"))
        figures = f"{steady.tokens_per_s:.1f}", f"{steady.mean_watts:.1f}", f"{steady.joules_per_token:.3f}"
        rows.append([name, label, *figures, f"{prompts.worst_watts or 0:.1f}"])
    return rows


def memory_figures(name: str, watts: float, ours: bool) -> list[str]:
    """`memory_mhz: auto` beside the same cap without it, with the rate held, on our kernels or llama.cpp's."""
    rates = preview(SHAPES["smollm2-1.7b"], load_recipe(), cache="fp16").rates("adaptive", 512) if ours else RATES
    row = [name, "ours" if ours else "llama.cpp's", f"{watts:g}"]
    for memory in ("null", "auto"):
        policy = load_policy(f"cap:watts={watts},rate_floor=dense,memory_mhz={memory}")
        plan, world, _ = set_up(policy, find_board(name), rates)
        found = outcome("", run(world, governed(plan), rates.asked), world)
        figures = f"{found.tokens_per_s:.1f}", f"{found.mean_watts:.1f}", f"{found.joules_per_token:.3f}"
        row += [f"{world.model.memory_mhz:g}", *figures]
    return row


def cap_figures(workload: str) -> list[str]:
    means, held, free, changes = [], [], [], []
    for name, caps in CAPS.items():
        board = find_board(name)
        for seed, (cap, error, lag_s) in enumerate(itertools.product(caps, ERRORS, LAGS_S)):
            plan, world, _ = set_up(load_policy(f"cap:watts={cap},target_share=1"), board, RATES, power_error=error)
            world = replace(world, workload=workload, lag_s=lag_s, seed=seed)
            *ours, (top, _), (best, _) = compare(plan, world)
            if not best.worst_watts <= cap < top.worst_watts:
                continue  # every clock holds the cap, or none does
            for found, trace in ours:
                means += list((trace.window_means() if workload == "steady" else trace.burst_means()) / cap)
                changes.append(found.clock_changes_per_s)
            free.append(ours[0][0].tokens_per_s / best.tokens_per_s)
            held.append(ours[1][0].tokens_per_s / best.tokens_per_s)
    spans = (f"{min(values):.1%} to {max(values):.1%}, mean {np.mean(values):.1%}" for values in (means, held, free))
    return [workload, str(len(held)), *spans, f"{max(changes):.2f}"]


def neighbour_figures(watts: float) -> list[str]:
    """Short answers under `agx-orin-25w`, while for two minutes another program adds `watts` at the top clock."""
    plan, world, _ = set_up(load_policy("agx-orin-25w"), find_board("agx-orin-64"), RATES)
    start_s, end_s = 30, 150

    def others(time: float, mhz: float) -> float:
        return watts * mhz / plan.steps[-1] if start_s < time < end_s else 0

    trace = run(replace(world, workload="bursts", seconds=210, others=others), governed(plan), RATES.asked)
    means = trace.window_means()
    later = means[len(means) * (start_s + 30) // 210 :]
    resting = [piece for piece in trace.slices if piece.ceiling_mhz]
    ceiling = f"{resting[len(resting) // 2].mhz:g}" if resting else "none"
    lifted = f"{resting[-1].start - end_s:.0f}" if resting else ""
    return [f"{watts:g}", ceiling, f"{means.max():.1f}", f"{later.max():.1f}", lifted]


def cost(name: str, settings: PowerSettings, board: SimulatedBoard) -> list[str]:
    """A sleep stands for the GPU, and answers are 75 tokens. The CPU time is that of every thread but this one."""
    ladder, waits = [Sparsity(rate=rate) for rate in default_ladder()], []
    with closing(Steering(settings, ladder, default_modes(), ladder[2])) as steering:
        began, others_s = time.monotonic(), time.process_time() - time.thread_time()
        for token in range(round(COST_S / TOKEN_S)):
            if token % 75 == 0:
                steering.end()
                steering.begin(50, ladder[2])
            if token % 10 == 0:
                board.set_watts("VDD_GPU_SOC", 18 + token % 70 / 100)
            started = time.perf_counter()
            steering.sparsity(ladder[2])
            steering.count(0.74, TOKEN_S)
            waits.append(time.perf_counter() - started)
            time.sleep(TOKEN_S)
        share = (time.process_time() - time.thread_time() - others_s) / (time.monotonic() - began)
    return [name, f"{share:.2%}", f"{1e6 * np.median(waits):.0f}", f"{1e6 * np.quantile(waits, 0.99):.0f}"]


def main() -> None:
    with TemporaryDirectory() as folder:
        board, policy = SimulatedBoard(Path(folder)), load_policy("cap")
        os.environ["DSA_EDGE_ROOT"] = folder
        runs = {"cap": PowerSettings(policy), "cap, with a log": PowerSettings(policy, Path(folder, "power.csv"))}
        rows = [cost(name, settings, board) for name, settings in runs.items()]
    print_table(rows, ("Policy", "Of one core", "Median us a token", "99th percentile"))
    headers = "Load", "Cases", "Of the cap", "Speed, rate held", "Speed, rate free", "Most changes/s"
    print_table(map(cap_figures, ("steady", "bursts", "back-to-back")), headers)
    rows = [*mode_figures("orin-nano-8", "15W", 15), *mode_figures("agx-orin-64", "30W", 30)]
    print_table(rows, ("Board", "Held by", "Tokens/s", "Watts", "J a token", "Worst W, long prompts"))
    headers = "Another program, W", "Ceiling, MHz", "Worst W", "Worst W after 30 s", "Lifted after, s"
    print_table(map(neighbour_figures, (10, 20, 30)), headers)
    cases = [(name, watts, ours) for ours in (True, False) for name, caps in MEMORY_CAPS.items() for watts in caps]
    each = "Memory MHz", "Tokens/s", "Watts", "J a token"
    print_table(
        itertools.starmap(memory_figures, cases), ("Board", "Kernels", "Cap", *each, *(f"auto: {h}" for h in each))
    )


if __name__ == "__main__":
    main()
