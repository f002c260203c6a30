"""`eval --recall`: facts planted at several depths of a text, and asked for at its end."""

from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.running import prefill, score
from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.runtime.tokenizer import Tokenizer

# Few, and unlike each other: many similar facts confuse the source model itself.
_SUBJECTS = (
    "The access code of the loading dock is",
    "The serial number of the left motor is",
    "The extension of the night supervisor is",
    "The ticket for the broken camera is",
    "The weight of the blue crate in grams is",
)
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)  # as shares of the text before the questions


@dataclass(frozen=True)
class Quiz:
    """A window of text with the facts in it, and then each fact again as the start of a sentence."""

    tokens: list[int]
    questions_from: int
    answers: list[slice]  # where each depth's value stands among the questions

    def recalled(self, predictions: Array) -> list[bool]:
        """`predictions` follow each token from `questions_from` on. All of a value's must be right."""
        shift = self.questions_from + 1
        return [predictions[a.start - shift : a.stop - shift].tolist() == self.tokens[a] for a in self.answers]


def make_quizzes(windows: Array, tokenizer: Tokenizer) -> list[Quiz]:
    """Each is as long as its window, of which it keeps the start."""
    random, quizzes = np.random.default_rng(0), []
    for window in windows.tolist():
        facts = []
        for subject in random.permutation(_SUBJECTS):
            stem, sentence = f"\n{subject}", f"\n{subject} {random.integers(1000, 10000)}"
            facts.append(
                (
                    len(tokenizer.encode_plain(stem)),
                    len(tokenizer.encode_plain(sentence)),
                    tokenizer.encode_plain(f"{sentence}.\n"),
                )
            )
        room = len(window) - 2 * sum(len(fact) for *_, fact in facts)
        if room < len(window) // 4:
            needed = (len(window) - room) * 3 // 2
            raise DsaEdgeError(f"A window of {len(window)} has no room for --recall. Use --window {needed} or more.")
        tokens = window[:room]
        for depth, (*_, fact) in reversed(list(zip(DEPTHS, facts, strict=True))):
            tokens[int(depth * room) : int(depth * room)] = fact
        questions_from, answers = len(tokens), {}
        for index in random.permutation(len(facts)):
            start, stop, fact = facts[index]
            answers[index] = slice(len(tokens) + start, len(tokens) + stop)
            tokens += fact
        quizzes.append(Quiz(tokens, questions_from, [answers[index] for index in range(len(facts))]))
    return quizzes


def ask(backend: Backend, quiz: Quiz, sparsity: Sparsity) -> list[bool]:
    """The text is prefilled. The questions are gated and routed too, or they could fetch the answers dense."""
    hidden, _ = score(backend, quiz.tokens, quiz.questions_from, sparsity)
    return quiz.recalled(backend.logits(hidden[quiz.questions_from :], sparsity.head_threshold).argmax(axis=1))


def cached_text(backend: Backend, quiz: Quiz) -> Tensors:
    """The cache of the text before the questions. The back end must have just been asked this quiz."""
    prefill(backend, quiz.tokens[: quiz.questions_from], quiz.questions_from - 1)
    return backend.state_entries()


def attention_covered(
    bundle: Bundle, quiz: Quiz, sparsity: Sparsity, reserve: int, text: Tensors | None = None
) -> float | None:
    """The share of the questions' true attention that falls on the keys read. Only the lowering knows both.

    It runs on the CPU, where a long text could take hours. Given `cached_text` as `text`, it runs only the questions.
    """
    if not find_spec("onnxruntime"):
        return None
    from dsa_edge.backends.ort import OrtBackend

    first = quiz.questions_from
    with closing(OrtBackend(bundle.graph, len(quiz.tokens), reserve=reserve, measure_coverage=True)) as backend:
        if text:
            backend.load_state(text, first)
        else:
            prefill(backend, quiz.tokens[:first])
        backend.step([Span(quiz.tokens[first:], first, sparsity)])
        return float(backend.coverage[first:].mean())
