"""Which products take a prompt, or an image, in INT8, where a GPU has twice the rate."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import rounded_rows
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.sparsity.ladder import divergences
from dsa_edge.export.vision.encoder import Encoder
from dsa_edge.progress import Progress

_WINDOWS = 2
_TOKENS = 256
_HALVINGS = 4
_MAX_FEATURE_ERROR = 0.06  # which moves SmolVLM's answers by a KL of about 0.001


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

    def is_close(names: Collection[str]) -> bool:
        probe = Gate(0.0, in_int8=names)
        model.run(windows, [probe], "Trying INT8 prefill")
        return bool(divergences(model, exact, [probe])[0] <= max_kl)

    return _cheapest(exact.costs, weights, is_close)


def with_int8_encoder(tensors: Tensors, architecture: Architecture, frame: Array, progress: Progress) -> Architecture:
    """Gives INT8 inputs to as many of the encoder's products as move its features by at most _MAX_FEATURE_ERROR."""
    vision = architecture.vision
    assert vision
    encoder = Encoder.of_bundle(tensors, architecture)
    weights = {spec.name: spec.inputs * spec.outputs for index in range(vision.layers) for spec in vision.layer(index)}
    costs = dict[str, float]()

    def encode(hook: Callable[[str, Tensor, Tensor], Tensor]) -> Tensor:
        encoder.hook = hook
        (features,) = map(encoder, progress.track([frame], "Trying INT8 in the encoder"))
        return features

    def measure(name: str, x: Tensor, matrix: Tensor) -> Tensor:
        costs[name] = _row_error(rounded_rows(x) @ matrix.T, x @ matrix.T) ** 2
        return x

    def is_close(names: Collection[str]) -> bool:
        features = encode(lambda name, x, _: rounded_rows(x) if name in names else x)
        return _row_error(features, exact) <= _MAX_FEATURE_ERROR

    exact = encode(measure)
    chosen = tuple(sorted(_cheapest(costs, weights, is_close)))
    return architecture.with_options(vision=vision.model_copy(update={"int8_rows": chosen}))


def _row_error(got: Tensor, exact: Tensor) -> float:
    """Returns the root mean square of the rows' relative errors, in which a few huge rows count no more than others."""
    return float(((got - exact).norm(dim=-1) / exact.norm(dim=-1).clamp_min(1e-30)).square().mean().sqrt())


def _cheapest(
    costs: Mapping[str, float], weights: Mapping[str, int], is_close: Callable[[list[str]], bool]
) -> list[str]:
    """Ranks products by their cost for each weight, and returns about the longest start of that list that is close."""
    ranked = sorted(weights, key=lambda name: costs[name] / weights[name])
    shares = np.cumsum([weights[name] for name in ranked]) / sum(weights.values())

    def first(share: float) -> list[str]:
        return ranked[: np.searchsorted(shares, share + 1e-9)]

    share = 1.0 if is_close(ranked) else 0.0
    for step in 0.5 ** np.arange(1, 1 + _HALVINGS) if share < 1 else ():
        share += step * is_close(first(share + step))
    return first(share)
