from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.description.blocks import mlp
from dsa_edge.description.tensors import prefixed
from dsa_edge.description.weights import Projection, WeightFormat
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.evaluate.shapes import transformer
from dsa_edge.export.compression.compress import _BlockWork, _Stream, quantize_linear
from dsa_edge.export.compression.gptq import Moments, Rounding, gptq, refit
from dsa_edge.export.compression.importance import choose_neurons, recover
from dsa_edge.export.compression.planes import plane_saliency, share_out_fine
from dsa_edge.export.model.blocks.mlp import Mlp
from dsa_edge.export.model.linear import Linear, PackedLinear
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.recipe import RouterSettings
from dsa_edge.export.sparsity.ladder import Quantiles, find_cliffs, fit_thresholds
from dsa_edge.export.sparsity.router import _Batch, _dense_heads, _softening, distil_router
from dsa_edge.ops.graph import make_graph
from dsa_edge.ops.step import Sparsity
from dsa_edge.progress import SILENT
from tests.support.tiny import TEXT

PLAIN, GRADED = WeightFormat(), WeightFormat(graded=True)


def correlated(rows, width):
    torch.manual_seed(0)
    return torch.randn(rows, 24) @ torch.randn(24, width) + 0.3 * torch.randn(rows, width) + 2


def rounded(weight, hessian, form=PLAIN, fine=0):
    rounding = Rounding.of(weight, hessian, form, fine)
    [planes], scales = gptq([rounding], form, fine), rounding.scales
    tensors = form.pack_planes([plane.numpy() for plane in planes]) | form.pack_scales(scales.numpy())
    return torch.from_numpy(form.matrix(prefixed("w", tensors), "w")).T


def test_matrices_that_are_rounded_together_get_the_codes_that_each_gets_alone():
    hessians = [Moments.of([rows[None] * torch.rand(96)]).damped() for rows in correlated(900, 96).chunk(3)]
    roundings = [Rounding.of(torch.randn(32, 96), hessian, GRADED, 32) for hessian in hessians]
    for rounding, planes in zip(roundings, gptq(roundings, GRADED, 32), strict=True):
        torch.testing.assert_close(planes, gptq([rounding], GRADED, 32)[0], atol=0, rtol=0)


def test_gptq_beats_rounding_each_weight_alone():
    x, weight = correlated(4096, 160), torch.randn(48, 160)
    hessian = Moments.of([x[None]]).damped()

    def error(hessian):
        return ((x - x.mean(dim=0)) @ (rounded(weight, hessian) - weight).T).square().mean()

    assert error(hessian) < 0.4 * error(hessian.diagonal().diag())


def test_gptq_keeps_a_matrix_of_zeros():
    assert not rounded(torch.zeros(8, 32), torch.eye(32, dtype=torch.float64)).any()


def test_two_planes_hold_the_same_weights_as_int4():
    weight, hessian = torch.randn(64, 160), Moments.of([correlated(1024, 160)[None]]).damped()
    assert rounded(weight, hessian, GRADED).equal(rounded(weight, hessian))


def test_a_fine_input_has_a_sixteenth_of_the_error_and_absorbs_that_of_its_likes():
    x, weight = correlated(4096, 160), torch.randn(64, 160)
    alone = (rounded(weight, torch.eye(160, dtype=torch.float64), GRADED, 64) - weight).square()
    assert alone[:, 64:].mean() / alone[:, :64].mean() == pytest.approx(14, rel=0.2)

    def error(fine):
        return ((x - x.mean(dim=0)) @ (rounded(weight, Moments.of([x[None]]).damped(), GRADED, fine) - weight).T).var()

    assert error(64) < 0.15 * error(0)


def test_the_inputs_that_vary_most_get_the_third_plane_and_the_product_stays_in_their_own_order():
    torch.manual_seed(0)
    large = torch.arange(1, 96, 3)
    x, linear = torch.randn(1, 2048, 96) + 3, Linear(torch.randn(64, 96))
    x[..., large] *= 5
    tensors = quantize_linear(linear, Moments.of([x]), GRADED, 32)
    assert tensors["order"].tolist() == [*large.tolist(), *(i for i in range(96) if i % 3 != 1)]
    error = PackedLinear(prefixed("w", tensors), "w", GRADED)(x) - linear(x)
    assert error.std() < 0.04 * linear(x).std(dim=1).mean()


def test_third_planes_go_where_rounding_costs_most_and_keep_their_bytes():
    even = transformer(64, (2, 1, 32), [128, 128], 64).with_bits(4.5)
    costs = {name: np.ones(projection.inputs) for name, projection in even.projections.items()}
    costs["layers.1.down"][5:69], costs["layers.0.qkv"][:] = 100, 50
    shared = share_out_fine(even, costs)
    assert shared.projections["layers.0.qkv"].fine == 64 and shared.projections["layers.1.down"].fine >= 64
    assert shared.projections["layers.0.gate_up"].fine == 0 and shared.bits == even.bits == pytest.approx(4.5, abs=0.1)


