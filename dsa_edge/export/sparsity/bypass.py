"""Bypass: a small gate for each feed-forward block predicts what replacing it by its mean would cost a token.

The gates are kept only where skipping whole blocks beats the channel gate alone, at equal bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.manifest import Bypass, BypassRung, Rung
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.tensors import Array, Tensors, prefixed, total_bytes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import generator, to_numpy
from dsa_edge.export.model.blocks import mlp
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import Simulation, unpack_block
from dsa_edge.export.recipe import BypassSettings, Recipe
from dsa_edge.export.sparsity.ladder import Quantiles, divergences, measure_rungs
from dsa_edge.ops.step import NEVER, Sparsity

_LEARNING_RATE = 0.01
_RIDGE = 0.05  # a gate has about as many parameters as there are calibration tokens
_FIT_ROUNDS = 2
_PROBED_WINDOWS = 4
_PROBED_TOKENS = 128
_MARGIN = 0.97  # of the KL. The held-out text is short, and the best of several shares is taken


def _measure(module: mlp.Mlp, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the residual stream after the block, and the normed inputs and the costs of a window's later rows.

    A cost is the logarithm of how far the output is from its mean, beside the stream. Gradients would not do: they
    vanish in every block at once for a token that the model is sure of, and skipping them all ruins it.
    """
    gate_up, down = module.projections
    centred: dict[str, Tensor] = {}
    after = module(hidden, hook=centred.setdefault)
    change = functional.linear(centred[down.name], module.linears[down.name].weight)
    if down.post_norm:
        mean = module.linears[down.name].get_buffer("bias")
        nothing = torch.zeros_like(hidden)
        change = module.join(down, nothing, mean + change) - module.join(down, nothing, mean)
    costs = (change.square().sum(dim=-1) / module.stream(after).square().sum(dim=-1) + 1e-30).log()
    return after, module.inputs(gate_up, hidden, hidden)[0, 1:], costs[0, 1:]


def fit_gate(inputs: Tensor, costs: Tensor, units: int, steps: int, random: torch.Generator) -> dict[str, Tensor]:
    """Fits a gate's weights by least squares on the logarithm of the cost."""
    centre = inputs.mean(dim=0)
    spread = inputs.std(dim=0) + 1e-3
    x = (inputs - centre) / spread
    wanted = costs - costs.mean()
    first = 0.3 * torch.randn(units, x.shape[1], generator=random) / x.shape[1] ** 0.5
    first_bias = torch.full((units,), 0.5)
    second = 0.3 * (-1.0) ** torch.arange(units)
    last = torch.zeros(1)

    with torch.enable_grad():
        groups = [{"params": [first.requires_grad_()], "lr": 3 * _LEARNING_RATE / x.shape[1] ** 0.5}]
        groups += [{"params": [tensor.requires_grad_() for tensor in (first_bias, second, last)], "lr": _LEARNING_RATE}]
        optimizer = torch.optim.Adam(groups)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            optimizer.zero_grad()
            error = functional.relu(functional.linear(x, first, first_bias)) @ second + last - wanted
            loss = error.square().mean() + _RIDGE * (first.square().sum() + 0.1 * second.square().sum())
            loss.backward()
            optimizer.step()
            schedule.step()
    last = last + costs.mean()
    folded = (first / spread).half()
    parts = {"first": folded, "first_bias": first_bias - folded.float() @ centre, "second": torch.cat([second, last])}
    return prefixed("bypass", parts)


def distil_gates(model: Simulation, windows: Tensor, spared: int, recipe: Recipe) -> tuple[Simulation, Tensor]:
    """Returns the model with its gates, and the [blocks, tokens] that they predict for the first `spared` windows.

    They do not learn from those, unless there are too few others, so cutoffs fitted there hold on new text.
    """
    random = generator(recipe.seed)
    gates: Tensors = {}
    predictions = []
    rows = spared * (windows.shape[1] - 1)
    taught = slice(rows if len(windows) >= 2 * spared else 0, None)
    states = list(model.network.embed(windows).split(1))
    for block in model.progress.track(model.architecture.blocks, "Distilling the bypass gates"):
        module = unpack_block(model.tensors, model.architecture, block)
        if not isinstance(module, mlp.Mlp):
            states = [module(hidden) for hidden in states]
            continue
        after, inputs, costs = map(torch.cat, zip(*(_measure(module, hidden) for hidden in states), strict=True))
        states = list(after.split(1))
        gate = fit_gate(inputs[taught], costs[taught], module.block.gate_units, recipe.bypass.steps, random)
        gates |= prefixed(block.prefix, {name: to_numpy(weight) for name, weight in gate.items()})
        predictions.append(mlp.bypass_cost(gate, inputs[:rows]))
    gated = Simulation(model.tensors | gates, model.architecture.with_options(bypass=True), model.progress)
    return gated, _level_gates(gated, windows, torch.stack(predictions))


