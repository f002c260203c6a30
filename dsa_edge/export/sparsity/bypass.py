"""Whether skipping whole FFN blocks beats the channel gate alone, rung by rung, at equal bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Bypass, BypassRung, Rung
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.tensors import Array, total_bytes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.recipe import BypassSettings
from dsa_edge.export.sparsity.cliffs import divergences
from dsa_edge.export.sparsity.ladder import Quantiles, measure_gates
from dsa_edge.ops.step import NEVER, Sparsity
from dsa_edge.progress import Progress

_FIT_ROUNDS = 2
_PROBED_WINDOWS, _PROBED_TOKENS = 4, 128
_MARGIN = 0.97  # of the KL. The held-out text is short, and the best of several shares is taken


def check_blocks(settings: BypassSettings, architecture: Architecture, highest_rate: float) -> None:
    layers = _layers(architecture)
    if beyond := [layer for layer in (*settings.keep, *settings.skip) if layer not in layers]:
        raise DsaEdgeError(f"The recipe's bypass names block {beyond[0]}. Choose from {layers[0]} to {layers[-1]}.")
    left = 1 - _weights(architecture)[np.isin(layers, settings.skip)].sum()
    if left < highest_rate:
        raise DsaEdgeError(
            f"The blocks that the recipe skips leave a rate of {left:.2f}, under its rung {highest_rate}. "
            "Skip fewer, or lower the ladder."
        )


def _layers(architecture: Architecture) -> list[int]:
    """Returns the layer of each feed-forward block, by which recipes and cutoffs name it."""
    return [block.layer for block in architecture.blocks_of(Mlp)]


def _weights(architecture: Architecture) -> Array:
    """Returns each feed-forward block's share of the layers' weights."""
    sizes = [sum(p.inputs * p.outputs for p in block.projections) for block in architecture.blocks_of(Mlp)]
    return np.array(sizes, np.float64) / architecture.layer_weights


def level_gates(model: Simulation, windows: Tensor, costs: Tensor) -> Tensor:
    """Shifts each of the model's gates, and `costs`, to predict on average its block's true KL for each weight saved.

    The size of a change ranks the tokens of one block, but not the blocks. So each is skipped for real.
    """
    layers, dense = model.architecture.layers, Gate(0.0)
    probes = [
        Gate(0.0, cutoffs=Sparsity().forcing((), [layer], layers).cutoffs) for layer in _layers(model.architecture)
    ]
    model.run(windows[:_PROBED_WINDOWS, :_PROBED_TOKENS], [dense, *probes], "Skipping each block")
    true = np.log(divergences(model, dense, probes).clip(1e-9) / _weights(model.architecture))
    shifts = torch.tensor(true, dtype=torch.float32) - (costs.logsumexp(dim=1) - math.log(costs.shape[1]))
    for block, shift in zip(model.architecture.blocks_of(Mlp), shifts.tolist(), strict=True):
        model.tensors[f"{block.prefix}.bypass.second"][-1] += shift
    return costs + shifts[:, None]


def plain_kl(ladder: Sequence[Rung], rate: float) -> float:
    """Between rungs, and a little past the lowest, KL grows about exponentially."""
    rates, logs = [rung.counted_rate for rung in ladder[::-1]], np.log([rung.kl + 1e-9 for rung in ladder[::-1]])
    beyond = (logs[0] - logs[1]) / (rates[1] - rates[0] + 1e-9) * max(0, rates[0] - rate)
    return float(np.exp(np.interp(rate, rates, logs) + beyond))


@dataclass(frozen=True)
class Trial:
    model: Simulation  # with the gates among its tensors
    quantiles: Quantiles
    ungated: Sequence[str]
    ladder: Sequence[Rung]
    costs: Tensor  # [blocks, tokens], as predicted for the calibration text

    def judge(self, settings: BypassSettings, held_out: Tensor, source: Network, progress: Progress) -> Bypass | None:
        """None where no rung would use it, since the gates cost time on every rung."""
        rates = [rung.rate for rung in self.ladder[1:]]
        template, tried = self.measure(settings, rates, held_out, source, progress)
        best = [min((r for r in tried if r.rate == rate), key=lambda r: r.kl / r.plain_kl) for rate in rates]
        if any(rung.used for rung in best):
            return template.model_copy(update={"ladder": best})
        losses = ", ".join(f"{rung.kl:.3f} against {rung.plain_kl:.3f}" for rung in best)
        progress.note(f"Bypass wins on no rung (KL {losses}), so the bundle has no such gates.")
        return None

    def measure(
        self, settings: BypassSettings, rates: Sequence[float], windows: Tensor, source: Network, progress: Progress
    ) -> tuple[Bypass, list[BypassRung]]:
        """Every share at every rate."""
        architecture = self.model.architecture
        mlps = architecture.blocks_of(Mlp)
        cliffs = {
            block.layer for block in mlps for p in block.projections if f"{block.prefix}.{p.name}" in self.ungated
        }
        one_gate = mlps[0].own_tensors()
        parameters = sum(math.prod(spec.shape) for spec in one_gate.values())
        keep = sorted({*settings.keep, *cliffs} - set(settings.skip))
        template = Bypass(parameters=parameters, keep=keep, skip=settings.skip, ladder=[])
        free = to_numpy(self.costs)[~np.isin(_layers(architecture), [*keep, *settings.skip])]
        cutoffs = [float(np.quantile(free, share)) if share and free.size else NEVER for share in settings.shares]
        cases = [(rate, cutoff) for rate in rates for cutoff in cutoffs]
        gates = self._fit([(rate, template.cutoffs(cutoff, architecture.layers)) for rate, cutoff in cases])
        by_rate = [(rate, gate) for (rate, _), gate in zip(cases, gates, strict=True)]
        rising = self.ladder[::-1]
        for rate, gate in by_rate:
            gate.head_threshold = float(np.interp(rate, [r.rate for r in rising], [r.head_threshold for r in rising]))
        measured, tried = measure_gates(self.model, by_rate, windows, source, progress), []
        gates_rate = len(mlps) * total_bytes(one_gate) / (architecture.layer_weights / 2)
        scales_per_code_byte = total_bytes(mlps[0].tensors(), "scales") / total_bytes(mlps[0].tensors(), "codes")
        for (_, cutoff), gate, rung in zip(cases, gates, measured, strict=True):
            bypassed = np.array([gate.bypassed[block.layer] for block in mlps])
            unread_scales = float(bypassed @ _weights(architecture)) * scales_per_code_byte
            equal = rung.counted_rate + gates_rate - unread_scales
            plain = plain_kl(self.ladder, equal)
            used = settings.use == "always" or rung.kl < _MARGIN * plain
            facts = {**dict(rung), "cutoff": cutoff, "share": bypassed.mean(), "equal_rate": equal, "plain_kl": plain}
            tried.append(BypassRung(**facts, used=used))
        return template, tried

    def _fit(self, cases: Sequence[tuple[float, tuple[float, ...]]]) -> list[Gate]:
        """The channel gate's threshold makes up the rest of each rate."""
        rates, weights = np.array([rate for rate, _ in cases]), _weights(self.model.architecture)
        costs = to_numpy(self.costs)
        layers = _layers(self.model.architecture)
        left = np.array([1 - (costs < np.array(cutoffs)[layers, None]).mean(axis=1) @ weights for _, cutoffs in cases])
        aims = rates / left
        for remaining in range(_FIT_ROUNDS, -1, -1):
            thresholds = self.quantiles.thresholds(list(aims), self.ungated)
            gates = [
                Gate(threshold, cutoffs=cutoffs) for threshold, (_, cutoffs) in zip(thresholds, cases, strict=True)
            ]
            if remaining:
                self.model.run(self.quantiles.windows, gates, "Fitting the ladder with bypass")
                aims += (rates - [gate.rate for gate in gates]) / left
        return gates