def test_a_planes_saliency_is_the_error_that_it_removes():
    torch.manual_seed(0)
    weight, gradients = torch.randn(512, 64), torch.rand(512)
    weight[:, 40] /= 50
    projection = Projection("w", 64, 512, GRADED, fine=32)
    moments = Moments.of([torch.randn(1, 8192, 64) * torch.tensor([2.0, 1.0]).repeat_interleave(32)])
    packed = PackedLinear(prefixed("w", quantize_linear(Linear(weight), moments, GRADED, 32)), "w", GRADED)
    gains = (plane_saliency(projection, weight, packed.planes, gradients).square() * 2 * 128).split([64, 64, 32])
    read = torch.zeros(32, 512)
    for plane, gain in zip(packed.planes.split([64, 64, 32]), gains, strict=True):
        before = (weight.T[:32] - read).square() @ gradients
        read += plane[:32]
        removed = before - (weight.T[:32] - read).square() @ gradients
        assert float(gain[:32].sum()) == pytest.approx(float(removed.sum()), rel=0.05)
    assert gains[0][40] == gains[1][40]  # one plane of such small weights is worse than none


def test_the_refit_makes_up_for_dropped_inputs():
    x, weight = correlated(8192, 128), torch.randn(16, 128)
    kept, y = x[:, :96], x @ weight.T
    moments = Moments.of([kept[None]])
    fitted = refit(weight[:, :96], moments, [kept[None]], [y[None]])
    unfitted = Linear(weight[:, :96], fitted.mean, fitted.bias)
    assert (fitted(kept) - y).square().mean() < 0.02 * (unfitted(kept) - y).square().mean()


def test_a_refit_through_a_product_equals_one_to_its_outputs():
    torch.manual_seed(0)
    theirs, source = correlated(512, 32)[None] + 1, Linear(torch.randn(96, 32), bias=torch.randn(96))
    ours = theirs + 0.1 * torch.randn(1, 512, 32)
    moments = Moments.of([ours])
    direct = refit(source.weight, moments, [ours], [source(theirs)])
    through = refit(source.weight, moments, [ours], [theirs], source)
    torch.testing.assert_close(through.weight, direct.weight, atol=1e-3, rtol=0)
    torch.testing.assert_close(through.bias, direct.bias, atol=1e-4, rtol=0)


def test_a_hessian_that_is_summed_in_bands_is_the_whole_one():
    torch.manual_seed(0)
    windows = list(torch.randn(2, 1, 40, 416))
    moments = Moments.of(windows)
    centred = torch.cat(windows, dim=1)[0].double() - moments.input_mean
    torch.testing.assert_close(moments.hessian, centred.T @ centred, atol=1e-3, rtol=0)


def test_only_a_head_whose_router_is_too_sure_of_the_wrong_key_gets_softer_scores():
    """Each head attends to key 100 alone. In two, more tiles than the floor precede it, and it needs 2% of the mass."""
    keys = torch.zeros(3, 512, 1)
    keys[:, 100] = 30
    batch = _Batch(torch.ones(3, 1, 1, 1), keys, torch.tensor([511]), torch.zeros(1, 512))
    scores = torch.full((3, 1, 1, 512), -100.0)
    scores[..., 0] = 0
    scores[1:, ..., 200:240:8] = torch.tensor([-5.0, -8.0]).view(2, 1, 1, 1)
    scores[..., 100] = torch.tensor([-30.0, -6.0, -9.0]).view(3, 1, 1)
    student = SimpleNamespace(scores=lambda _: scores)
    assert _softening(student, [batch]).tolist() == pytest.approx([1, 0.5, 0.35])


def test_a_head_whose_router_often_ranks_the_right_key_last_is_dense():
    """Of 500 queries for key 100, the routers rank it last for 1 and for 2. The third head is diffuse."""
    keys = torch.zeros(3, 512, 1)
    keys[:2, 100] = 30
    batch = _Batch(torch.ones(3, 1, 500, 1), keys, torch.full((500,), 511), torch.zeros(500, 512))
    scores = torch.zeros(3, 1, 500, 512)
    scores[:2, ..., 100] = 10
    scores[0, :, :1, 100] = -10
    scores[1, :, :2, 100] = -10
    assert _dense_heads(SimpleNamespace(scores=lambda _: scores), [batch]).tolist() == [False, True, False]


@pytest.mark.parametrize("position", [0, 1])
def test_the_error_in_a_massive_row_does_not_spoil_the_other_rows(position):
    """Granite's attention sinks are a thousand times the usual size, and arrive with an error of about 1%."""

    def later_error(size):
        torch.manual_seed(0)
        block = mlp.Mlp(layer=0, hidden=32, neurons=64, format=GRADED)
        linears = {"gate_up": Linear(torch.randn(128, 32) / 6), "down": Linear(torch.randn(32, 64) / 6)}
        architecture = SimpleNamespace(norm_epsilon=1e-5)
        module = Mlp(block, architecture, linears, {"gate_up.norm": torch.ones(32)})
        hidden = torch.randn(8, 256, 32)
        hidden[:, position] *= size
        source = _Stream(hidden, ())
        compressed = _Stream(hidden * (1 + 0.01 * torch.randn_like(hidden)), ())
        gradients = {
            f"{block.prefix}.{name}.gradients": np.ones(len(linear.weight), "f") for name, linear in linears.items()
        }
        _BlockWork(module, block, gradients, source, compressed).run(None, 0)
        return (torch.cat(compressed.hidden) - torch.cat(source.hidden))[:, 2:].square().mean()

    assert later_error(3000) < 1.05 * later_error(1)


