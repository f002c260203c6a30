import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tokenizers

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.sentence_encoder import Embedder
from tests.support.encoder import TABLE, save_encoder_model
from tests.support.jetson import eventually, write
from tests.support.released import BUNDLE_1
from tests.support.serving import serving

TOKENIZER = tokenizers.Tokenizer.from_file(str(BUNDLE_1 / "tokenizer.json"))
TEXT = "Lift the Box."
STATES = TABLE[TOKENIZER.encode(TEXT).ids]
ROUTE = "/v1/embeddings"


def encoder_in(folder, files=None):
    """`files` are its JSON files, by their names."""
    (folder / "onnx").mkdir(parents=True)
    save_encoder_model(folder / "onnx")
    shutil.copy(BUNDLE_1 / "tokenizer.json", folder)
    return write(folder, {name: json.dumps(value) for name, value in (files or {}).items()})


def modules(*kinds):
    kinds = ["Transformer", *kinds]
    return {"modules.json": [{"path": f"{at}_{kind}", "type": f"models.{kind}"} for at, kind in enumerate(kinds)]}


def embedded(folder, text=TEXT):
    embedder = Embedder(folder)
    return embedder.embed(embedder.tokenize(text))


def usual(text):
    mean = TABLE[TOKENIZER.encode(text).ids].mean(axis=0)
    return mean / np.linalg.norm(mean)


@pytest.fixture(scope="module")
def embedding(bundle, tmp_path_factory):
    folder = encoder_in(tmp_path_factory.mktemp("embedder") / "mini", {"config.json": {"max_position_embeddings": 40}})
    with serving(bundle, embedder=folder, queue=1) as served:
        yield served


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, STATES[0]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [*STATES.max(0), *STATES.mean(0)]),
        ({"pooling_mode": "lasttoken"}, STATES[-1]),
        ({"pooling_mode": ["mean", "cls"]}, [*STATES.mean(0), *STATES[0]]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, STATES.sum(0) / np.sqrt(len(STATES))),
        ({"pooling_mode": "weightedmean"}, np.arange(1, 14) @ STATES / 91),
    ],
)
def test_it_pools_and_normalizes_as_its_folder_says(tmp_path, pooling, expected, normalized):
    files = modules("Pooling", *["Normalize"] * normalized) | {"1_Pooling/config.json": pooling}
    scale = np.linalg.norm(expected) if normalized else 1
    np.testing.assert_allclose(embedded(encoder_in(tmp_path, files)), np.divide(expected, scale), atol=1e-6)


def test_it_takes_the_models_prompt_case_and_length_and_not_the_tokenizers_padding(tmp_path):
    files = {"sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": True}}
    files["config_sentence_transformers.json"] = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    files["tokenizer_config.json"] = {"model_max_length": 1e30}
    cutting = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
    cutting.enable_truncation(4)
    cutting.enable_padding(length=30)
    cutting.save(str(encoder_in(tmp_path, files) / "tokenizer.json"))
    np.testing.assert_allclose(embedded(tmp_path), usual("q: lift the box."), atol=1e-6)
    with pytest.raises(DsaEdgeError, match="has 17 tokens, and the embedder takes 16"):
        embedded(tmp_path, TEXT + "!")


def test_of_several_graphs_it_takes_the_unquantized_and_ignores_a_macs_litter(tmp_path):
    write(encoder_in(tmp_path), {"onnx/._m.onnx": "litter"})
    np.testing.assert_allclose(embedded(tmp_path), usual(TEXT), atol=1e-6)
    write(tmp_path, {"onnx/model_quantized.onnx": "another"})
    with pytest.raises(DsaEdgeError, match=r"holds 2 \.onnx files"):
        Embedder(tmp_path)
    (tmp_path / "onnx/m.onnx").rename(tmp_path / "onnx/model.onnx")
    np.testing.assert_allclose(embedded(tmp_path), usual(TEXT), atol=1e-6)


def test_a_layer_after_the_pooling_must_be_in_the_graph(tmp_path):
    with pytest.raises(DsaEdgeError, match=r"lacks 1_Pooling/config\.json"):
        Embedder(encoder_in(tmp_path, modules("Pooling", "Dense")))
    with pytest.raises(DsaEdgeError, match="ends in Dense"):
        Embedder(write(tmp_path, {"1_Pooling/config.json": "{}"}))
    model = onnx.load(tmp_path / "onnx/m.onnx")
    model.graph.node.append(onnx.helper.make_node("ReduceMin", ["states"], ["sentence_embedding"], axes=[1]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("sentence_embedding", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "onnx/m.onnx")
    np.testing.assert_array_equal(embedded(tmp_path), STATES.min(axis=0))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 8}])
def test_openais_client_gets_each_texts_vector_in_order(embedding, options):
    texts = [TEXT, "é 箱", " ", "x" * 40]
    reply = embedding.openai.embeddings.create(model="any", input=texts, **options)
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    np.testing.assert_allclose([item.embedding for item in reply.data], list(map(usual, texts)), atol=1e-6)
    assert (reply.model, reply.usage.total_tokens) == ("mini", len("".join(texts).encode()))
    assert embedding.openai.embeddings.create(model="any", input=TEXT, **options).data == reply.data[:1]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": ["a", "x" * 41]}, "input[1]", "has 41 tokens, and the embedder takes 40"),
        ({"input": "x" * 900_000}, "input", "has 900,000 characters"),
        ({"input": ["a", ""]}, "input[1]", "is empty"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * 2049}, "input", "at most 2048"),
        ({"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": "a", "dimensions": 4}, "dimensions", "gives 8"),
    ],
)
def test_a_refusal_names_its_cause(embedding, body, param, words):
    reply = embedding.http.post(ROUTE, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


def test_a_stuck_embedder_holds_up_no_chat_and_a_dead_one_is_replaced(embedding):
    assert embedding.http.post(ROUTE, json={"input": "a"}).is_success
    embeddings = embedding.daemon._embeddings
    pid = embeddings._worker.pid
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(embedding.http.post, ROUTE, json={"input": "a"})
        eventually(lambda: embeddings._worker.pending)
        second = pool.submit(embedding.http.post, ROUTE, json={"input": "b"})
        eventually(lambda: embeddings._requests == 2)
        assert embedding.http.post(ROUTE, json={"input": "c"}).status_code == 429
        assert embedding.post().is_success
        os.kill(pid, signal.SIGKILL)
        assert first.result().status_code == 503
        np.testing.assert_allclose(second.result().json()["data"][0]["embedding"], usual("b"), atol=1e-6)


def test_a_server_without_one_names_the_option_and_a_damaged_one_stops_the_start(served, bundle, tmp_path):
    assert "--embedder" in served.http.post(ROUTE, json={"input": "a"}).json()["error"]["message"]
    (encoder_in(tmp_path) / "onnx/m.onnx").write_text("cut")
    with serving(bundle, embedder=tmp_path) as failed:
        assert str(failed.manager.fault).startswith(f"{tmp_path} is no sentence encoder")


def test_plan_takes_the_embedder_from_the_boards_room(bundle, command, tmp_path):
    (encoder_in(tmp_path) / "onnx/m.onnx_data").write_bytes(bytes(10**6))
    words = "plan", bundle.path, "--device", "orin-nano-8", "--json"
    without, beside = (json.loads(command(*words, *more).stdout) for more in ([], ["--embedder", tmp_path]))
    assert beside["embedder_mb"] == pytest.approx(151, abs=0.1)
    assert without["room_mb"] - beside["room_mb"] == pytest.approx(beside["embedder_mb"])
