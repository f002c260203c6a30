"""Stage 2: the threshold that gives each activation rate, and what each costs in quality."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.layout import Tensors
from dsa_edge.bundle.manifest import Architecture, Expected, Rung
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.export.network import Network, rms_norm
from dsa_edge.export.unpack import unpack_layer, unpack_linear, unpack_table
from dsa_edge.ops.head import BUCKETS
from dsa_edge.progress import Progress

_FIT_WINDOWS = 4
_EXPECTED_TOKENS, _EXPECTED_ROWS, _EXPECTED_CHOICES = 64, 8, 32
_SAMPLE_STRIDE = 61  # of the scores, for their quantiles; a prime, so that it meets every channel


class _Gate:
    """Gates one layer after another at a threshold, and counts the weights that it lets through."""

    def __init__(self, tensors: Tensors, shape: Architecture, threshold: float) -> None:
        self.tensors, self.shape, self.threshold = tensors, shape, threshold
        self.layer = 0
        self.read = 0.0
        self.samples: list[tuple[Tensor, int]] = []  # scores, and the weights behind each

    def __call__(self, name: str, x: Tensor) -> Tensor:
        scores = x[:, 1:].abs() * torch.tensor(self.tensors[f"layers.{self.layer}.{name}.saliency"])
        keep = scores >= self.threshold
        _, outputs = self.shape.projections(self.layer)[name]
        self.read += int(keep.count_nonzero()) * outputs / (x.shape[1] - 1)
        if not self.threshold:
            self.samples.append((scores.flatten()[::_SAMPLE_STRIDE].clone(), outputs))
        x[:, 1:] *= keep
        return x


def _run(
    tensors: Tensors, shape: Architecture, windows: Tensor, gates: list[_Gate], label: str, progress: Progress
) -> list[tuple[list[Tensor], float]]:
    """For each gate, every window's final hidden states and the counted rate."""
    streams = [list(unpack_table(tensors, "embedding")[windows].split(1)) for _ in gates]
    for index in progress.track(range(shape.layers), label):
        layer = unpack_layer(tensors, shape, index)
        for gate, stream in zip(gates, streams, strict=True):
            gate.layer = index
            stream[:] = [layer(hidden, gate) for hidden in stream]
    total = len(windows) * shape.layer_weights
    return [(stream, gate.read / total) for gate, stream in zip(gates, streams, strict=True)]


def fit_thresholds(
    tensors: Tensors, shape: Architecture, windows: Tensor, rates: Sequence[float], progress: Progress
) -> list[float]:
    """Quantiles of the ungated scores, corrected for how earlier gates shift the later ones' inputs."""
    ungated = _Gate(tensors, shape, 0.0)
    windows = windows[:_FIT_WINDOWS]
    _run(tensors, shape, windows, [ungated], "Calibrating the gate", progress)
    scores, order = torch.cat([sample for sample, _ in ungated.samples]).sort()
    weights = torch.cat([torch.full((len(sample),), float(outputs)) for sample, outputs in ungated.samples])
    skipped = weights[order].double().cumsum(dim=0)

    def threshold(rate: float) -> float:
        return float(np.interp(1 - rate, (skipped / skipped[-1]).numpy(), scores.numpy()))

    probes = sorted({min(rates), float(np.median(rates))})
    gates = [_Gate(tensors, shape, threshold(rate)) for rate in probes]
    counted = [rate for _, rate in _run(tensors, shape, windows, gates, "Fitting the ladder", progress)]
    shifts = [asked - got for asked, got in zip(probes, counted, strict=True)]
    return [threshold(rate + float(np.interp(rate, [*counted, 1], [*shifts, 0]))) for rate in rates]


def measure_rungs(
    tensors: Tensors,
    shape: Architecture,
    thresholds: dict[float, float],
    windows: Tensor,
    network: Network,
    progress: Progress,
) -> list[Rung]:
    """Score each rate's threshold against the source model, on windows that nothing was fitted to."""
    gates = [_Gate(tensors, shape, threshold) for threshold in thresholds.values()]
    results = _run(tensors, shape, windows, gates, "Running the rungs", progress)
    head = _Head(tensors, shape)
    sums = [Divergence() for _ in gates]
    for index in progress.track(range(len(windows)), "Scoring the rungs"):
        hidden = network.embedding[windows[index : index + 1]]
        for layer in network.layers:
            hidden = layer(hidden)
        reference = network.logits(hidden[0, :-1]).numpy()
        for total, (states, _) in zip(sums, results, strict=True):
            total.add(reference, head(states[index][0, :-1]).numpy(), windows[index, 1:].numpy())
    return [
        Rung(rate=rate, threshold=threshold, counted_rate=counted, kl=max(total.kl, 0), top1=total.top1)
        for (rate, threshold), (_, counted), total in zip(thresholds.items(), results, sums, strict=True)
    ]


def expected_outputs(
    tensors: Tensors, shape: Architecture, text: Tensor, threshold: float, progress: Progress
) -> Expected:
    """What a sound back end computes for the start of a text."""
    window = text[None, :_EXPECTED_TOKENS]
    gates = [_Gate(tensors, shape, 0.0), _Gate(tensors, shape, threshold)]
    ([states], _), (_, rate) = _run(tensors, shape, window, gates, "Storing expected outputs", progress)
    log_probabilities = _Head(tensors, shape)(states[0, -_EXPECTED_ROWS:]).log_softmax(dim=-1)
    values, tokens = log_probabilities.topk(min(_EXPECTED_CHOICES, shape.vocabulary))
    return Expected(
        tokens=window[0].tolist(),
        likeliest=tokens.tolist(),
        log_probabilities=values.tolist(),
        threshold=threshold,
        activation_rate=rate,
    )


class _Head:
    """The two-stage head: an INT4 scan, with the best token of each bucket rescored in INT8."""

    def __init__(self, tensors: Tensors, shape: Architecture) -> None:
        self._shape, self._norm = shape, torch.tensor(tensors["head.norm"])
        self._scan = unpack_linear(tensors, "head")
        self._fine = unpack_table(tensors, "embedding" if shape.tied else "head")

    def __call__(self, hidden: Tensor) -> Tensor:
        x = rms_norm(hidden, self._norm, self._shape.norm_epsilon)
        logits = self._scan(x)[:, : self._shape.vocabulary]
        buckets = min(BUCKETS, self._shape.vocabulary)
        for row, inputs in zip(logits, x, strict=True):
            padded = torch.nn.functional.pad(row, (0, -len(row) % buckets), value=-torch.inf)
            best = padded.view(-1, buckets).max(dim=0).indices * buckets + torch.arange(buckets)
            row[best] = self._fine.index_select(0, best) @ inputs
        return logits
