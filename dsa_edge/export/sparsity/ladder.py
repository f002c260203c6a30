"""The ladder: the thresholds that give each activation rate, what must stay ungated, and what each rung costs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Expected, HeadSettings, Rung
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.evaluate.histogram import ScoreHistogram
from dsa_edge.evaluate.windows import passage_tokens
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.gate import Gate, shared_sizes
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import PackedNetwork, Simulation, best_of_buckets
from dsa_edge.export.recipe import Recipe
from dsa_edge.ops.step import CHECK_CHANCES
from dsa_edge.runtime.tokenizer import Tokenizer

_FIT_WINDOWS = 4
_SAMPLE_STRIDE = 61  # of the scores, for their quantiles; a prime, so that it meets every channel
_EXPECTED_TOKENS = 64
_EXPECTED_ROWS = 8
_EXPECTED_CHOICES = 32
NEVER_SKIPPED = 1e20  # a saliency that passes any threshold
_FIRST_GROUPS = 4  # in the whole model's cost, a cliff could hide among the rest
_CLIFF_WINDOWS = 4  # the harm varies much between windows, so take several short ones
_CLIFF_TOKENS = 192
_TOLERATED_RATIO = 2.5
_TOLERATED_KL = 0.01
_MOST_CLIFFS = 8  # with more than this many, the prediction is what is wrong
_HEAD_ROWS = 256
_CACHE_WINDOWS = 1
_CACHE_TOKENS = 256


class Quantiles(Gate):
    """An ungated run, which samples the scores: the rows' own, and those of rows that share a choice."""

    observes_whole = True

    def __init__(self, model: Simulation, windows: Tensor) -> None:
        super().__init__(0.0)
        self.graded = model.architecture.graded
        self._of_experts = {name for name, one in model.architecture.projections.items() if one.experts}
        self.own = ScoreHistogram()
        self.shared = ScoreHistogram()
        self.windows = windows[:_FIT_WINDOWS]
        model.run(self.windows, [self], "Calibrating the gate")

    def observe(self, projection: str, scores: Tensor, keep: Tensor, row_bytes: int) -> None:
        self.own.add(projection, to_numpy(scores.flatten()[::_SAMPLE_STRIDE]), row_bytes)
        if self.graded:
            shared = scores if projection in self._of_experts else shared_sizes(scores, CHECK_CHANCES)
            self.shared.add(projection, to_numpy(shared.flatten()[::_SAMPLE_STRIDE]), row_bytes)

    def thresholds(self, rates: Sequence[float], ungated: Sequence[str] = ()) -> list[float]:
        """Returns the thresholds that would give the rates, if no gate changed another's inputs."""
        return list(map(self.own.curve(ungated).threshold_for, rates))


def with_checks(ladder: Sequence[Rung], quantiles: Quantiles, ungated: Sequence[str]) -> list[Rung]:
    """Gives each rung of a graded model the threshold at which rows that share a choice keep its KL.

    It matches the costs that the scores predict. Their errors are common to both sides, and far less noisy than the KL
    of a few windows.
    """
    if not quantiles.graded:
        return list(ladder)
    own = quantiles.own.curve(ungated)
    shared = quantiles.shared.curve(ungated)
    fitted = [ladder[0]]
    for rung in ladder[1:]:
        cost = np.interp(rung.threshold, own.scores, own.costs)
        threshold = min(float(np.interp(cost, shared.costs, shared.scores)), rung.threshold)
        fitted.append(rung.model_copy(update={"check_threshold": threshold, "check_rate": shared.rate_at(threshold)}))
    return fitted


