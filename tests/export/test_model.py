"""The torch module: it is the lowering, it follows the description, and it can be trained."""

from typing import Literal

import numpy as np
import pytest
import torch
import transformers

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.model.blocks.attention import round_to_int8
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.recipe import RouterSettings
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.sparsity.router import distil_router
from dsa_edge.ops.step import ALWAYS, NEVER, Sparsity
from dsa_edge.progress import SILENT
from tests.support.tiny import edit_json

TOKENS = torch.from_numpy(np.random.default_rng(0).integers(259, size=(1, 24)))
KINDS = ["scales", "mean", "bias", "saliency", "norm"]


def with_windows(architecture, windows):
    def changed(block):
        return block.model_copy(update={"window": windows.get(block.layer)}) if block.kind == "attention" else block

    return architecture.with_options(blocks=tuple(map(changed, architecture.blocks)))


def packed(bundle, cache_type="float16", windows=None):
    """With an exact cache unless a test asks for another, since rounding would blur what the tests compare."""
    architecture = bundle.manifest.architecture.with_options(cache_type=cache_type)
    return PackedNetwork(bundle.graph.weights, with_windows(architecture, windows or {}))


def stepwise(network, sizes, gate=None):
    states = network.new_states(1, sum(sizes))
    return torch.cat([network(tokens, gate, states) for tokens in TOKENS.split(sizes, dim=1)], dim=1)


def loss(network, hidden):
    return torch.nn.functional.cross_entropy(network.logits(hidden[0, :-1]), TOKENS[0, 1:])


def test_on_packed_tensors_it_is_the_exact_lowering(bundle):
    network = packed(bundle)
    backend = OrtBackend(open_bundle(bundle.path, "fp16").graph, 24, exact=True)
    expected, hidden = score(backend, TOKENS[0].tolist(), 1, Sparsity())[0], network(TOKENS, Gate(0.0))[0]
    np.testing.assert_allclose(hidden, expected, atol=1e-4)
    np.testing.assert_allclose(network.two_stage_logits(hidden), backend.logits(expected), atol=1e-4)


def test_a_window_is_transformers_sliding_window(checkpoint_copy):
    source = open_checkpoint(str(checkpoint_copy)).load()
    kinds = ["full_attention", "sliding_attention"]
    edit_json(checkpoint_copy / "config.json", model_type="ministral", sliding_window=5, layer_types=kinds)
    network = open_checkpoint(str(checkpoint_copy)).load()
    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_copy)(TOKENS).logits
    torch.testing.assert_close(network.logits(network(TOKENS)), expected)
    torch.testing.assert_close(network.logits(stepwise(network, [3, 1, 1, 1, 8, 1, 9])), expected)
    assert not torch.allclose(source.logits(source(TOKENS)), expected, atol=0.01)


def test_a_layer_with_a_window_gets_no_router(bundle):
    architecture = with_windows(bundle.manifest.architecture, {0: 8})
    settings = RouterSettings(kind="projected", length=32, steps=1)
    with torch.no_grad():
        router, _ = distil_router(bundle.graph.weights, architecture, TOKENS, settings, torch.Generator(), SILENT)
    assert sorted(router) == [f"layers.1.router.{part}" for part in ("bias", "key", "query")]


