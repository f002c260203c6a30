import json
from dataclasses import replace

import numpy as np
import pytest

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.evaluate import quality
from dsa_edge.evaluate.divergence import log_softmax
from dsa_edge.evaluate.quality import (
    ask,
    attention_reads,
    measure_quality,
    state_before_questions,
    text_windows,
)
from dsa_edge.evaluate.quiz import DEPTHS, Quiz, make_quizzes
from dsa_edge.evaluate.reference import Reference
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.ops.step import Sparsity, StepResult
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.backends.test_sliding import GRAPH, TOKENS
from tests.support.states import MODELS
from tests.support.tiny import TEXT


@pytest.fixture
def tokenizer(bundle):
    return Tokenizer(bundle.text, bundle.manifest.template_tokens)


@pytest.fixture
def quiz(tokenizer):
    return make_quizzes(np.array([tokenizer.encode_plain("~" * 4000)]), tokenizer)[0]


def test_each_answer_was_planted_at_its_depth(quiz, tokenizer):
    context = "".join(tokenizer.decode_stream(quiz.tokens[: quiz.questions_from]))
    assert len(quiz.tokens) == 4000
    for depth, answer in zip(DEPTHS, quiz.answers, strict=True):
        value = "".join(tokenizer.decode_stream(quiz.tokens[quiz.questions_from :][answer]))
        assert len(value) == 5 and int(value) >= 1000
        assert context.index(f" is{value}.") / len(context) == pytest.approx(depth, abs=0.02)


def test_the_questions_run_sparse_and_one_wrong_digit_loses_the_fact(quiz):
    class Knowing:
        def step(self, batch, prefill, **_):
            (span,) = batch
            asked = (Sparsity(), 0) if prefill else (Sparsity(1), quiz.questions_from)
            assert (span.sparsity, span.position) == asked
            following = np.roll(span.tokens, -1)
            following[quiz.answers[3].stop - 2] += 1
            return StepResult(np.eye(259)[following[span.logits]], None, [])

        def commit(self, slot, rows):
            pass

        def resume_point(self, slot, length):
            return length

    assert ask(Knowing(), quiz, Sparsity(1)) == [True, True, True, False, True]


@pytest.mark.parametrize("graph", [GRAPH, random_graph(MODELS["hybrid"])], ids=["sliding", "hybrid"])
def test_the_attention_covered_comes_from_the_running_back_ends_state(start_backend, bundle, monkeypatch, graph):
    quiz = Quiz([token % 45 for token in TOKENS[:90]], 79, [])
    sparsity = Sparsity(0, 8)
    alone = OrtBackend(graph, 90, measure_coverage=True)
    score(alone, quiz.tokens, 79, sparsity)
    expected = alone.coverage[79:].mean()
    backend = start_backend(graph, 90)
    ask(backend, quiz, sparsity)
    state = state_before_questions(backend, quiz, sparsity)
    monkeypatch.setattr(OrtBackend, "_run_prompt", None)
    covered, keys = attention_reads(replace(bundle, graph=graph), quiz, sparsity, 0, state)
    assert covered == pytest.approx(expected, abs=0.01) and 0.3 < expected < 0.9
    assert keys == pytest.approx(np.mean([24 + position % 8 + 1 for position in range(79, 90)]))


def test_a_long_window_runs_whole_and_is_scored_at_evenly_spaced_positions(bundle, monkeypatch):
    windows, sparsity = text_windows(bundle, TEXT, 640, 1), bundle.manifest.sparsity()
    whole = measure_quality(bundle, windows, sparsity, "onnxruntime", recall=True)
    monkeypatch.setattr(quality, "_LONG_WINDOW", 500)
    monkeypatch.setattr(quality, "_SCORED_IN_LONG", 320)
    some = measure_quality(bundle, windows, sparsity, "onnxruntime", recall=True)
    assert (whole.tokens, some.tokens, some.recall) == (639, 320, whole.recall)
    assert some.activation_rate == pytest.approx(whole.activation_rate, abs=0.002)
    assert some.kl == pytest.approx(whole.kl, rel=0.2)
    source = Reference(bundle.manifest.source, bundle.manifest.architecture)
    chances = log_softmax(source.logits(source.hidden(windows[0, :-1].tolist())))[np.arange(639), windows[0, 1:]]
    assert some.reference_perplexity == pytest.approx(np.exp(-chances[::2].mean()), rel=1e-3)


def test_the_command_reports_recall_and_the_attention_covered(command, bundle):
    words = ("eval", bundle.path, "--text", TEXT, "--recall", "--windows", 2, "--backend", "onnxruntime", "--json")
    whole, routed = (json.loads(command(*words, "--attention-budget", budget).stdout) for budget in (640, 64))
    assert (whole["facts"], whole["window"]) == (10, text_windows(bundle, TEXT, 640).shape[1])
    assert whole["recall"] == whole["reference_recall"] == 0  # random weights copy nothing
    assert 88 / 640 < routed["attention_mass"] < 0.6 and whole["attention_mass"] == pytest.approx(1)
    assert 81 <= routed["keys_read"] <= 88 and whole["keys_read"] > 400
