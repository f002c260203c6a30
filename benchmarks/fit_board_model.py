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
    """Returns the model's relative errors in the point's time and watts, where the point has them."""
    draw = BOARDS[point["board"]].draw
    mhz = float(point["gpu_mhz"])
    memory_watts = constants.top_memory_watts if draw.bus_bits == 128 else 0
    model = BoardModel(
        draw.model_copy(update={"gain": constants.gains[point["board"]], "top_memory_watts": memory_watts}),
        int(point["sms"]),
        float(point["memory_mhz"]),
        float(point["gb"]),
        constants.programs[point["program"]],
        constants.silicon,
    )
    idle = float(point["idle_watts"] or draw.idle_watts)
    modelled = {"ms": 1e3 * model.token_s(mhz), "watts": idle + model.decode_watts(mhz)}
    return {name: value / float(point[name]) - 1 for name, value in modelled.items() if point[name]}


def fitted_errors(constants: Constants) -> list[float]:
    return [error for point in POINTS if not point["held_out"] for error in errors(constants, point).values()]


def fit() -> Constants:
    """Fits what all boards share, and then the watts of the memory's top step with the boards' own gains."""
    shared = _fit_shared()

    def unpack(values: np.ndarray) -> Constants:
        watts, *gains = values.tolist()
        return shared._replace(gains=dict(zip(shared.gains, gains, strict=True)), top_memory_watts=watts)

    return unpack(least_squares(lambda values: fitted_errors(unpack(values)), [1, *shared.gains.values()]).x)


def _fit_shared() -> Constants:
    programs = sorted({point["program"] for point in POINTS})
    boards = sorted({point["board"] for point in POINTS})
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


def error_rows(constants: Constants, label: str, points: list[dict[str, str]]) -> list[tuple[str, ...]]:
    rows = []
    for figure in ("ms", "watts"):
        sizes = [abs(errors(constants, point)[figure]) for point in points if point[figure]]
        rows.append((label, figure, str(len(sizes)), f"{np.mean(sizes):.1%}", f"{max(sizes):.1%}"))
    return rows


def main() -> None:
    constants = fit()
    held_out = [point for point in POINTS if point["held_out"]]
    rows = error_rows(constants, "fitted", [point for point in POINTS if not point["held_out"]])
    rows += error_rows(constants, "held out", held_out)
    for mhz in sorted({float(point["memory_mhz"]) for point in held_out}):
        points = [point for point in held_out if float(point["memory_mhz"]) == mhz]
        rows += error_rows(constants, f"held out, memory at {mhz:g}", points)
    print(*constants, sep="\n")
    print_table(rows, ("Points", "Figure", "Count", "Mean error", "Worst"))


if __name__ == "__main__":
    main()