def test_an_int8_cache_rounds_each_vector_by_its_own_fp16_scale():
    x = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32) * np.float32([[1], [900], [4e-6], [1e-9], [0]])
    scales = (np.abs(x).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    expected = np.rint(x / np.where(scales, scales, 1)).clip(-127, 127) * scales
    vectors = torch.tensor(x, requires_grad=True)
    (rounded := round_to_int8(vectors)).backward(torch.tensor(x))
    np.testing.assert_array_equal(rounded.detach(), expected)
    np.testing.assert_array_equal(vectors.grad, x)


def test_an_int8_cache_holds_keys_rounded_after_rope(bundle):
    def run(kind, state=None):
        network = packed(bundle, cache_type=kind)
        state = state or network.new_states(1, 25)[0][0]
        return state, network.layers[0].blocks[0](network.embedding[TOKENS], state)

    exact, _ = run("float16")
    rounded, expected = run("int8")
    for name in ("keys", "values"):
        assert getattr(rounded, name)[:, :, :24].equal(round_to_int8(getattr(exact, name)[:, :, :24]))
    exact.length = 0
    exact.extend = lambda *_: (rounded.keys[:, :, :24], rounded.values[:, :, :24])
    assert run("float16", exact)[1].equal(expected)


def test_a_block_with_no_torch_module_is_named(bundle):
    class Novel(Mlp):
        kind: Literal["novel"] = "novel"

    architecture = bundle.manifest.architecture.with_options(blocks=(Novel(layer=0, hidden=96, neurons=256),))
    with pytest.raises(DsaEdgeError, match="The block 'novel' has no torch module"):
        PackedNetwork(bundle.graph.weights, architecture)(TOKENS)


@pytest.mark.parametrize("kind", ["scales", "bias", "norm"])
def test_dense_gradients_are_the_finite_differences(bundle, kind):
    network, random = packed(bundle, windows={0: 7}), torch.Generator().manual_seed(0)
    parameters = network.unfreeze([kind])[kind]
    network.double()
    assert len(parameters) == (4 if kind == "norm" else 8)
    assert {id(p) for p in network.parameters() if p.requires_grad} == set(map(id, parameters))
    loss(network, network(TOKENS)).backward()
    with torch.no_grad():
        for parameter in parameters:
            step, ends = 1e-6 * torch.randn(parameter.shape, generator=random, dtype=torch.float64), []
            for move in (step, -2 * step):
                parameter += move
                ends.append(float(loss(network, network(TOKENS))))
            parameter += step
            assert float((parameter.grad * step).sum()) == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-5, abs=0)


def test_a_mean_changes_only_what_a_dropped_input_stands_for(bundle):
    network, gate = packed(bundle), Gate(0.005)
    dense, gated = network(TOKENS), network(TOKENS, gate)
    with torch.no_grad():
        for shift in network.unfreeze(["mean"])["mean"]:
            shift += 0.1
        stored = PackedNetwork(network.tensors(), network.architecture)
        torch.testing.assert_close((network(TOKENS), stored(TOKENS)), (dense, dense), atol=1e-4, rtol=0)
        torch.testing.assert_close(stored(TOKENS, gate), network(TOKENS, gate), atol=1e-4, rtol=0)
        assert not torch.allclose(network(TOKENS, gate), gated, atol=0.1)


def test_the_gate_is_hard_and_its_gradient_is_the_sigmoids():
    x, saliency = torch.randn(2, 9, 16, generator=torch.Generator().manual_seed(0)), torch.linspace(0.5, 2, 16)
    x[0, 3, 3], saliency[0] = 0, 1e20
    leaves = [x.requires_grad_(), saliency.requires_grad_(), threshold := torch.tensor(0.6, requires_grad=True)]
    gate, upstream = Gate(threshold), torch.linspace(-1, 1, 16)
    gated, scores = gate.apply("p", x, saliency, 8, 1, None), x[:, 1:].abs() * saliency
    hard, soft = scores >= 0.6, torch.sigmoid(((scores + 1e-30).log() - threshold.log()) / 0.25)
    assert gated[:, 0].equal(x[:, 0]) and gated[:, 1:].equal(x[:, 1:] * hard)
    assert gate.activation_rate().item() == hard.double().mean().item()
    for got, surrogate in (
        ((gated[:, 1:] * upstream).sum(), ((x[:, 1:] * hard + x[:, 1:].detach() * soft) * upstream).sum()),
        (gate.activation_rate(), soft.mean()),
    ):
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, retain_graph=True) for y in (got, surrogate)))


