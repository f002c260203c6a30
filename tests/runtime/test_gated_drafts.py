"""The rows that verify a draft share one choice of planes, at a threshold that keeps the mode's quality."""

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import advance, prefill
from dsa_edge.bundle.store import open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.quality import text_windows
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.step import CHECK_CHANCES, Span, Sparsity, row_values
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Candidate, Drafter
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.support.released import BUNDLE_1
from tests.support.tiny import TEXT


def in_checks(backend, tokens, sparsity):
    """The logits and the rates of all rows but the first, in steps of as many as the sparsity has chances."""
    size = len(sparsity.chances) or 4
    advance(backend, Span(tokens[:1], 0))
    starts = range(1, len(tokens), size)
    steps = [advance(backend, Span(tokens[at : at + size], at, sparsity, logits=range(size))) for at in starts]
    return np.concatenate([step.logits for step in steps]), np.concatenate([step.rates for step in steps])


def kl(truth, logits):
    truth, logits = (torch.tensor(each).log_softmax(dim=-1) for each in (truth, logits))
    return (truth.exp() * (truth - logits)).sum(dim=-1).numpy()


@pytest.mark.parametrize("chances", [(1, 0.3), CHECK_CHANCES, (1,) * 8, tuple(0.7 ** np.arange(14))])
@pytest.mark.parametrize("mode", ["adaptive", "aggressive"])
def test_a_check_keeps_its_mode_s_kl_at_about_the_rate_that_was_fitted(bundle, mode, chances):
    backend = OrtBackend(open_bundle(bundle.path, "fp16").graph, 64, exact=True)
    lone = bundle.manifest.sparsity(mode)
    settings = Sparsity(), Sparsity(lone.threshold), lone.for_draft(chances)
    windows = text_windows(bundle, TEXT, 57, 12).tolist()
    runs = [zip(*(in_checks(backend, window, each) for window in windows), strict=True) for each in settings]
    (dense, _), (own, own_rates), (shared, rates) = ([*map(np.concatenate, run)] for run in runs)
    weights = np.resize(chances, len(dense))
    assert np.average(kl(dense, shared), weights=weights) == pytest.approx(kl(dense, own).mean(), rel=0.15)
    assert own_rates.mean() < rates.mean() == pytest.approx(lone.check_rate(chances), abs=0.035)


def test_every_back_end_shares_the_choice_as_the_torch_module_does(bundle, start_backend):
    exact = open_bundle(bundle.path, "fp16")
    tokens, sparsity = [5, 66, 7, 88, 9], bundle.manifest.sparsity("aggressive").for_draft(CHECK_CHANCES)
    _, rates = in_checks(start_backend(exact.graph, 8), tokens, sparsity)
    gate = Gate(sparsity.threshold, chances=CHECK_CHANCES)
    PackedNetwork(exact.graph.weights, exact.manifest.architecture)(torch.tensor([tokens]), gate)
    assert len(set(rates)) == 1 and rates[0] == pytest.approx(float(gate.activation_rate()), abs=0.005)


def test_two_requests_checks_in_one_step_keep_their_own_choices(bundle, start_backend):
    backend, sparsity = start_backend(bundle.graph, 8, slots=3), bundle.manifest.sparsity()
    spans = [
        Span([10, 11], 1, sparsity.for_draft((1, 0.5)), 0, [0, 1]),
        Span([90, 91, 92], 1, sparsity.for_draft((1, 0.9, 0.8)), 1, [0, 2]),
        Span([40], 1, sparsity, 2, [0]),
    ]
    for slot in range(3):
        prefill(backend, [3], slot=slot)
    alone = np.concatenate([backend.step([span]).logits for span in spans])
    np.testing.assert_array_equal(backend.step(spans).logits, alone)


@pytest.mark.parametrize(("rows", "chances"), [(3, (1, 0.5)), (17, (1,) * 17), (2, (1, 0)), (2, (1, -1))])
def test_chances_that_do_not_fit_their_rows_are_refused(bundle, rows, chances):
    with pytest.raises(DsaEdgeError, match="rows that share a choice are at most 16, each with a chance above 0"):
        OrtBackend(bundle.graph, 32).step([Span([1] * rows, 0, Sparsity(0.1, chances=chances))])


@pytest.mark.parametrize(("graded", "mode"), [(True, "adaptive"), (True, "dense"), (False, "adaptive")])
def test_the_engine_weighs_a_draft_by_its_chances_and_counts_what_the_check_read(bundle, monkeypatch, graded, mode):
    opened = bundle if graded else open_bundle(BUNDLE_1)
    manifest, backend, ran = opened.manifest, OrtBackend(opened.graph, 32), []
    monkeypatch.setattr(
        Drafter, "draft", lambda *_: [Candidate(7, 0, 0.5), Candidate(8, 1, 0.2), Candidate(9, 0, 0.01)]
    )
    step = backend.step
    backend.step = lambda batch, *given, **options: ran.extend(batch) or step(batch, *given, **options)
    model = Model(opened, Prompts(opened, 32), manifest.sparsity(mode), backend, speculate="lookup")
    usage = model.generate("Hi", raw=True, max_tokens=8).usage
    check, is_gated = ran[1], graded and mode != "dense"
    assert check.sparsity.chances == ((1, 0.5, 0.2, 0.05) if is_gated else ())
    assert (0 < check.sparsity.threshold <= model.sparsity.threshold) == (usage.rates[0] < 1) == is_gated
    meter, architecture = TrafficMeter(manifest), manifest.architecture
    saved = meter.step_bytes([check], [1] * 4) - meter.step_bytes([check], usage.rates[:1] * 4)
    assert saved == pytest.approx((1 - usage.rates[0]) * architecture.code_bytes)
    assert usage.bits_per_weight == pytest.approx(usage.activation_rate * architecture.bits)


def test_a_routed_tree_reads_the_cache_once_with_twice_a_rows_budget(bundle):
    architecture, meter = bundle.manifest.architecture, TrafficMeter(bundle.manifest)
    tree = Span([1] * 4, 400, Sparsity(attention_budget=32), parents=(-1, 0, 0, 2))
    assert row_values("control", [tree], Graph(architecture, {})).T.tolist() == [
        [0] * 4,
        [400, 401, 402, 403],
        [400, 401, 401, 402],
        [64] * 4,
    ]
    apart = sum(architecture.state_bytes_read(position, 32) for position in tree.positions)
    saved = meter.step_bytes([tree._replace(parents=())], [1] * 4) - meter.step_bytes([tree], [1] * 4)
    assert saved == apart - architecture.state_bytes_read(403, 64)


def test_a_batch_is_counted_as_the_union_of_independent_choices(bundle):
    meter, batch = TrafficMeter(bundle.manifest), [Span([1], 5, slot=slot) for slot in range(2)]
    saved = meter.step_bytes(batch, [1, 0.5]) - meter.step_bytes(batch, [0.6, 0.5])
    assert saved == pytest.approx(0.2 * bundle.manifest.architecture.code_bytes)
