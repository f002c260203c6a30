"""Which projections take a prompt's products in INT8, where a GPU has twice the rate."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import rounded_rows
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.sparsity.ladder import divergences

_WINDOWS = 2
_TOKENS = 256
_HALVINGS = 4


class _Costs(Gate):
    """An ungated run, which predicts the KL that rounding each projection's inputs would cost."""

    def __init__(self) -> None:
        super().__init__(0.0)
        self.costs = dict[str, float]()

    def see_inputs(self, projection: str, x: Tensor, saliency: Tensor, row_bytes: int) -> None:
        errors = (rounded_rows(x) - x)[:, 1:] * saliency[..., : x.shape[-1]]
        self.costs[projection] = self.costs.get(projection, 0.0) + row_bytes * float(errors.square().sum())


def choose_int8_prefill(model: Simulation, windows: Tensor, max_kl: float) -> list[str]:
    """Returns as many projections as move the model by at most `max_kl` in INT8, were every row a prompt's.

    A row has one scale, so a few outliers leave its other inputs few levels. Projections are ranked by what that should
    cost for each weight, and the KL is then measured.
    """
    architecture = model.architecture
    if architecture.blocks[0].format.scale_type != "int8" or not max_kl:
        return []
    windows = windows[:_WINDOWS, :_TOKENS]
    exact = _Costs()
    model.run(windows, [exact], "Ranking projections for INT8 prefill")
    weights = {name: projection.active_weights for name, projection in architecture.projections.items()}
    ranked = sorted(weights, key=lambda name: exact.costs[name] / weights[name])
    shares = np.cumsum([weights[name] for name in ranked]) / architecture.layer_weights

    def first(share: float) -> list[str]:
        return ranked[: np.searchsorted(shares, share + 1e-9)]

    def is_close(names: Collection[str]) -> bool:
        probe = Gate(0.0, in_int8=names)
        model.run(windows, [probe], "Trying INT8 prefill")
        return bool(divergences(model, exact, [probe])[0] <= max_kl)

    share = 1.0 if is_close(ranked) else 0.0
    for step in 0.5 ** np.arange(1, 1 + _HALVINGS) if share < 1 else ():
        share += step * is_close(first(share + step))
    return first(share)
