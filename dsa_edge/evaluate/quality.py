"""`eval --text`: a bundle on a real back end, against its source checkpoint."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.running import advance
from dsa_edge.backends.select import check_backend, open_on_bundle
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.description.tensors import Array, ceil_div
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.recall import DEPTHS, ask, attention_covered, cached_text, make_quizzes
from dsa_edge.evaluate.source_check import check_recorded_kl
from dsa_edge.evaluate.windows import UserText, spread_windows, windows_in
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dsa_edge.evaluate.reference import Reference

DEFAULT_WINDOW, DEFAULT_WINDOWS = 512, 16
_ROWS = 256  # whose logits are held at once
_LONG_WINDOW, _SCORED_IN_LONG = 8192, 2048  # with `recall`, a longer window has only so many of its positions scored


@dataclass(frozen=True)
class Recall:
    recall: float
    reference_recall: float
    facts: int
    recall_by_depth: dict[float, float]
    attention_mass: float | None  # that the router covers, on the first window's questions


@dataclass(frozen=True)
class Quality:
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    activation_rate: float
    backend: str
    window: int
    windows: int
    tokens: int  # that were scored
    recall: Recall | None
    head_rate: float = 1.0  # the share of the head's scan that was read


class ReferenceModel(Protocol):
    def hidden(self, tokens: Sequence[int]) -> Array: ...

    def logits(self, hidden: Array) -> Array: ...


def text_windows(
    bundle: Bundle, path: Path, window: int | None = None, count: int | None = None, most: int = DEFAULT_WINDOWS
) -> Array:
    """Windows spread evenly over a file. By default there are `most`, or as many as it fills."""
    limit = bundle.manifest.architecture.max_context
    window = min(DEFAULT_WINDOW, limit) if window is None else window
    if not 3 <= window <= limit:
        raise DsaEdgeError(f"--window {window} is out of range. Choose from 3 to the model's limit, {limit:,}.")
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    tokens = UserText.read(path, tokenizer, window, count or most).tokens
    available = windows_in(tokens, window, tokenizer.opening)
    if available < (count or 1):
        raise DsaEdgeError(
            f"{path} is too short: its {len(tokens):,} tokens fill {available} windows of {window}, not "
            f"{count or 1}. Give a longer text, or lower --window{' or --windows' if available else ''}."
        )
    return spread_windows(tokens, window, count or min(available, most), tokenizer.opening)


def score_windows(
    running: Backend,
    source: ReferenceModel,
    windows: Array,
    sparsity: Sparsity,
    progress: Progress = SILENT,
    stride: int = 1,
) -> Quality:
    """Every position from 1 on is gated and routed, just as decode would do it. One in `stride` is scored."""
    total = Divergence()
    rates = list[float]()
    head_rates = list[float]()
    for window in progress.track(list(windows), "Scoring"):
        inputs, targets = window[:-1].tolist(), window[1:]
        expected = source.hidden(inputs)
        span = Span(inputs, 0, sparsity, logits=range(0, len(inputs), stride))
        for start in range(0, len(inputs), _ROWS * stride):
            end = start + _ROWS * stride
            result = advance(running, span.part(start, end))
            total.add(source.logits(expected[start:end:stride]), result.logits, targets[start:end:stride])
            rates += result.rates if start else result.rates[1:]
            head_rates += result.head_rates
    return Quality(
        recall=None,
        kl=total.kl,
        top1=total.top1,
        perplexity=total.perplexity,
        reference_perplexity=total.reference_perplexity,
        activation_rate=float(np.mean(rates)),
        head_rate=float(np.mean(head_rates)),
        backend=running.name,
        window=windows.shape[1],
        windows=len(windows),
        tokens=total.tokens,
    )


def measure_quality(
    bundle: Bundle,
    windows: Array,
    sparsity: Sparsity,
    backend: str = "auto",
    reference: str | None = None,
    progress: Progress = SILENT,
    reserve: int = DEFAULT_RESERVE,
    recall: bool = False,
) -> Quality:
    """Starts the back end and the source, scores the windows, and with `recall` asks for planted facts."""
    require("export", "eval --text", "torch", "transformers")
    check_backend(backend)
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    quizzes = make_quizzes(windows, tokenizer) if recall else []
    from dsa_edge.evaluate.reference import Reference

    manifest, length = bundle.manifest, windows.shape[1]
    source = Reference(manifest.source, manifest.architecture, reference)
    if manifest.source.sha256 is None:
        sample = np.array([bundle.expected().tokens])
        dense_kl = partial(_dense_kl, bundle, source, backend, reserve)
        check_recorded_kl(manifest, tokenizer, sample, dense_kl, reference or manifest.source.model)
    stride = ceil_div(length, _SCORED_IN_LONG) if recall and length > _LONG_WINDOW else 1
    with closing(open_on_bundle(backend, bundle, length, reserve)) as running:
        source.use_gpu(length)  # once the back end has taken its share
        progress.note(f"The source runs on the {'GPU' if source.device == 'cuda' else 'CPU'}.")
        quality = score_windows(running, source, windows, sparsity, progress, stride)
        ours, theirs, text = [], [], None
        for quiz in progress.track(quizzes, "Asking for facts") if recall else ():
            ours.append(ask(running, quiz, sparsity))
            text = text or cached_text(running, quiz)
            theirs.append(
                quiz.recalled(source.logits(source.hidden(quiz.tokens)[quiz.questions_from :]).argmax(axis=1))
            )
    del source
    found = None
    if recall:
        by_depth = dict(zip(DEPTHS, np.mean(ours, axis=0).tolist(), strict=True))
        covered = attention_covered(bundle, quizzes[0], sparsity, reserve, text)
        found = Recall(float(np.mean(ours)), float(np.mean(theirs)), int(np.size(ours)), by_depth, covered)
    return replace(quality, recall=found)


def _dense_kl(bundle: Bundle, source: "Reference", backend: str, reserve: int, windows: Array) -> float:
    """Scores the bundle as export did, so with its own type of cache, whatever --cache says."""
    with closing(open_on_bundle(backend, open_bundle(bundle.path), windows.shape[1], reserve)) as running:
        source.use_gpu(windows.shape[1])
        kl = score_windows(running, source, windows, Sparsity()).kl
    source.leave_gpu()  # the next back end may need more room
    return kl
