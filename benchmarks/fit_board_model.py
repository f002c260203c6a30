"""Fit the board model to board_points.csv, and print the constants and the errors. It needs SciPy."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from dsa_edge.cli.console import print_table
from dsa_edge.power.hardware.boards import load_boards
from dsa_edge.power.model import BoardModel, ChipCoefficients, RuntimeCoefficients


def read_points(name: str) -> list[dict[str, str]]:
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


POINTS = read_points("board_points.csv")
BOARDS = load_boards()
_PULL = 0.01  # towards the first guess, which settles what the points leave open


class Constants(NamedTuple):
    silicon: ChipCoefficients
    programs: dict[str, RuntimeCoefficients]
    gains: dict[str, float]
    top_memory_watts: float = 0  # of the boards with a bus of 128 bits. The others were measured at one step only


def errors(constants: Constants, point: dict[str, str]) -> dict[str, float]:
    """The model's ms and watts against a point's, as shares."""
    draw, mhz = BOARDS[point["board"]].draw, float(point["gpu_mhz"])
    memory_watts = constants.top_memory_watts * (draw.bus_bits == 128)
    model = BoardModel(
        draw.model_copy(update={"gain": constants.gains[point["board"]], "top_memory_watts": memory_watts}),
        *(int(point["sms"]), float(point["memory_mhz"]), float(point["gb"])),
        *(constants.programs[point["program"]], constants.silicon),
    )
    idle = float(point["idle_watts"] or draw.idle_watts)
    modelled = {"ms": 1e3 * model.token_s(mhz), "watts": idle + model.decode_watts(mhz)}
    return {name: value / float(point[name]) - 1 for name, value in modelled.items() if point[name]}


def fitted_errors(constants: Constants) -> list[float]:
    return [error for point in POINTS if not point["held_out"] for error in errors(constants, point).values()]


def fit() -> Constants:
    """What all boards share comes first. The memory's top step is then fitted with the boards' own gains."""
    shared = _fit_shared()

    def unpack(values: np.ndarray) -> Constants:
        watts, *gains = values.tolist()
        return shared._replace(gains=dict(zip(shared.gains, gains, strict=True)), top_memory_watts=watts)

    return unpack(least_squares(lambda values: fitted_errors(unpack(values)), [1, *shared.gains.values()]).x)


def _fit_shared() -> Constants:
    programs, boards = (sorted({point[key] for point in POINTS}) for key in ("program", "board"))
    guess = np.log([0.9, 1, 0.7, 2, 0.15, *[0.1, 2, 4] * len(programs), *[1] * len(boards)])

    def unpack(logs: np.ndarray) -> Constants:
        values = iter(np.exp(logs).tolist())
        silicon = ChipCoefficients(*(next(values) for _ in ChipCoefficients._fields))
        by_program = {
            name: RuntimeCoefficients(*(next(values) for _ in RuntimeCoefficients._fields)) for name in programs
        }
        return Constants(silicon, by_program, dict(zip(boards, values, strict=True)))

    def residuals(logs: np.ndarray) -> list[float]:
        return [*fitted_errors(unpack(logs)), *_PULL * (logs - guess)]

    return unpack(least_squares(residuals, guess).x)


def main() -> None:
    constants, rows = fit(), []
    for held_out in ("", "yes"):
        for name in ("ms", "watts"):
            found = [abs(errors(constants, p)[name]) for p in POINTS if p["held_out"] == held_out and p[name]]
            kind = "held out" if held_out else "fitted"
            rows.append((kind, name, str(len(found)), f"{np.mean(found):.1%}", f"{max(found):.1%}"))
    for mhz in sorted({float(point["memory_mhz"]) for point in POINTS if point["held_out"]}):
        held = [errors(constants, p) for p in POINTS if p["held_out"] and float(p["memory_mhz"]) == mhz]
        for name in ("ms", "watts"):
            found = [abs(each[name]) for each in held if name in each]
            rows.append(
                (f"held out, memory at {mhz:g}", name, str(len(found)), f"{np.mean(found):.1%}", f"{max(found):.1%}")
            )
    print(*constants, sep="\n")
    print_table(rows, ("Points", "Figure", "Count", "Mean error", "Worst"))


if __name__ == "__main__":
    main()
