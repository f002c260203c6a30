"""`profile add`: the gate's means, biases and thresholds, measured again on a user's text. It needs no torch."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.running import score
from dsa_edge.bundle.profiles import ProfileRecord, bias_shift, bundle_digest, save_profile
from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.evaluate.histogram import ScoreCurve, ScoreHistogram
from dsa_edge.evaluate.windows import UserText, spread_windows
from dsa_edge.ops.step import Profile, Sparsity
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.drift import head_inputs
from dsa_edge.runtime.tokenizer import Tokenizer

MIN_TOKENS = 1024
MOST_TOKENS = 4096  # of a longer text, windows are spread over the whole
_WINDOW = 512
_STRIDE = 13  # between the rows that are kept for the scores' quantiles
_PROBED_WINDOWS = 2  # for each of two rates, which are then run with the gate on
_ALL_PROJECTIONS = ""  # one name for them in a histogram, which then takes the memory of one
_HALF = float(np.finfo(np.float16).max)


class _Activations:
    """The sum of each projection's centred inputs, and a sample of them. Position 0 is never gated, so is left out."""

    def __init__(self) -> None:
        self.sums: Tensors = defaultdict(lambda: np.zeros(()))
        self.samples: dict[str, list[Array]] = defaultdict(list)
        self.recording = True

    def __call__(self, position: int, centred: Tensors) -> None:
        if not self.recording:
            return
        for name, rows in centred.items():
            gated = rows if position else rows[1:]
            self.sums[name] = self.sums[name] + gated.sum(axis=0, dtype=np.float64)
            self.samples[name].append(_half(rows[(1 - position) % _STRIDE :: _STRIDE]))


def _half(values: Array) -> Array:
    return values.clip(-_HALF, _HALF).astype(np.float16)


def add_profile(
    bundle: Bundle, name: str, text: Path, progress: Progress = SILENT, reserve: int = DEFAULT_RESERVE
) -> ProfileRecord:
    if bundle.manifest.architecture.has_experts:
        raise DsaEdgeError("A mixture of experts takes no profile. Export it with such text as --calibration instead.")
    require("cpu", "profile add", "onnxruntime")
    from dsa_edge.backends.ort import OrtBackend

    windows = _windows(bundle, text)
    rates = [rung.rate for rung in bundle.manifest.ladder[1:]]
    seen = _Activations()
    with closing(OrtBackend(bundle.graph, windows.shape[1], reserve=reserve, observe=seen)) as backend:
        texts = windows.tolist()
        states = [score(backend, tokens, 1, Sparsity())[0][1:] for tokens in progress.track(texts, "Reading the text")]
        seen.recording = False
        shifts = _shifts(bundle, seen, windows[:, 1:].size)
        whole, *by_window = _score_curves(bundle, seen, shifts, len(windows))

        # Earlier gates shift the later ones' inputs. The same rows, run both ways, show by how much.
        trial = Profile(name, {}, {key: bundle.graph.weights[key] + shifts[key] for key in shifts}, np.zeros(0))
        probes = sorted({min(rates), float(np.median(rates))})
        excesses = []
        for probe in progress.track(probes, "Fitting the ladder"):
            threshold = whole.threshold_for(probe)
            excess = []
            for index in np.linspace(0, len(windows) - 1, _PROBED_WINDOWS + 2).astype(int)[1:-1]:
                counted = score(backend, texts[index], 1, Sparsity(threshold, profile=trial))[1][1::_STRIDE]
                excess.append(counted.mean() - by_window[index].rate_at(threshold))
            excesses.append(np.mean(excess))
    counted_at = [*np.add(probes, excesses), 1]
    aims = np.subtract(rates, np.interp(rates, counted_at, [*excesses, 0]))
    thresholds = dict(zip(rates, map(whole.threshold_for, aims), strict=True))
    record = ProfileRecord(
        bundle=bundle_digest(bundle), text=text.name, tokens=windows.size, thresholds={1: 0} | thresholds
    )
    save_profile(bundle, name, record, shifts, head_inputs(bundle, np.concatenate(states)).mean(axis=0))
    return record


def _windows(bundle: Bundle, path: Path) -> Array:
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    size = min(_WINDOW, bundle.manifest.architecture.max_context)
    tokens = UserText.read(path, tokenizer, size, ceil_div(MOST_TOKENS, size), plain=True).tokens
    if len(tokens) < MIN_TOKENS:
        raise DsaEdgeError(f"{path} has {len(tokens):,} tokens, and a profile needs {MIN_TOKENS:,}. Give more text.")
    return spread_windows(tokens, size, round(min(len(tokens), MOST_TOKENS) / size), tokenizer.opening)


def _shifts(bundle: Bundle, seen: _Activations, rows: int) -> Tensors:
    """Returns what the text adds to each mean and each bias."""
    shifts = Tensors()
    for name in bundle.manifest.architecture.projections:
        shifts[f"{name}.mean"] = _half(seen.sums[f"{name}.mean"] / rows)
        shifts[f"{name}.bias"] = bias_shift(bundle, name, shifts[f"{name}.mean"])
    return shifts


def _score_curves(bundle: Bundle, seen: _Activations, shifts: Tensors, windows: int) -> list[ScoreCurve]:
    """Returns what a threshold skips of the whole text, and then of each window, if no gate affects another."""
    whole = ScoreHistogram()
    by_window = [ScoreHistogram() for _ in range(windows)]
    for name, projection in bundle.manifest.architecture.projections.items():
        rows = np.concatenate(seen.samples.pop(f"{name}.mean")).astype(np.float32) - shifts[f"{name}.mean"]
        rows = np.concatenate([rows[:, :size] for size in projection.plane_sizes], axis=1)
        scores = rows * bundle.graph.weights[f"{name}.saliency"]
        for histogram, part in zip([whole, *by_window], [scores, *np.split(scores, windows)], strict=True):
            histogram.add(_ALL_PROJECTIONS, part, projection.row_bytes)
    return [histogram.curve() for histogram in (whole, *by_window)]
