"""Export's check of recall, which sets each mode's coverage."""

import numpy as np
import pytest
import torch

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import advance, prefill
from dsa_edge.bundle.manifest import DENSE, Mode
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.evaluate.divergence import log_softmax
from dsa_edge.evaluate.quiz import Quiz
from dsa_edge.evaluate.shapes import like_gemma_4, random_graph, transformer
from dsa_edge.export import pipeline
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.recipe import load_recipe
from dsa_edge.export.sparsity import recall, router
from dsa_edge.export.sparsity.recall import Answers, answer, with_coverages
from dsa_edge.ops.step import ROW_INPUTS, Span, Sparsity
from dsa_edge.ops.tree import chain
from dsa_edge.progress import SILENT
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.states import MODELS
from tests.support.tiny import RECIPE, Listening, export_tiny, save_checkpoint

TOKENS = np.random.default_rng(0).integers(45, size=544).tolist()
AIMS = load_recipe().modes
MODES = {"dense": DENSE} | {name: aim.at_rate(aim.rate) for name, aim in AIMS.items()}
SHAPES = {
    "projected": transformer(64, (4, 2, 16), [32, 32], 45),
    "pooled": transformer(64, (4, 2, 16), [32, 32], 45, router="pooled"),
    "dense heads": transformer(64, (4, 2, 16), [32, 32], 45, dense_heads=True),
    "delta": MODELS["delta"],
    "experts": MODELS["experts"],
    "shared": like_gemma_4(transformer(64, (2, 1, 16), [32] * 4, 45, {0: 6, 2: 6}), 32, 2, 32),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_check_measures_what_the_lowering_gives(early_routing, monkeypatch, name):
    graph, quiz = random_graph(SHAPES[name]), Quiz(TOKENS, 520, [slice(3, 4), slice(9, 11)])
    monkeypatch.setattr("dsa_edge.ops.step.PROMPT_BUDGET", 34)
    with torch.no_grad():
        answers = answer(Simulation(graph.weights, graph.architecture, SILENT), quiz, [0, 0.3], [0.5])
    backend = OrtBackend(graph, 544, exact=True, measure_coverage=True)

    def ask(coverage, sparsity):
        prefill(backend, quiz.tokens[:520], coverage=coverage)
        return log_softmax(advance(backend, Span(quiz.tokens[520:], 520, sparsity, logits=range(24))).logits)

    def chances(found):
        return np.exp([found[2, TOKENS[523]], found[8, TOKENS[529]] + found[9, TOKENS[530]]])

    expected = ask(0, Sparsity())
    for (prefill_coverage, coverage), measured in answers.items():
        found = ask(prefill_coverage, Sparsity(attention_budget=34, attention_coverage=coverage))
        assert measured.share == pytest.approx(backend.keys_read[520:].mean() / 532.5, abs=0.002)
        assert measured.kl == pytest.approx((np.exp(expected) * (expected - found)).sum(axis=1).mean(), rel=0.1)
        assert measured.drop == pytest.approx((chances(expected) - chances(found)).max(), rel=0.1, abs=1e-4)


@pytest.fixture
def choose(bundle, monkeypatch):
    def choose(outcome, context=32768, aims=AIMS, share=lambda coverage: coverage / 8):
        def answer(model, quiz, prefills, coverages):
            assert len(quiz.tokens) == min(context, 4096)
            return {
                (one, other): Answers(*outcome(one, other), share(other)) for one in prefills for other in coverages
            }

        monkeypatch.setattr(recall, "answer", answer)
        architecture = bundle.manifest.architecture.with_options(max_context=context)
        model = Simulation(bundle.graph.weights, architecture, Listening())
        modes = with_coverages(MODES, aims, model, Tokenizer(bundle.text, bundle.manifest.template_tokens))
        return [(mode.attention_coverage, mode.prefill_coverage) for mode in modes.values()][1:], modes, model.progress

    return choose


def test_a_model_that_loses_nothing_keeps_the_recipes_coverages(choose):
    chosen, modes, progress = choose(lambda *_: (0.0, 0.0))
    assert chosen == [(0.99, 0), (0.98, 0.9), (0.9, 0.9)] and not progress.notes
    assert (modes["dense"], modes["aggressive"].attention_share) == (DENSE, 0.11)
    assert not any(mode.long_coverage for mode in modes.values())


def test_a_mode_that_loses_a_fact_covers_more_or_reads_every_key(choose):
    chosen, _, progress = choose(lambda _, coverage: (0.3 * (coverage < 0.99), 0.0))
    assert chosen == [(0.99, 0), (0.99, 0.9), (0.99, 0.9)] and "adaptive reads 99.0% of" in progress.notes[0]
    _, modes, progress = choose(lambda *_: (0.3, 0.0))
    assert modes["adaptive"] == Mode(rate=0.62, attention_budget=None) and "reads every key" in progress.notes[0]


def test_a_mode_gets_sparse_prefill_only_if_that_holds(choose):
    assert choose(lambda prefill, _: (0.3 * bool(prefill), 0.0))[0] == [(0.99, 0), (0.98, 0), (0.9, 0)]
    assert choose(lambda prefill, _: (0.0, 0.2 * bool(prefill)))[0] == [(0.99, 0), (0.98, 0), (0.9, 0.9)]
    assert choose(lambda prefill, _: (0.3 * (prefill == 0.9), 0.0))[0] == [(0.99, 0), (0.98, 0.95), (0.9, 0.95)]
    assert choose(lambda *_: (0.0, 0.0), context=8192)[0] == [(0.99, 0), (0.98, 0), (0.9, 0)]


def diffuse(coverage):
    return float(np.interp(coverage, [0.8, 0.9, 0.97, 0.98, 0.99], [0.2, 0.33, 0.55, 0.61, 0.71]))  # as SmolLM3-3B


@pytest.mark.parametrize(
    ("outcome", "context", "expected"),
    [
        (lambda *_: (0.0, 0.0), 65536, [(0.98, 0.49), (0.88, 0.24), (0.8, 0.16)]),
        (lambda *_: (0.0, 0.0), 8192, [(0, 0)] * 3),
        (lambda prefill, own: (0.3 * (prefill and own < 0.95), 0.0), 65536, [(0.98, 0.49), (0.95, 0.39), (0.8, 0.16)]),
        (lambda _, own: (0.0, 0.2 * (own < 0.98)), 65536, [(0.98, 0.49), (0, 0), (0.8, 0.16)]),
        (lambda _, own: (0.3 * (own == 0.95), 0.0), 65536, [(0.98, 0.49), (0.97, 0.44), (0.8, 0.16)]),
    ],
)
def test_a_long_contexts_coverage_falls_to_the_recipes_share_unless_that_does_harm(choose, outcome, context, expected):
    modes = choose(outcome, context, share=diffuse)[1]
    assert [(modes[name].long_coverage, modes[name].long_share) for name in AIMS] == expected


def test_rows_get_the_coverage_and_the_floor_of_their_position():
    mode = Mode(
        rate=1, attention_budget=2048, attention_share=0.5, attention_coverage=0.98, long_coverage=0.9, long_share=0.25
    )
    sparsity = Sparsity().routed_as(Mode.model_validate_json(mode.model_dump_json()))

    def coverages(position, sparsity=sparsity, **more):
        return ROW_INPUTS["coverage"].values(Span([0, 0], position, sparsity, **more), None)

    assert coverages(8190) == [0.98] * 2 and coverages(32768) == coverages(60000) == pytest.approx([0.9] * 2)
    first, second = coverages(20480)
    assert (first, second) == pytest.approx((0.94, 0.94 - 0.08 / 24576), abs=1e-9)
    assert coverages(20480, parents=chain(2)) == [first] * 2
    assert [Span([0], 0, sparsity).least_keys(at) for at in (8191, 12000, 32767)] == [1024, 1024, 2048]
    floored = sparsity.routed_also_as(Mode(rate=1, attention_budget=1024, attention_share=0.3, attention_coverage=0.95))
    assert (coverages(8000, floored)[0], coverages(32768, floored)[0]) == pytest.approx((0.98, 0.95))
    assert floored.budget_at(32767) == 9728


def test_a_model_without_rope_distils_its_router_on_twice_the_text():
    plain = SHAPES["projected"]
    without = plain.with_options(rope_table="none")
    lengths = map(load_recipe().router.length_for, (plain, without, without.with_options(max_context=3000)))
    assert list(lengths) == [2048, 4096, 3000]


def test_a_fixed_budget_stays_and_so_does_one_that_holds_the_whole_context(choose):
    fixed = AIMS | {"aggressive": AIMS["aggressive"].model_copy(update={"attention_coverage": 0})}
    _, modes, _ = choose(lambda *_: (0.0, 0.0), 4096, fixed)
    assert [modes[name] == MODES[name] for name in AIMS] == [True, False, True]


def test_an_exported_mode_reads_a_short_context_whole_and_a_long_one_by_its_coverage(tmp_path):
    export_tiny(tmp_path / "long", max_position_embeddings=1280)
    bundle = open_bundle(tmp_path / "long")
    mode = bundle.manifest.modes["aggressive"]
    assert mode.attention_coverage >= 0.9 and not bundle.manifest.modes["adaptive"].attention_coverage
    keys = Span([0], 0, bundle.manifest.sparsity("aggressive")).least_keys
    assert (keys(1000), keys(1279)) == (1024, 256)
    assert Span([0], 0, bundle.manifest.sparsity("aggressive", attention_budget=512)).least_keys(1279) == 512


def test_dense_heads_pass_through_a_quantized_folder_and_follow_a_new_router(tmp_path, monkeypatch):
    def dense_heads(folder):
        graph = open_bundle(folder).graph
        marks = {name: array.tolist() for name, array in graph.weights.items() if name.endswith("router.dense")}
        assert sum(block.dense_heads for block in graph.architecture.blocks_of(Attention)) == len(marks)
        return marks

    found = iter(torch.tensor([[0, 1], [0, 0], [0, 0], [1, 0]], dtype=torch.bool))  # by two routers, in two layers
    monkeypatch.setattr(router, "DENSE_PROMPT", 512)
    monkeypatch.setattr(router, "_dense_heads", lambda *_: next(found))
    save_checkpoint(tmp_path / "source")
    (tmp_path / "first.yaml").write_text(RECIPE)
    (tmp_path / "second.yaml").write_text(RECIPE.replace("steps: 30", "steps: 2"))
    pipeline.quantize(f"{tmp_path}/source", tmp_path / "quantized", f"{tmp_path}/first.yaml")
    for name in "first", "second":
        pipeline.export(f"{tmp_path}/quantized", tmp_path / name, f"{tmp_path}/{name}.yaml")
    assert dense_heads(tmp_path / "first") == {"layers.0.router.dense": [0, 1]}
    assert dense_heads(tmp_path / "second") == {"layers.1.router.dense": [1, 0]}
