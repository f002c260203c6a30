import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.intents import Encoder, Intents
from tests.support.tiny import byte_tokenizer

EXAMPLES = {"weather": ["Will it rain?", "It is sunny."], "food": ["I am hungry.", "Cook some pasta."]}


def test_words_that_no_example_has_are_known_by_their_meaning(bundle):
    intents = Intents(EXAMPLES, bundle, Prompts(bundle).tokenizer)
    assert [intents.guess(text, 0).intent for text in ("snow storm", "pizza dinner", " ")] == ["weather", "food", None]
    assert intents.guess("snow storm", 0.9).intent is None


def test_an_encoder_is_the_mean_of_its_states(tmp_path):
    table = np.random.default_rng(0).standard_normal((258, 8), np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["states"])],
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, None)],
        [helper.make_tensor_value_info("states", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(table, "table")],
    )
    with pytest.raises(DsaEdgeError, match=r"holds 0 \.onnx files"):
        Encoder(tmp_path)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    with pytest.raises(DsaEdgeError, match=r"tokenizer\.json"):
        Encoder(tmp_path)
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    mean = table[byte_tokenizer().encode("Hi there").ids].mean(axis=0)
    np.testing.assert_allclose(Encoder(tmp_path)("Hi there"), mean / np.linalg.norm(mean), rtol=1e-4)
