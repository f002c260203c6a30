"""The parts of tuning: the text, the gradients and the optimizer."""

from functools import partial

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.evaluate.windows import UserText
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.tuning.corpus import DRAFTING, TRAINING, USERS, ChatFrame, Conversation, Corpus
from dsa_edge.export.tuning.draft import DraftQuality, DraftTrainer, commonest
from dsa_edge.export.tuning.student import Student, as_teacher
from dsa_edge.export.tuning.trainer import Adam, Muon, Schedule, Trainer
from dsa_edge.ops.graph import make_graph
from dsa_edge.ops.step import DraftStep
from dsa_edge.progress import SILENT
from dsa_edge.runtime.tokenizer import Tokenizer

WINDOWS = torch.from_numpy(np.random.default_rng(0).integers(259, size=(3, 16)))


@pytest.fixture(scope="module")
def teacher(checkpoint):
    return as_teacher(open_checkpoint(str(checkpoint)).load())


@pytest.fixture(scope="module")
def tokenizer(bundle):
    return Tokenizer(bundle.text, bundle.manifest.template_tokens)


def test_a_conversation_is_what_the_template_makes_of_its_turns(tokenizer):
    chat = Conversation(ChatFrame.of(tokenizer), tokenizer.encode_plain("Why"), {257})
    turns = [("user", "Why so?"), ("assistant", "Because."), ("user", "Oh")]
    expected = tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns])
    dictated = len(tokenizer.encode_plain("user\nWhy")) + 1
    sampled = [0] * dictated + [0 if token == 256 else token for token in expected[dictated:]]
    assert [chat.next_token(token) for token in sampled] == expected
    assert ["".join(tokenizer.decode_stream(turn)) for turn in chat.turns] == ["Why so?", "Because.", "Oh", ""]


def test_only_what_the_assistant_says_counts_as_an_answer(tokenizer):
    turns = [("user", "Why?"), ("assistant", "So."), ("user", "Oh"), ("assistant", "It is a long story")]
    chat = tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns])
    sample = chat[: len(chat) - chat[::-1].index(257) - 1 - len(" long story")]
    window = np.array([sample * 2])
    found = Corpus(tokenizer, [257], None, window.size, 0).in_answers(window)
    assert window[found].tolist() == [*tokenizer.encode_plain("So."), 257, *tokenizer.encode_plain("It is a")] * 2


def test_a_question_that_never_ends_is_ended(tokenizer):
    chat = Conversation(ChatFrame.of(tokenizer), [65], {257})
    for _ in range(150):
        chat.next_token(66)
    assert [len(turn) for turn in chat.turns] == [96, 150 - 6 - 96 - 12]


def test_a_quarter_of_the_text_is_the_users_and_nothing_held_out_is_trained_on(tokenizer, teacher, tmp_path):
    (tmp_path / "numbers").write_text(" ".join(map(str, range(1000, 1400))))
    text = UserText.read(tmp_path / "numbers", tokenizer, 32, 40)
    texts = Corpus(tokenizer, [257], text, 32, 0).windows(teacher, 40, SILENT, more=3)
    assert ["".join(tokenizer.decode_stream(chat[1:5].tolist())) for chat in texts.pop(DRAFTING)] == ["user"] * 3
    training = ["".join(tokenizer.decode_stream(window.tolist())) for window in texts.pop(TRAINING)]
    assert len(training) == 40 and sum(set(window) <= set("0123456789 ") for window in training) == 10
    assert {kind: held.shape for kind, held in texts.items()} == dict.fromkeys(
        [USERS, "chats", "prose", "code"], (1, 32)
    )
    held_numbers = "".join(tokenizer.decode_stream(texts[USERS][0].tolist())).split()[1:-1]
    assert held_numbers and not [number for number in held_numbers if any(number in window for window in training)]


def test_learning_layer_by_layer_gives_the_whole_models_gradients(bundle, teacher):
    student = Student(bundle.graph.weights, bundle.manifest.architecture, teacher)
    thresholds = torch.tensor([rung.threshold for rung in bundle.manifest.ladder[::2]], requires_grad=True)
    weights, prices, network = torch.tensor([2.0, 1, 0.5]), torch.tensor([0, 0.3, 0.1]), student.network
    scores, pull = student.learn(WINDOWS, thresholds, weights, prices)
    gates = [Gate(threshold) for threshold in thresholds]
    got = torch.cat([network.logits(network(w[None], gate)) for w, gate in zip(WINDOWS, gates, strict=True)])
    truth = teacher.logits(teacher(WINDOWS)).log_softmax(dim=-1)
    kls = (truth.exp() * (truth - got.log_softmax(dim=-1))).sum(dim=-1).mean(dim=-1)
    rates = torch.stack([gate.activation_rate() for gate in gates]).float()
    parameters = [parameter for kind in student.parameters.values() for parameter in kind]
    expected = torch.autograd.grad((weights * kls + prices * rates).sum(), [thresholds, *parameters])
    torch.testing.assert_close(tuple(scores), (kls.detach(), rates.detach()))
    torch.testing.assert_close((pull, *(p.grad for p in parameters)), expected, atol=1e-5, rtol=1e-3)


