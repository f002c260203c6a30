"""Fit `plan`'s constants to kernel_points.csv, and print the errors: `python -m benchmarks.fit_kernel_model`."""

import math
from functools import cache

import numpy as np
from scipy.optimize import least_squares

from benchmarks.fit_board_model import read_points
from dsa_edge.cli.console import print_table
from dsa_edge.description.architecture import Architecture
from dsa_edge.evaluate.shapes import SHAPES, default_head_rate, transformer
from dsa_edge.export.preview import preview
from dsa_edge.export.recipe import load_recipe
from dsa_edge.power.model import ModelCost
from dsa_edge.runtime.costs import FITTED, Cycles, Shares, model_cost

POINTS = read_points("kernel_points.csv")
H100_MHZ = 1980  # its top clock, which it is taken to hold with so few SMs at work
_head_rate = cache(default_head_rate)


def sized(hidden: int, layers: int, heads: int, kv_heads: int, ffn: int, vocabulary: int = 151_936) -> Architecture:
    return transformer(hidden, (heads, kv_heads, 128), [ffn] * layers, vocabulary, max_context=32768, norm_epsilon=1e-6)


MODELS = {
    **SHAPES,
    "qwen3-0.6b": sized(1024, 28, 16, 8, 3072),
    "qwen3-4b": sized(2560, 36, 32, 8, 9728),
    "qwen3-8b": sized(4096, 36, 32, 8, 12288),
}


def exported(architecture: Architecture, cache: str | None = None) -> Architecture:
    return preview(architecture, load_recipe(), cache=cache).architecture


def cost_of(
    architecture: Architecture, budget: int | None, rate: float, context: int, cycles: Cycles = FITTED
) -> ModelCost:
    """Returns a token's cost at one rate, with the default recipe's head."""
    return model_cost(architecture, {rate: Shares(rate, _head_rate(rate))}, budget, context, cycles)


@cache
def _unit_costs(name: str, cache: str, budget: int | None, rate: float, context: int) -> list[ModelCost]:
    """Returns the cost of one unit of each constant. A cost is linear in them, so this is computed once."""
    sizes = exported(MODELS[name], cache)
    return [cost_of(sizes, budget, rate, context, Cycles(*row)) for row in np.eye(len(Cycles._fields))]


def modelled(constants: Cycles, point: dict[str, str]) -> float:
    """Returns the model's tokens/s at a point. On the card's own memory, all the time is put down to instructions."""
    rate = float(point["rate"])
    context = int(point["context"])
    sms = int(point["sms"])
    budget = int(point["budget"]) if point["budget"] else None
    units = _unit_costs(point["shape"], point["cache"], budget, rate, context)
    parallel, *others = np.dot(constants, [(u.megacycles[0], *u[3:6]) for u in units])
    cost = ModelCost(units[0].rates, units[0].gb, (parallel,), *others)
    if point["mode"] == "prefill":
        return context / cost.prefill_s(context, sms, H100_MHZ)
    return 1 / cost.gpu_s(rate, sms, H100_MHZ, float(point["ceiling"] or math.inf))


def error(constants: Cycles, point: dict[str, str]) -> float:
    return modelled(constants, point) / float(point["tokens_per_s"]) - 1


def fit() -> Cycles:
    def unpack(logs: np.ndarray) -> Cycles:
        return Cycles(*np.exp(logs).tolist())

    fitted = [point for point in POINTS if not point["held_out"]]
    guess = np.log([0.01, 0.01, 0.1, 1e5, 0.001, 0.5])
    return unpack(least_squares(lambda logs: [error(unpack(logs), point) for point in fitted], guess).x)


def main() -> None:
    print(fit())
    rows = []
    for point in POINTS:
        memory = "starved" if point["ceiling"] else "its own"
        setting = [point["shape"], point["sms"], memory, point["context"], point["mode"]]
        speeds = [point["tokens_per_s"], f"{modelled(FITTED, point):,.1f}", f"{error(FITTED, point):+.1%}"]
        rows.append([*setting, *speeds, "held out" if point["held_out"] else "fitted"])
    print_table(rows, ("Shape", "SMs", "Memory", "Context", "Mode", "Tokens/s", "Shipped model", "Error", ""))


if __name__ == "__main__":
    main()