def fit_thresholds(
    model: Simulation, quantiles: Quantiles, rates: Sequence[float], ungated: Sequence[str] = ()
) -> dict[float, float]:
    """Corrects the quantiles for how earlier gates shift the later ones' inputs."""
    probes = sorted({min(rates), float(np.median(rates))})
    gates = [Gate(threshold) for threshold in quantiles.thresholds(probes, ungated)]
    model.run(quantiles.windows, gates, "Fitting the ladder")
    counted = [gate.rate for gate in gates]
    shifts = np.interp(rates, [*counted, 1], [*np.subtract(probes, counted), 0])
    return dict(zip(rates, quantiles.thresholds(list(np.add(rates, shifts)), ungated), strict=True))


def measure_rungs(
    model: Simulation, by_rate: Sequence[tuple[float, Gate]], windows: Tensor, source: Network
) -> list[Rung]:
    """Scores each rate's gate against the source model, on windows that nothing was fitted to."""
    gates = [gate for _, gate in by_rate]
    model.run(windows, gates, "Running the rungs")
    states = list(source.embed(windows).split(1))
    for layer in source.layers:
        states = [layer(hidden) for hidden in states]
    kls = np.zeros(len(gates))
    agreed = np.zeros(len(gates))
    for index in model.progress.track(range(len(windows)), "Scoring the rungs"):
        truth = source.logits(states[index][0, :-1]).log_softmax(dim=-1)
        for number, gate in enumerate(gates):
            logits = model.network.two_stage_logits(gate.hidden[index][0, :-1], gate.head_threshold)
            kls[number] += _kl(truth, logits) / len(windows)
            agreed[number] += int((truth.argmax(dim=-1) == logits.argmax(dim=-1)).sum())
    return [
        Rung(
            rate=rate,
            threshold=float(gate.threshold),
            counted_rate=gate.rate,
            kl=max(kl, 0),
            top1=count / windows[:, 1:].numel(),
            head_threshold=gate.head_threshold,
            head_rate=float((model.network.head_scores(torch.cat(gate.hidden)) >= gate.head_threshold).double().mean()),
        )
        for (rate, gate), kl, count in zip(by_rate, kls.tolist(), agreed.tolist(), strict=True)
    ]


def expected_outputs(model: Simulation, tokenizer: Tokenizer, threshold: float) -> Expected:
    """Returns what a sound back end computes for the start of the fixed passage."""
    window = torch.tensor([passage_tokens(tokenizer, min(_EXPECTED_TOKENS, model.architecture.max_context))])
    dense = Gate(0.0)
    gated = Gate(threshold)
    model.run(window, [dense, gated], "Storing expected outputs")
    log_probabilities = model.network.two_stage_logits(dense.hidden[0][0, -_EXPECTED_ROWS:]).log_softmax(dim=-1)
    values, tokens = log_probabilities.topk(min(_EXPECTED_CHOICES, model.architecture.vocabulary))
    return Expected(
        tokens=window[0].tolist(),
        likeliest=tokens.tolist(),
        log_probabilities=values.tolist(),
        threshold=threshold,
        activation_rate=gated.rate,
    )


class _Probe(Gate):
    predicted = 0.0

    def observe(self, projection: str, scores: Tensor, keep: Tensor, row_bytes: int) -> None:
        """Predicts the KL: skipping a row of codes should cost its score's square, times its bytes."""
        if self.only and projection in self.only:
            self.predicted += float(scores.masked_fill(keep, 0).square().sum(dim=-1).mean()) * row_bytes


