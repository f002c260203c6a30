"""Facts planted in a long text, and questions for them at its end."""

from dataclasses import dataclass

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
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

    def recalled(self, logits: Array) -> list[bool]:
        """Says whether the logits of the questions' rows predict every token of each value."""
        predicted = [0, *logits.argmax(axis=1).tolist()]
        questions = self.tokens[self.questions_from :]
        return [predicted[answer] == questions[answer] for answer in self.answers]


def make_quizzes(windows: Array, tokenizer: Tokenizer) -> list[Quiz]:
    """Plants facts in the start of each window, which keeps its length."""
    random = np.random.default_rng(0)
    encode = tokenizer.encode_plain
    quizzes = []
    for window in windows.tolist():
        stems = [f"\n{subject}" for subject in random.permutation(_SUBJECTS)]
        sentences = [f"{stem} {random.integers(1000, 10000)}" for stem in stems]
        facts = [encode(f"{sentence}.\n") for sentence in sentences]
        room = len(window) - 2 * sum(map(len, facts))
        if room < len(window) // 4:
            needed = (len(window) - room) * 3 // 2
            raise DsaEdgeError(f"A window of {len(window)} has no room for --recall. Use --window {needed} or more.")
        tokens = window[:room]
        for depth, fact in zip(DEPTHS[::-1], facts[::-1], strict=True):
            tokens[int(depth * room) : int(depth * room)] = fact
        questions = list[int]()
        answers = [slice(0)] * len(facts)
        for index in random.permutation(len(facts)):
            start = len(questions)
            answers[index] = slice(start + len(encode(stems[index])), start + len(encode(sentences[index])))
            questions += facts[index]
        quizzes.append(Quiz(tokens + questions, len(tokens), answers))
    return quizzes
