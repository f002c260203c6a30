"""What export writes is what its Architecture says, with either type of scale."""

from pathlib import Path

import numpy as np
import pytest
import torch

from dsa_edge import DsaEdgeError
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.tensors import prefixed
from dsa_edge.description.weights import WeightFormat, pack_codes, unpack_codes
from dsa_edge.export import pipeline
from dsa_edge.export.compression.gptq import Rounding, gptq
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.output import Quantized
from dsa_edge.export.source.checkpoint import open_checkpoint
from tests.support.tiny import TEXT, byte_tokenizer, save_checkpoint

INT8 = WeightFormat(scale_type="int8")


def described(tensors):
    return {name: (a.dtype.name, a.shape) for name, a in tensors.items()}


def specs(architecture):
    return {name: spec[:2] for name, spec in architecture.tensors().items()}


def without_router(architecture):
    return {name: spec[:2] for name, spec in architecture.tensors().items() if spec.role != "router"}


@torch.no_grad()
def kl(source, network):
    """Over 8,192 tokens. The recipe's own 126 are too few, since the machine's rounding moves their KL by a tenth."""
    tokens = torch.tensor(byte_tokenizer().encode(TEXT.read_text()).ids[-8192:]).view(-1, 64)
    expected, found = (one.logits(one(tokens)).log_softmax(-1) for one in (source, network))
    return (expected.exp() * (expected - found)).sum(-1).mean()


@pytest.fixture(scope="module")
def fp16_scales(tmp_path_factory, checkpoint, recipe):
    folder = tmp_path_factory.mktemp("fp16")
    (folder / "r.yaml").write_text(Path(recipe).read_text() + "scales: float16\n")
    pipeline.quantize(str(checkpoint), folder / "out", str(folder / "r.yaml"))
    return folder / "out"


def test_a_bundles_tensors_are_those_of_its_architecture(bundle, bypassing):
    for each, bypass in ((bundle, False), (bypassing, True)):
        architecture = each.manifest.architecture
        attention, mlp = architecture.layer(0)
        assert (attention.head_norms, attention.state.sketch_width, mlp.bypass) == (False, 16, bypass)
        assert described(each.graph.weights) == specs(architecture)


def test_so_are_a_pruned_untied_qwen3s_with_a_router_chosen_in_the_second_step(tmp_path, quick_recipe):
    save_checkpoint(tmp_path / "model", family="qwen3", tie_word_embeddings=False)
    done = pipeline.quantize(str(tmp_path / "model"), tmp_path / "packed", quick_recipe, keep=0.7)
    assert described(Quantized.load(tmp_path / "packed").tensors) == without_router(done.architecture)
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text().replace("{length", "{kind: pooled, length"))
    architecture = pipeline.export(
        str(tmp_path / "packed"), tmp_path / "out", str(tmp_path / "r.yaml"), keep=0.7
    ).architecture
    attention, mlp = architecture.layer(0)
    assert (attention.head_norms, attention.router, mlp.bypass) == (True, "pooled", False)
    assert described(open_bundle(tmp_path / "out").graph.weights) == specs(architecture)


def test_int8_scales_are_described_and_cost_little(fp16_scales, checkpoint, bundle):
    quantized, architecture, tensors = Quantized.load(fp16_scales), bundle.manifest.architecture, bundle.graph.weights
    assert {block.format for block in architecture.blocks} == {WeightFormat(scale_type="int8", graded=True)}
    assert architecture.head_format == INT8 != quantized.provenance.architecture.head_format
    assert described(quantized.tensors) == without_router(quantized.provenance.architecture)
    network = PackedNetwork(tensors, architecture)
    wider = PackedNetwork(quantized.tensors, quantized.provenance.architecture)
    source = open_checkpoint(str(checkpoint)).load()
    assert kl(source, network) < 1.15 * kl(source, wider)
    np.testing.assert_array_equal(network.scan.weight.T, INT8.matrix(tensors, "head"))
    network.unfreeze()
    for name, array in network.tensors().items():
        np.testing.assert_array_equal(array, tensors[name], name, strict=True)


def test_the_type_of_the_scales_is_settled_by_quantize(fp16_scales, recipe, tmp_path):
    with pytest.raises(DsaEdgeError, match="already quantized with scales float16"):
        pipeline.export(str(fp16_scales), tmp_path / "out", recipe)


def test_codes_are_rounded_against_the_int8_scales_that_ship():
    """One group in eight is far larger than the rest, which leaves those only a few levels of scale."""
    weight = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
    weight[:, :32] *= 40
    weight[0], weight[1, 64:96], hessian = 0, 0, torch.eye(256, dtype=torch.float64)

    def shipped(codes, scales):
        return prefixed("w", {"codes": pack_codes(codes[0].numpy()), **INT8.pack_scales(scales.numpy())})

    def rounded(form):
        rounding = Rounding.of(weight, hessian, form)
        return gptq([rounding], form)[0], rounding.scales

    codes, scales = rounded(INT8)
    tensors = shipped(codes, scales)
    np.testing.assert_array_equal(INT8.unpack_scales(tensors, "w"), scales)
    nearest = (weight.T / scales.repeat_interleave(32, dim=0)).round().clamp(-8, 7) + 8
    np.testing.assert_array_equal(unpack_codes(tensors["w.codes"]), nearest)
    assert 0.3 < (scales < 0).float().mean() < 0.7
    errors = [(INT8.matrix(t, "w") - weight.T.numpy())[32:].var() for t in (tensors, shipped(*rounded(WeightFormat())))]
    assert errors[0] < 0.7 * errors[1]