def test_a_threshold_is_found_from_a_poor_guess(bundle, teacher):
    student = Student(bundle.graph.weights, bundle.manifest.architecture, teacher)
    trainer = Trainer(student, WINDOWS.numpy(), [1, 0.61], [0, 1.5 * bundle.manifest.ladder[3].threshold])
    counted = student.rates(WINDOWS, torch.full((3,), trainer.threshold_for(0.61)))
    assert float(counted.mean()) == pytest.approx(0.61, abs=0.005) and trainer.threshold_for(1) == 0


def test_the_code_that_is_compiled_unpacks_the_same_matrices(bundle, teacher, monkeypatch):
    student = Student(bundle.graph.weights, bundle.manifest.architecture, teacher)
    expected = student.score(WINDOWS, torch.zeros(3))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(student.score(WINDOWS, torch.zeros(3)), expected, atol=0, rtol=0)


def test_the_optimizer_is_torchs_adam_with_a_step_size_for_each_entry():
    ours, theirs = ([torch.nn.Parameter(torch.ones(size)) for size in (2, 3)] for _ in range(2))
    flat = Adam(ours, torch.tensor([0.1, 0.1, 0.01, 0.01, 0.01]))
    usual = torch.optim.Adam(
        [{"params": p, "lr": lr} for p, lr in zip(theirs, (0.1, 0.01), strict=True)], betas=(0.9, 0.99)
    )
    for number in range(1, 6):
        for parameter in (*ours, *theirs):
            parameter.grad = parameter.detach().sin()
        flat.step(number, 1.0)
        usual.step()
    torch.testing.assert_close(ours, theirs)
    for parameter in ours:
        parameter.grad = torch.full_like(parameter, torch.nan)
    flat.step(6, 1.0)
    assert flat.values.isfinite().all()


def test_a_large_model_and_a_short_run_take_smaller_batches(bundle):
    small, large = Schedule.of(bundle.manifest.architecture), Schedule.of(SHAPES["llama-3.2-1b"])
    assert [small.batch_for(windows) for windows in (1, 127, 300, 7000)] == [1, 1, 4, 16]
    assert large.batch_for(7000) == 8


def test_muon_steps_along_the_gradients_singular_vectors_with_sizes_near_one():
    random = torch.Generator().manual_seed(0)
    matrix, gradient = torch.zeros(12, 3), torch.randn(12, 3, generator=random) * torch.tensor([1, 5, 25])
    matrix.grad = gradient.clone()
    Muon([matrix]).step(0.5)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    torch.testing.assert_close(-left.T @ matrix @ right.T, torch.eye(3), atol=0.35, rtol=0)


def test_a_short_text_of_the_users_gets_its_tokens_among_the_draft_layers():
    own = np.repeat(np.arange(20), 1000 - np.arange(20))
    assert commonest(own, own[:0], 99, 4).tolist() == [0, 1, 2, 3]
    assert commonest(own, np.array([70, 70, 80]), 99, 4).tolist() == [0, 1, 70, 80]


def test_the_stored_draft_layer_predicts_as_the_trained_one_did(bundle, teacher):
    architecture, weights = bundle.manifest.architecture.with_draft(64), bundle.graph.weights
    windows, choices = np.random.default_rng(0).integers(259, size=(96, 24)), np.arange(0, 256, 4, dtype=np.int32)
    trainer = DraftTrainer(Student(weights, architecture, teacher), architecture, choices, 2, 0)
    with torch.no_grad():
        trainer.train(windows, SILENT)
        stored, batch = trainer.tensors(windows), trainer.states(windows)
        trained = next(trainer.network.logits(teacher.embedding[batch.windows], list(batch.states), 1))[:, -1]
    backend, drafts = OrtBackend(make_graph(architecture, weights | stored), 24, exact=True), []
    for window in windows.tolist():
        prefill(backend, window[:-1], 0, next_token=0)
        drafts.append(backend.draft(window[-1:], DraftStep(22, 1)))
    assert np.mean([draft.tokens[0] for draft in drafts] == choices[trained.argmax(dim=1)]) > 0.8
    assert [draft.probabilities[0] for draft in drafts] == pytest.approx(
        trained.softmax(dim=1).amax(dim=1).tolist(), abs=0.08
    )


def test_a_step_gives_the_draft_tokens_before_its_first_miss():
    hits = np.array([[[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]]], bool)
    measure = partial(DraftQuality.of_proposals, np.full((1, 6, 3, 1), 0.5), hits[..., None], 3)
    assert measure(np.ones((1, 6), bool)) == (4 / 6, (3 + 1 + 4) / 3)
    assert measure(np.array([[0, 1, 1, 1, 0, 0]], bool)) == (1 / 3, (2 + 1) / 2)


@pytest.mark.parametrize(("tokens", "gain"), [(2, 1), (3, 2), (4, 3), (9, 3)])
def test_a_step_gives_the_right_tokens_that_are_likely_enough_for_its_tree(tokens, gain):
    """The nodes' chances are 0.6, 0.42, 0.3, 0.21, 0.06 and 0.03. The right path has the third and the fourth."""
    probabilities = np.array([[[[0.6, 0.3], [0.7, 0.1]]]])
    is_right = np.array([[[[0, 1], [1, 0]]]], bool)
    assert DraftQuality.of_proposals(probabilities, is_right, tokens, np.ones((1, 1), bool)) == (0, gain)
