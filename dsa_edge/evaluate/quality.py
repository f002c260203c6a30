"""`eval --text`: a bundle on a real back end, against its source checkpoint, with `--recall` of planted facts."""

from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.running import advance, prefill
from dsa_edge.backends.select import check_backend, open_on_bundle
from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quiz import DEPTHS, Quiz, make_quizzes
from dsa_edge.evaluate.windows import UserText, spread_windows, windows_in
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dsa_edge.evaluate.reference import Reference

DEFAULT_WINDOW = 512
DEFAULT_WINDOWS = 16
_ROWS = 256  # whose logits are held at once
_LONG_WINDOW = 8192
_SCORED_IN_LONG = 2048  # positions of a longer window, with `recall`


@dataclass(frozen=True)
class Recall:
    recall: float
    reference_recall: float
    facts: int
    recall_by_depth: dict[float, float]
    attention_mass: float | None  # that the router covers, on the first window's questions
    keys_read: float | None  # there, by a head of a routed layer on average


@dataclass(frozen=True)
class Quality:
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    activation_rate: float
    bits_per_weight: float
    backend: str
    window: int
    windows: int
    tokens: int  # that were scored
    head_rate: float  # the share of the head's scan that was read
    recall: Recall | None = None


def text_windows(
    bundle: Bundle, path: Path, window: int | None = None, count: int | None = None, most: int = DEFAULT_WINDOWS
) -> Array:
    """Cuts windows spread evenly over a file. By default there are `most`, or as many as it fills."""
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
    backend: Backend,
    source: "Reference",
    windows: Array,
    sparsity: Sparsity,
    progress: Progress = SILENT,
    stride: int = 1,
) -> Quality:
    """Scores one position in `stride`. Every position from 1 on is gated and routed, just as decode would do it."""
    total = Divergence()
    rates = list[float]()
    head_rates = list[float]()
    for window in progress.track(list(windows), "Scoring"):
        inputs = window[:-1].tolist()
        expected = source.hidden(inputs)
        span = Span(inputs, 0, sparsity, logits=range(0, len(inputs), stride))
        for start in range(0, len(inputs), _ROWS * stride):
            rows = slice(start, start + _ROWS * stride, stride)
            result = advance(backend, span.part(start, rows.stop))
            total.add(source.logits(expected[rows]), result.logits, window[1:][rows])
            rates += result.rates if start else result.rates[1:]
            head_rates += result.head_rates
    return Quality(
        kl=total.kl,
        top1=total.top1,
        perplexity=total.perplexity,
        reference_perplexity=total.reference_perplexity,
        activation_rate=float(np.mean(rates)),
        bits_per_weight=float(np.mean(rates)) * backend.architecture.bits,
        head_rate=float(np.mean(head_rates)),
        backend=backend.name,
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
    quizzes = make_quizzes(windows, Tokenizer(bundle.text, bundle.manifest.template_tokens)) if recall else []
    from dsa_edge.evaluate.reference import Reference

    source = Reference(bundle.manifest.source, bundle.manifest.architecture, reference)
    length = windows.shape[1]
    stride = ceil_div(length, _SCORED_IN_LONG) if recall and length > _LONG_WINDOW else 1
    with closing(open_on_bundle(backend, bundle, length, reserve)) as running:
        source.use_gpu(length)  # once the back end has taken its share
        progress.note(f"The source runs on the {'GPU' if source.device == 'cuda' else 'CPU'}.")
        quality = score_windows(running, source, windows, sparsity, progress, stride)
        if not recall:
            return quality
        ours = []
        theirs = []
        state = Tensors()
        for quiz in progress.track(quizzes, "Asking for facts"):
            ours.append(ask(running, quiz, sparsity))
            state = state or state_before_questions(running, quiz, sparsity)
            theirs.append(quiz.recalled(source.logits(source.hidden(quiz.tokens)[quiz.questions_from :])))
    del source
    by_depth = dict(zip(DEPTHS, np.mean(ours, axis=0).tolist(), strict=True))
    covered, keys = attention_reads(bundle, quizzes[0], sparsity, reserve, state)
    found = Recall(float(np.mean(ours)), float(np.mean(theirs)), np.size(ours), by_depth, covered, keys)
    return replace(quality, recall=found)


def ask(backend: Backend, quiz: Quiz, sparsity: Sparsity, cached: bool = False) -> list[bool]:
    """Runs the text as a prompt and the questions as an answer, since a prompt's could fetch the facts.

    With `cached`, the back end has just been asked this quiz with the same prefill.
    """
    first = quiz.questions_from
    prefill(backend, quiz.tokens[:first], first - 1 if cached else 0, coverage=sparsity.prefill_coverage)
    questions = Span(quiz.tokens[first:], first, sparsity, logits=range(len(quiz.tokens) - first))
    return quiz.recalled(advance(backend, questions).logits)


def state_before_questions(backend: Backend, quiz: Quiz, sparsity: Sparsity) -> Tensors:
    """Returns the state that the text leaves. The back end must have just been asked this quiz."""
    first = quiz.questions_from
    prefill(backend, quiz.tokens[:first], first - 1, coverage=sparsity.prefill_coverage)
    return backend.state_entries()


def attention_reads(
    bundle: Bundle, quiz: Quiz, sparsity: Sparsity, reserve: int, state: Tensors
) -> tuple[float | None, float | None]:
    """Measures the share of the questions' true attention that falls on the keys read, and how many those are.

    Only the lowering knows both. A long text could take it hours, so it starts from the text's `state`.
    """
    if not find_spec("onnxruntime"):
        return None, None
    from dsa_edge.backends.ort import OrtBackend

    first = quiz.questions_from
    with closing(OrtBackend(bundle.graph, len(quiz.tokens), reserve=reserve, measure_coverage=True)) as backend:
        backend.load_state(state, first)
        backend.step([Span(quiz.tokens[first:], first, sparsity)])
        return float(backend.coverage[first:].mean()), float(backend.keys_read[first:].mean())