def find_cliffs(model: Simulation, windows: Tensor, threshold: float) -> list[str]:
    """Finds the projections that break when gated.

    Saliency predicts a gate's KL from gradients, which cannot see a cliff. So groups of projections are gated for
    real, and any group that costs far more than predicted is halved.
    """
    windows = windows[:_CLIFF_WINDOWS, :_CLIFF_TOKENS]
    dense = Gate(0.0)
    names = list(model.architecture.projections)
    groups = _split(names, _FIRST_GROUPS)
    found = dict[str, float]()
    while groups:
        probes = [_Probe(threshold, group) for group in groups]
        model.run(windows, probes if dense.hidden else [dense, *probes], f"Probing {len(probes)} groups for cliffs")
        costs = divergences(model, dense, probes)
        excess = costs - [_TOLERATED_RATIO * probe.predicted / len(windows) + _TOLERATED_KL for probe in probes]
        suspects = [(groups[i], excess[i]) for i in np.argsort(-excess)[:_MOST_CLIFFS] if excess[i] > 0]
        found |= {group[0]: harm for group, harm in suspects if len(group) == 1}
        groups = [half for group, _ in suspects if len(group) > 1 for half in _split(group, 2)]
    worst = sorted(found, key=lambda name: -found[name])[: min(_MOST_CLIFFS, len(names) // 4)]
    return [name for name in names if name in worst]


def _split(names: list[str], parts: int) -> list[list[str]]:
    size = ceil_div(len(names), parts)
    return [names[start : start + size] for start in range(0, len(names), size)]


def divergences(model: Simulation, dense: Gate, probes: Sequence[Gate]) -> Array:
    costs = np.zeros(len(probes))
    for index, hidden in enumerate(dense.hidden):
        truth = torch.log_softmax(model.network.logits(hidden[0]), dim=-1)
        for number, probe in enumerate(probes):
            costs[number] += _kl(truth, model.network.logits(probe.hidden[index][0])) / len(dense.hidden)
    return costs


def _kl(truth: Tensor, logits: Tensor) -> float:
    """Returns the rows' mean KL from `truth`, which has the logarithms of probabilities."""
    return float((truth - logits.log_softmax(dim=-1)).mul_(truth.exp()).sum(dim=-1).mean())


def fit_head(
    tensors: Tensors, architecture: Architecture, states: Tensor, settings: HeadSettings
) -> tuple[Architecture, Tensors]:
    """Gives the model the recipe's head. `states` are [rows, hidden] final states of the dense model.

    The scan's error matters only for tokens that are not scored again. So an input's saliency is the size of its
    weights to those tokens, each counted by its probability.
    """
    architecture = architecture.with_options(head_buckets=settings.buckets, gated_head=settings.gated)
    if not settings.gated:
        return architecture, tensors
    network = PackedNetwork(tensors, architecture)
    chances = network.logits(states[-_HEAD_ROWS:]).softmax(dim=-1)
    missed = chances.scatter_(1, best_of_buckets(chances, architecture.head.buckets), 0).mean(dim=0)
    missed += 0.01 * missed.mean() + 1e-12  # other text has other tokens
    saliency = (missed / missed.sum() @ network.head.square_()).sqrt()
    return architecture, tensors | {f"{architecture.head.name}.saliency": to_numpy(saliency)}


def head_threshold(model: Simulation, run: Gate, head_rate: float) -> float:
    """Returns the threshold at which the scan reads that share of its weights, for the final states of a gate's run."""
    scores = model.network.head_scores(torch.cat(run.hidden))
    return float(np.quantile(to_numpy(scores), 1 - head_rate)) if head_rate < 1 else 0.0


def choose_cache(model: Simulation, windows: Tensor, recipe: Recipe) -> Architecture:
    """Chooses the cache's type. INT8's one scale for a whole key suits no keys with a few huge channels."""
    if recipe.cache == "fp16":
        return model.architecture
    architecture = model.architecture.with_options(cache_type="int8")
    exact = Gate(0.0)
    rounded = Gate(0.0)
    sample = windows[:_CACHE_WINDOWS, :_CACHE_TOKENS]
    model.run(sample, [exact], "Trying the FP16 cache")
    Simulation(model.tensors, architecture, model.progress).run(sample, [rounded], "Trying the INT8 cache")
    [kl] = divergences(model, exact, [rounded])
    if kl > recipe.max_cache_kl:
        model.progress.note(f"The cache stays FP16, since INT8 moves this model by a KL of {kl:.4f}.")
        return model.architecture
    return architecture
