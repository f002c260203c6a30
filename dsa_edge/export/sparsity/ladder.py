"""The threshold that gives each activation rate, and what each costs in quality."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Expected, Rung
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.passage import passage_tokens
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_FIT_WINDOWS = 4
_SAMPLE_STRIDE = 61  # of the scores, for their quantiles; a prime, so that it meets every channel
_EXPECTED_TOKENS, _EXPECTED_ROWS, _EXPECTED_CHOICES = 64, 8, 32


class Quantiles(Gate):
    """An ungated run, which samples the scores."""

    def __init__(self, model: Simulation, windows: Tensor) -> None:
        super().__init__(0.0)
        self._samples: list[tuple[str, int, Tensor]] = []
        self.windows = windows[:_FIT_WINDOWS]
        model.run(self.windows, [self], "Calibrating the gate")

    def observe(self, projection: str, scores: Tensor, keep: Tensor, outputs: int) -> None:
        self._samples.append((projection, outputs, scores.flatten()[::_SAMPLE_STRIDE].to("cpu", copy=True)))

    def thresholds(self, rates: Sequence[float], ungated: Sequence[str] = ()) -> list[float]:
        """Those that would give the rates, if no gate changed another's inputs."""
        total = sum(outputs * len(sample) for _, outputs, sample in self._samples)
        gated = [(outputs, sample.numpy()) for name, outputs, sample in self._samples if name not in ungated]
        scores = np.concatenate([sample for _, sample in gated])
        order = scores.argsort(kind="stable")
        skipped = np.concatenate([np.full(len(sample), outputs / total) for outputs, sample in gated])[order].cumsum()
        return [float(value) for value in np.interp(1 - np.array(rates), skipped, scores[order])]


def fit_thresholds(
    model: Simulation, quantiles: Quantiles, rates: Sequence[float], ungated: Sequence[str] = ()
) -> list[float]:
    """The quantiles, corrected for how earlier gates shift the later ones' inputs."""
    probes = sorted({min(rates), float(np.median(rates))})
    gates = [Gate(threshold) for threshold in quantiles.thresholds(probes, ungated)]
    model.run(quantiles.windows, gates, "Fitting the ladder")
    counted = [gate.rate for gate in gates]
    shifts = np.interp(rates, [*counted, 1], [*np.subtract(probes, counted), 0])
    return quantiles.thresholds(list(np.add(rates, shifts)), ungated)


def measure_rungs(
    model: Simulation,
    thresholds: dict[float, float],
    windows: Tensor,
    source: Network,
    progress: Progress,
    head_thresholds: Mapping[float, float] | None = None,
) -> list[Rung]:
    """Score each rate's threshold against the source model, on windows that nothing was fitted to."""
    heads = head_thresholds or {}
    gates = [(rate, Gate(threshold, head_threshold=heads.get(rate, 0.0))) for rate, threshold in thresholds.items()]
    return measure_gates(model, gates, windows, source, progress)


def measure_gates(
    model: Simulation, by_rate: Sequence[tuple[float, Gate]], windows: Tensor, source: Network, progress: Progress
) -> list[Rung]:
    gates = [gate for _, gate in by_rate]
    model.run(windows, gates, "Running the rungs")
    states = list(source.embedding[windows].split(1))
    for layer in source.layers:
        states = [layer(hidden) for hidden in states]
    sums = [Divergence() for _ in gates]
    for index in progress.track(range(len(windows)), "Scoring the rungs"):
        reference, targets = to_numpy(source.logits(states[index][0, :-1])), to_numpy(windows[index, 1:])
        for total, gate in zip(sums, gates, strict=True):
            total.add(reference, to_numpy(model.logits(gate.hidden[index][0, :-1], gate.head_threshold)), targets)
    return [
        Rung(
            rate=rate,
            threshold=float(gate.threshold),
            counted_rate=gate.rate,
            kl=max(total.kl, 0),
            top1=total.top1,
            head_threshold=gate.head_threshold,
            head_rate=float((model.head_scores(gate) >= gate.head_threshold).double().mean()),
        )
        for (rate, gate), total in zip(by_rate, sums, strict=True)
    ]


def expected_outputs(model: Simulation, tokenizer: Tokenizer, threshold: float) -> Expected:
    """What a sound back end computes for the start of the fixed passage."""
    window = torch.tensor([passage_tokens(tokenizer, min(_EXPECTED_TOKENS, model.architecture.max_context))])
    dense = Gate(0.0)
    gated = Gate(threshold)
    model.run(window, [dense, gated], "Storing expected outputs")
    log_probabilities = torch.log_softmax(model.logits(dense.hidden[0][0, -_EXPECTED_ROWS:]), dim=-1)
    values, tokens = log_probabilities.topk(min(_EXPECTED_CHOICES, model.architecture.vocabulary))
    return Expected(
        tokens=window[0].tolist(),
        likeliest=tokens.tolist(),
        log_probabilities=values.tolist(),
        threshold=threshold,
        activation_rate=gated.rate,
    )