def test_with_every_option_on_gradients_reach_every_part_through_a_cache_too(bypassing):
    network = packed(bypassing, cache_type="int8", windows={1: 6})
    parameters = [p for kind in network.unfreeze().values() for p in kind]
    threshold = torch.tensor(bypassing.manifest.ladder[2].threshold, requires_grad=True)
    hidden = stepwise(network, [20, 1, 3], gate := Gate(threshold, cutoffs=(NEVER, NEVER)))
    assert len(parameters) == 2 * (4 * 4 + 2) and 0.6 < gate.activation_rate() < 0.9
    for gradient in torch.autograd.grad(loss(network, hidden), [*parameters, threshold]):
        assert gradient.isfinite().all() and gradient.any()


def test_a_bypassed_block_and_a_dense_gate_teach_no_saliency(bypassing):
    network = packed(bypassing)
    saliencies = network.unfreeze()["saliency"]
    for gate, taught in (
        (Gate(torch.tensor(0.0)), [0] * 8),
        (Gate(0.005, cutoffs=(ALWAYS, NEVER)), [1, 1, 0, 0, 1, 1, 1, 1]),
    ):
        gradients = torch.autograd.grad(loss(network, network(TOKENS, gate)), saliencies)
        assert [int(gradient.any()) for gradient in gradients] == taught
    assert gate.bypassed_shares() == {0: 1, 1: 0}


def test_training_keeps_no_float_matrix(bundle):
    network, saved = packed(bundle), []
    network.unfreeze()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        network(TOKENS[:, :4], Gate(0.005))
    held = [tensor.numel() for tensor in network.layers.buffers() if tensor.is_floating_point()]
    assert max(saved + held) <= 4 * 3 * 256 < 96 * 192  # the widest inputs, for three planes; the smallest matrix


def test_padded_planes_change_no_output_no_rate_and_no_stored_tensor(bundle):
    plain, padded = packed(bundle), packed(bundle)
    plain.unfreeze(), padded.unfreeze(padded=True)
    shapes = [[tensor.shape for tensor in layer.state_dict().values()] for layer in padded.layers]
    assert shapes[0] == shapes[1] and len({block.fine for block in bundle.manifest.architecture.blocks}) > 2
    gates = Gate(0.005), Gate(0.005)
    torch.testing.assert_close(padded(TOKENS, gates[0]), plain(TOKENS, gates[1]), atol=1e-4, rtol=0)
    assert gates[0].read == gates[1].read
    for name, array in padded.tensors().items():
        np.testing.assert_array_equal(array, bundle.graph.weights[name], name, strict=True)


def test_a_trained_model_goes_back_to_a_bundles_tensors(bundle):
    network, stored = packed(bundle), {name: array.copy() for name, array in bundle.graph.weights.items()}
    parameters = network.unfreeze()
    untrained = network.tensors()
    before = loss(network, network(TOKENS, Gate(0.005)))
    before.backward()
    with torch.no_grad():
        for parameter in (p for kind in parameters.values() for p in kind):
            parameter -= 1e-3 * parameter.grad.sign()
        trained = network.tensors()
        again = PackedNetwork(trained, network.architecture)
        torch.testing.assert_close(again(TOKENS), network(TOKENS), atol=0.05, rtol=0)  # the scales are INT8 again
        assert loss(again, again(TOKENS, Gate(0.005))) < before
    for name, array in stored.items():
        assert (trained[name].dtype, trained[name].shape) == (array.dtype, array.shape)
        assert np.array_equal(untrained[name], array) and np.array_equal(bundle.graph.weights[name], array)
        is_trained = name.startswith("layers") and name.rpartition(".")[2] in (*KINDS, "scale_units")
        assert np.array_equal(trained[name], array) != (is_trained and "router" not in name) or ".scales" in name, name


def test_every_tensor_is_made_on_the_default_device(bypassing):
    """As on a GPU, torch refuses to mix this device's tensors with the CPU's."""
    with torch.device("meta"):
        network = packed(bypassing, cache_type="int8", windows={1: 6})
        network.unfreeze()
        hidden = network(TOKENS.to("meta"), Gate(0.005, cutoffs=(0, 0)))
        network.two_stage_logits(hidden[0, :2]).sum().backward()
    assert {tensor.device.type for tensor in (*network.parameters(), *network.buffers())} == {"meta"}