def test_blockwise_distillation_brings_a_block_nearer_on_inputs_it_never_saw():
    torch.manual_seed(0)
    gate_up, down = Linear(torch.randn(64, 32) / 6), Linear(torch.randn(32, 32) / 6)
    module = Mlp(mlp.Mlp(layer=0, hidden=32, neurons=32), None, {"gate_up": gate_up, "down": down}, {})
    windows = list(torch.randn(9, 1, 256, 32))
    wanted = [x + down(module.mix(gate_up(x), None)) for x in windows]
    start = [Linear(gate_up.weight + torch.randn(64, 32) / 60), down]
    trained = recover(module, start, windows[:8], windows[:8], wanted[:8], 200)
    x = windows[8]
    before, after = ((x + d(module.mix(g(x), None)) - wanted[8]).square().mean() for g, d in (start, trained))
    assert after < before / 3


def test_layers_compete_for_neurons_but_keep_one_group_and_their_sinks():
    scores = [np.r_[np.inf, np.arange(1, 96) * size] for size in (1e-3, 1, 1e3)]
    kept = [indices.tolist() for indices in choose_neurons(scores, 6)]
    assert kept == [[0, *range(65, 96)], [0, *range(33, 96)], list(range(96))]


def test_a_fitted_threshold_counts_its_rate_in_the_bundle(bundle):
    architecture, rates = bundle.manifest.architecture, [0.9, 0.7, 0.55, 0.4]
    windows = text_windows(bundle, TEXT, 128, 4)
    model = Simulation(bundle.graph.weights, architecture, SILENT)
    thresholds = fit_thresholds(model, Quantiles(model, torch.from_numpy(windows)), rates).values()
    backend = OrtBackend(bundle.graph, 128)
    counted = [np.mean([score(backend, w, 1, Sparsity(t))[1][1:] for w in windows.tolist()]) for t in thresholds]
    assert counted == pytest.approx(rates, abs=0.01)


def test_each_rung_reads_less_and_costs_more_than_the_one_above(bundle):
    ladder = bundle.manifest.ladder
    assert [rung.rate for rung in ladder] == [1, 0.85, 0.72, 0.62, 0.5, 0.4]
    assert [rung.counted_rate for rung in ladder] == sorted({rung.counted_rate for rung in ladder}, reverse=True)
    assert [rung.kl for rung in ladder] == sorted(rung.kl for rung in ladder)


def test_distillation_improves_the_router(bundle):
    assert bundle.manifest.router.distilled_kl < bundle.manifest.router.initial_kl
    assert bundle.manifest.router.parameters == 2 * ((6 + 2) * 32 * 16 + 2 * 16)


def test_a_projection_that_costs_far_more_than_predicted_is_found(bundle):
    architecture, windows = bundle.manifest.architecture, torch.from_numpy(text_windows(bundle, TEXT, 128, 4))
    threshold, name = bundle.manifest.ladder[3].threshold, "layers.1.gate_up"
    misjudged = bundle.graph.weights | {f"{name}.saliency": bundle.graph.weights[f"{name}.saliency"] / 10}
    assert find_cliffs(Simulation(bundle.graph.weights, architecture, SILENT), windows, threshold) == []
    assert find_cliffs(Simulation(misjudged, architecture, SILENT), windows, threshold) == [name]


@pytest.mark.parametrize("kind", ["projected", "pooled"])
def test_the_frozen_router_chooses_better_than_a_blind_one(bundle, kind):
    architecture, windows = bundle.manifest.architecture, torch.from_numpy(text_windows(bundle, TEXT, 128, 1))
    settings = RouterSettings(kind=kind, length=128, steps=30)
    with torch.no_grad():
        router, report = distil_router(bundle.graph.weights, architecture, windows, settings, torch.Generator(), SILENT)
    assert report.parameters == {"projected": 8256, "pooled": 2 * (6 + 2 + 2) * 32}[kind]
    tokens = np.random.default_rng(0).integers(256, size=400).tolist()

    def covered(router):
        graph = make_graph(architecture.with_options(router=kind), bundle.graph.weights | router)
        backend = OrtBackend(graph, 400, measure_coverage=True)
        score(backend, tokens, 1, Sparsity(0, 128))
        assert backend.coverage[:152] == pytest.approx(1, abs=1e-5)
        return backend.coverage[152:].mean()

    blind = {name: array * 0 if name.endswith("query") else array for name, array in router.items()}
    assert covered(blind) + 0.01 < covered(router) < 0.9
