import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.bundle.layout import dequantize, pack_codes
from dsa_edge.bundle.manifest import Sparsity
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.export.gptq import gptq
from dsa_edge.export.ladder import fit_thresholds
from dsa_edge.export.prune import choose_neurons
from dsa_edge.export.refit import Moments, refit
from dsa_edge.export.sensitivity import Sensitivity
from dsa_edge.progress import SILENT
from tests.support.tiny import TEXT


def correlated(rows, width):
    torch.manual_seed(0)
    return torch.randn(rows, 24) @ torch.randn(24, width) + 0.3 * torch.randn(rows, width) + 2


def test_gptq_beats_rounding_each_weight_alone():
    x, weight = correlated(4096, 160), torch.randn(48, 160)
    hessian = Moments.of([x[None]]).damped

    def error(hessian):
        codes, scales = gptq(weight, hessian)
        rounded = torch.from_numpy(dequantize(pack_codes(codes.numpy()), scales.numpy()))
        return ((x - x.mean(dim=0)) @ (rounded - weight.T)).square().mean()

    assert error(hessian) < 0.4 * error(hessian.diagonal().diag())


def test_gptq_keeps_a_matrix_of_zeros():
    codes, scales = gptq(torch.zeros(8, 32), torch.eye(32, dtype=torch.float64))
    assert not dequantize(pack_codes(codes.numpy()), scales.numpy()).any()


def test_the_refit_makes_up_for_dropped_inputs():
    x, weight = correlated(8192, 128), torch.randn(16, 128)
    kept, y = x[:, :96], x @ weight.T
    moments = Moments.of([kept[None]])
    fitted, bias = refit(weight[:, :96], moments, [kept[None]], [y[None]])
    errors = [((kept - moments.input_mean) @ w.T + bias - y).square().mean() for w in (fitted, weight[:, :96])]
    assert errors[0] < 0.02 * errors[1]


def test_layers_compete_for_neurons_but_keep_one_group_and_their_sinks():
    sinks = torch.arange(96) == 0
    scores = [Sensitivity({}, torch.arange(96.0) * size, sinks) for size in (1e-3, 1, 1e3)]
    kept = [indices.tolist() for indices in choose_neurons(scores, 6)]
    assert kept == [[0, *range(65, 96)], [0, *range(33, 96)], list(range(96))]


def test_a_fitted_threshold_counts_its_rate_in_the_bundle(bundle):
    shape, rates = bundle.manifest.architecture, [0.9, 0.7, 0.55, 0.4]
    windows = text_windows(bundle, TEXT, 128, 4)
    thresholds = fit_thresholds(bundle.graph.weights, shape, torch.from_numpy(windows), rates, SILENT)
    backend = OrtBackend(bundle.graph, shape, 128)
    counted = [np.mean([backend.score(w, 1, Sparsity(t))[1][1:] for w in windows.tolist()]) for t in thresholds]
    assert counted == pytest.approx(rates, abs=0.01)


def test_each_rung_reads_less_and_costs_more_than_the_one_above(bundle):
    ladder = bundle.manifest.ladder
    assert [rung.rate for rung in ladder] == [1, 0.85, 0.74, 0.62, 0.5]
    assert [rung.counted_rate for rung in ladder] == sorted({rung.counted_rate for rung in ladder}, reverse=True)
    assert [rung.kl for rung in ladder] == sorted(rung.kl for rung in ladder)


def test_distillation_improves_the_router(bundle):
    assert bundle.manifest.router.distilled_kl < bundle.manifest.router.initial_kl
    assert bundle.manifest.router.parameters == 2 * ((6 + 2) * 32 * 16 + 2 * 16)


def test_the_frozen_router_chooses_better_than_a_blind_one(bundle):
    tokens = np.random.default_rng(0).integers(256, size=400).tolist()
    blind = {
        name: array * 0 if name.endswith("router.query") else array for name, array in bundle.graph.weights.items()
    }

    def hidden(weights, budget):
        graph = type(bundle.graph)(bundle.graph.model, weights)
        return OrtBackend(graph, bundle.manifest.architecture, 400, exact=True).score(tokens, 1, Sparsity(0, budget))[0]

    dense = hidden(blind, None)
    routed, unguided = (np.square(hidden(weights, 128) - dense).mean() for weights in (bundle.graph.weights, blind))
    assert 0 < routed < 0.8 * unguided
