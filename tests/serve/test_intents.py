import shutil

import numpy as np
import pytest
import tokenizers

from dsa_edge.bundle.store import open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.sentence_encoder import SentenceEncoder
from dsa_edge.serve.request_policy.intents import IntentClassifier, _encoded
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy
from tests.support.encoder import TABLE, save_encoder_model
from tests.support.released import BUNDLE_1, copy_bundle

EXAMPLES = {"weather": ["Will it rain?", "It is sunny."], "food": ["I am hungry.", "Cook some pasta."]}


def test_words_that_no_example_has_are_known_by_their_meaning(bundle):
    intents = IntentClassifier(EXAMPLES, bundle, Prompts(bundle).tokenizer)
    assert [intents.predict(text, 0).intent for text in ("snow storm", "pizza dinner", " ")] == [
        "weather",
        "food",
        None,
    ]
    assert intents.predict("snow storm", 0.9).intent is None


def test_an_encoder_is_the_mean_of_its_states(tmp_path):
    with pytest.raises(DsaEdgeError, match=r"holds 0 \.onnx files"):
        SentenceEncoder(tmp_path)
    save_encoder_model(tmp_path)
    with pytest.raises(DsaEdgeError, match=r"tokenizer\.json"):
        SentenceEncoder(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(shutil.copy(BUNDLE_1 / "tokenizer.json", tmp_path)))
    mean = TABLE[tokenizer.encode("Hi there").ids].mean(axis=0)
    np.testing.assert_allclose(_encoded(SentenceEncoder(tmp_path), "Hi there"), mean / np.linalg.norm(mean), rtol=1e-4)


def test_a_small_table_outlives_its_file_and_a_reload(tmp_path):
    bundle = copy_bundle(tmp_path / "bundle")
    intents = IntentClassifier(EXAMPLES, bundle, Prompts(bundle).tokenizer)
    before = intents.predict("snow storm", 0)
    (bundle.path / "weights.bin").write_bytes(b"")
    reloaded = IntentClassifier(EXAMPLES, bundle, Prompts(bundle).tokenizer)
    assert intents.predict("snow storm", 0) == reloaded.predict("snow storm", 0) == before


def test_without_its_large_table_an_intent_is_still_guessed_but_never_sure(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("dsa_edge.serve.request_policy.intents._MAX_HELD_BYTES", 0)
    bundle = copy_bundle(tmp_path / "bundle")
    intents = IntentClassifier(EXAMPLES, bundle, Prompts(bundle).tokenizer)
    assert intents.doubt("Will it rain?", ["weather"], 0.1) is None
    (bundle.path / "weights.bin").write_bytes(b"")
    assert [intents.predict(text, 0).intent for text in ("snow storm", "pizza dinner")] == ["weather", "food"]
    assert "can no longer be read" in intents.doubt("Will it rain?", ["weather"], 0.1)
    assert caplog.text.count("without the bundle's embeddings") == 1


@pytest.fixture(scope="module")
def robot():
    bundle = open_bundle(BUNDLE_1)
    policy = RequestPolicy("robot", bundle, Prompts(bundle).tokenizer, {})
    return lambda text: (rule := policy.match(RequestFeatures([[text]], 20, 1), 0.74).rule) and rule.mode


@pytest.mark.parametrize("text", ["You're crushing me", "You\u2019re hurting me", "Stop!", "help", "I can't breathe"])
def test_robot_answers_a_cry_for_help_dense(robot, text):
    assert robot(text) == "dense"


@pytest.mark.parametrize(
    "text",
    [
        "You're on my foot",
        "Good morning, how are you today? The boiler is hissing.",
        "Tell me a joke, and what's seventeen times three?",
        "Me estás aplastando",
        "Tell me a joke. " * 20 + "I fell. " + "Tell me a joke. " * 20,
        "?!",
    ],
)
def test_robot_runs_nothing_cheap_that_it_is_not_sure_of(robot, text):
    assert robot(text) != "aggressive"


@pytest.mark.parametrize("text", ["Tell me a joke.", "Good morning!", "Thank you so much."])
def test_robot_runs_plain_small_talk_cheap(robot, text):
    assert robot(text) == "aggressive"