def check_blocks(settings: BypassSettings, architecture: Architecture, highest_rate: float) -> None:
    if architecture.has_experts and (settings.use != "never" or settings.keep):
        raise DsaEdgeError("A mixture of experts has no block bypass. Remove it from the recipe.")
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
    """Returns each feed-forward block's share of the layers' codes."""
    sizes = [sum(p.code_bytes for p in block.projections) for block in architecture.blocks_of(Mlp)]
    return np.array(sizes, np.float64) / architecture.code_bytes


def _level_gates(model: Simulation, windows: Tensor, costs: Tensor) -> Tensor:
    """Shifts each of the model's gates, and `costs`, to predict on average its block's true KL for each weight saved.

    The size of a change ranks the tokens of one block, but not the blocks. So each is skipped for real.
    """
    dense = Gate(0.0)
    skips = [Sparsity().forcing((), [layer], model.architecture.layers) for layer in _layers(model.architecture)]
    probes = [Gate(0.0, cutoffs=skip.cutoffs) for skip in skips]
    model.run(windows[:_PROBED_WINDOWS, :_PROBED_TOKENS], [dense, *probes], "Skipping each block")
    true = np.log(divergences(model, dense, probes).clip(1e-9) / _weights(model.architecture))
    shifts = torch.tensor(true, dtype=torch.float32) - (costs.logsumexp(dim=1) - math.log(costs.shape[1]))
    for block, shift in zip(model.architecture.blocks_of(Mlp), shifts.tolist(), strict=True):
        model.tensors[f"{block.prefix}.bypass.second"][-1] += shift
    return costs + shifts[:, None]


def plain_kl(ladder: Sequence[Rung], rate: float) -> float:
    """Interpolates the ladder's KL, which grows about exponentially between rungs and a little past the lowest."""
    rates = [rung.counted_rate for rung in ladder[::-1]]
    logs = np.log([rung.kl + 1e-9 for rung in ladder[::-1]])
    beyond = (logs[0] - logs[1]) / (rates[1] - rates[0] + 1e-9) * max(0, rates[0] - rate)
    return float(np.exp(np.interp(rate, rates, logs) + beyond))


@dataclass(frozen=True)
class Trial:
    model: Simulation  # with the gates among its tensors
    quantiles: Quantiles
    ungated: Sequence[str]
    ladder: Sequence[Rung]
    costs: Tensor  # [blocks, tokens], as predicted for the calibration text

    def judge(self, settings: BypassSettings, held_out: Tensor, source: Network) -> Bypass | None:
        """Picks each rung's best share. Returns None if no rung would use bypass, since the gates cost time on all."""
        rates = [rung.rate for rung in self.ladder[1:]]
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
        measured = measure_rungs(self.model, by_rate, held_out, source)
        tried = []
        gates_rate = len(mlps) * total_bytes(one_gate) / architecture.code_bytes
        scales_per_code_byte = total_bytes(mlps[0].tensors(), "scales") / total_bytes(mlps[0].tensors(), "codes")
        for (_, cutoff), gate, rung in zip(cases, gates, measured, strict=True):
            bypassed = np.array([gate.bypassed[block.layer] for block in mlps])
            unread_scales = float(bypassed @ _weights(architecture)) * scales_per_code_byte
            equal = rung.counted_rate + gates_rate - unread_scales
            plain = plain_kl(self.ladder, equal)
            used = settings.use == "always" or rung.kl < _MARGIN * plain
            facts = {**dict(rung), "cutoff": cutoff, "share": bypassed.mean(), "equal_rate": equal, "plain_kl": plain}
            tried.append(BypassRung(**facts, used=used))
        best = [min((r for r in tried if r.rate == rate), key=lambda r: r.kl / r.plain_kl) for rate in rates]
        if any(rung.used for rung in best):
            return template.model_copy(update={"ladder": best})
        losses = ", ".join(f"{rung.kl:.3f} against {rung.plain_kl:.3f}" for rung in best)
        self.model.progress.note(f"Bypass wins on no rung (KL {losses}), so the bundle has no such gates.")
        return None

    def _fit(self, cases: Sequence[tuple[float, tuple[float, ...]]]) -> list[Gate]:
        """Fits the channel gate's threshold to make up the rest of each rate."""
        rates = np.array([rate for rate, _ in cases])
        weights = _weights(self.model.architecture)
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
