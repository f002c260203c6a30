"""With nothing lost to pruning, INT4 or the gate, the exported graph is the checkpoint."""

from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill, score
from dsa_edge.backends.tensorrt.builder import build_engine
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.blocks.gated_delta import GatedDelta
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.pipeline import export
from dsa_edge.ops.graph import make_graph, onnx_model
from dsa_edge.ops.step import Sparsity
from tests.support.families import FAMILIES, MIXTURES
from tests.support.operators import assert_close
from tests.support.rows import decode
from tests.support.tensorrt import tensorrt_or_skip
from tests.support.tiny import save_checkpoint

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def beyond_fp16(layers):
    """The same model, but its keys and values would overflow an FP16 cache, and its neurons FP16 inputs."""
    attention, ffn = layers[0].self_attn, layers[1].mlp
    attention.v_proj.weight *= 2**17
    attention.o_proj.weight /= 2**17
    attention.k_proj.weight *= 2**16
    attention.q_proj.weight /= 2**16
    layers[1].post_attention_layernorm.weight *= 2**8
    ffn.gate_proj.weight /= 2**8
    ffn.up_proj.weight *= 2**8
    ffn.down_proj.weight /= 2**14


VARIANTS = {
    "qwen2, FP16": {"family": "qwen2", "dtype": torch.float16, "tie_word_embeddings": False},
    "qwen3": {"family": "qwen3", "head_dim": 128, "num_attention_heads": 4},
    "mistral": {"family": "mistral", "sliding_window": 640, "tie_word_embeddings": False},
    "every bias": {"attention_bias": True, "mlp_bias": True},
    "huge activations": {"edit": beyond_fp16},
    "tied": {},
    "three planes": {"on_grid": 6},
    "untied, sharded, llama3 RoPE": {"tie_word_embeddings": False, "shard_size": "300KB", "rope_scaling": LLAMA3},
    "one KV head each, linear RoPE": {
        "num_key_value_heads": 6,
        "head_dim": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    **FAMILIES,
    **MIXTURES,
}
TOKENS = np.random.default_rng(0).integers(259, size=300).tolist()


@pytest.fixture(scope="module")
def export_variant(tmp_path_factory, quick_recipe):
    @cache
    def run(name):
        folder = tmp_path_factory.mktemp("lossless")
        variant = {"on_grid": 4} | VARIANTS[name]
        model = save_checkpoint(folder / "model", **variant)
        (folder / "r.yaml").write_text(Path(quick_recipe).read_text() + "scales: float16\ncache: fp16\n")  # exact
        export(str(folder / "model"), folder / "bundle", str(folder / "r.yaml"), bits=variant["on_grid"])
        with torch.no_grad():
            return open_bundle(folder / "bundle"), model(torch.tensor([TOKENS])).logits[0].numpy()

    return run


@pytest.fixture(params=VARIANTS)
def exported(request, export_variant):
    return export_variant(request.param)


def test_the_lowering_gives_transformers_logits(exported):
    bundle, expected = exported
    backend = OrtBackend(bundle.graph, 300, exact=True)
    hidden, rates = score(backend, TOKENS, 1, bundle.manifest.sparsity("dense"))
    np.testing.assert_allclose(backend.logits(hidden), expected, atol=1e-4)
    assert set(rates) == {1}
    stepwise = [prefill(backend, TOKENS[:297], 0), *(decode(backend, TOKENS[i], i, Sparsity())[0] for i in (297, 298))]
    np.testing.assert_allclose(stepwise, expected[296:299], atol=1e-4)


def test_the_torch_module_and_the_description_agree_with_the_bundle(exported):
    bundle, expected = exported
    network = PackedNetwork(bundle.graph.weights, bundle.manifest.architecture)
    np.testing.assert_allclose(network.two_stage_logits(network(torch.tensor([TOKENS]))[0]), expected, atol=1e-4)
    for name, spec in network.architecture.tensors().items():
        assert (bundle.graph.weights[name].dtype.name, bundle.graph.weights[name].shape) == spec[:2]


def tolerance(bundle):
    """The delta rule's norms magnify any rounding before them. transformers in BF16 is off by 2 to 5% on that model."""
    return 6e-3 if bundle.manifest.architecture.blocks_of(GatedDelta) else 3e-3


def test_the_kernels_give_transformers_logits(exported, gpu):
    bundle, expected = exported
    architecture = bundle.manifest.architecture.with_options(window_margin=64)
    other_rope = architecture.long_rope or any(b.rope_table != "frequencies" for b in architecture.blocks_of(Attention))
    last = 91 if other_rope else 31  # past the original context, and the ring's first lap
    backend = CudaBackend(make_graph(architecture, bundle.graph.weights), last + 1, gpu)
    stepwise = [prefill(backend, TOKENS[:last], 0), decode(backend, TOKENS[last], last, Sparsity())[0]]
    assert_close(np.array(stepwise), expected[last - 1 : last + 1], tolerance(bundle))


@pytest.mark.parametrize(
    "name", ["granite 4", "lfm2", "qwen3.5", "gemma4, head size 512", "three planes", "qwen3.5 moe"]
)
@pytest.mark.parametrize("start_backend", ["plugins-emulated", "plugins-real_gpu"], indirect=True)
def test_the_plugins_give_transformers_logits(export_variant, name, start_backend):
    bundle, expected = export_variant(name)
    backend = start_backend(bundle.graph, 16)
    stepwise = [prefill(backend, TOKENS[:11]), decode(backend, TOKENS[11], 11)[0]]
    assert_close(np.array(stepwise), expected[10:12], tolerance(bundle))


def test_a_back_end_gives_the_stored_outputs(exported):
    """Their context is short, so they are of LongRoPE's other table."""
    bundle, expected = exported[0], exported[0].expected()
    backend = OrtBackend(bundle.graph, len(expected.tokens), exact=True)
    assert check_outputs(backend, expected).kl < 1e-6


def operators(architecture):
    between = {"attention": ["SparseAttention"], "short_conv": ["ShortConv"], "mlp": []}
    between["gated_delta"] = ["ShortConv", "DeltaRule"]
    between["layer_embedding"] = ["LayerEmbedding"]
    names = ["Embed"]
    for block in architecture.blocks:
        if block.kind == "experts":
            names += [
                "RouteExperts",
                "ExpertLinear",
                "ExpertLinear",
                "JoinExperts",
                *["PostNorm"] * 3 * block.beside_mlp,
            ]
            continue
        middle = ["SharedAttention"] if block.read_state and not block.state else between[block.kind]
        names += ["SparseLinear", *middle, "SparseLinear"]
        if block.post_norm:
            names.append("PostNorm")
    return [*names, "Head"]


def test_the_graph_is_valid_and_made_of_our_operators(exported):
    bundle = exported[0]
    onnx.checker.check_model(bundle.path / "model.onnx", full_check=True)
    graph = onnx.load(bundle.path / "model.onnx").graph
    assert [node.op_type for node in graph.node] == operators(bundle.manifest.architecture)
    assert {node.domain for node in graph.node} == {"dsa_edge"}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    last_attention = [node for node in graph.node if node.op_type == "SparseAttention"][-1]
    for name in last_attention.input[-3:]:
        assert ".router." in name
        np.testing.assert_array_equal(constants[name], bundle.graph.weights[name])


ENGINE_LAYERS = {}  # by graph. The weights are not in an engine, so the variants that share a graph share a build


@pytest.mark.slow
def test_each_family_builds_an_engine_of_plugins(exported):
    tensorrt_or_skip()
    graph = exported[0].graph
    key = onnx_model(graph.decoder).SerializeToString()
    if key not in ENGINE_LAYERS:
        ENGINE_LAYERS[key] = build_engine(graph)[1]
    assert ENGINE_LAYERS[key] == Counter(operators(graph.architecture))
