"""The draft layer on every back end, and in a request."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import dsa_edge
from dsa_edge.backends import cuda_parts, plan
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.description.architecture import Narrowing
from dsa_edge.evaluate.shapes import random_draft, random_graph
from dsa_edge.export.model.linear import PackedLinear
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.tuning.draft import DraftNetwork
from dsa_edge.ops.graph import make_graph
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import DRAFT_RANKS, NO_SPARSITY, DraftStep, Span
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Drafter
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.support.rows import Row, decode, run
from tests.support.sharing import LONG, SAMPLED, draft_with, queued, spy

TOKENS = np.random.default_rng(0).integers(256, size=30).tolist()


@pytest.fixture(scope="module")
def drafting(bundle):
    """The tiny bundle with a narrow, random draft layer, whose window is shorter than the tests' prompts."""
    shape = bundle.manifest.architecture.with_draft(96).with_options(cache_type="float16")
    shape = shape.with_int8_prefill([])  # as `by_torch` multiplies
    narrowing = Narrowing(width=64, kv_heads=1, rank=32)
    shape = shape.model_copy(update={"draft": shape.draft.model_copy(update={"window": 11, "narrowing": narrowing})})
    graph = make_graph(shape, bundle.graph.weights | random_draft(shape))
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"architecture": shape}), graph=graph)


def by_torch(bundle, tokens, guessed):
    """The probability of each token after some `guessed` ones, by the module that `tune` trains."""
    shape, weights = bundle.manifest.architecture, bundle.graph.weights
    stored = {name: f"draft.layers.0.{name}" for name in ("qkv", "out", "gate_up", "down")}
    stored |= {name: f"draft.{name}" for name in ("input", "fusion", "bottleneck", "head")}
    norms = {name: torch.tensor(weights[f"{at}.norm"]) for name, at in stored.items() if f"{at}.norm" in weights}
    linears = {name: PackedLinear(weights, at, shape.head_format) for name, at in stored.items() if name != "input"}
    network = DraftNetwork(shape, torch.tensor(weights["draft.rope.frequencies"]), norms, linears)
    model = PackedNetwork(weights, shape)
    outputs = [embedded := model.embedding[torch.tensor([tokens + guessed])]]
    for layer in model.layers:
        outputs.append(layer(outputs[-1]))
    states = [outputs[1:][index] for index in (*shape.draft.taps, -1)]
    chances = list(network.logits(embedded, states, len(guessed) + 1))[-1][0, -1].softmax(dim=0)
    return dict(zip(weights["draft.head.choices"].tolist(), chances.tolist(), strict=True))


def assert_same(tree, step, bundle, tokens):
    """Each node proposes what the torch module does after its path, and each pass ran the likeliest proposals."""
    assert len(tree.tokens) == len(tree.probabilities) == DRAFT_RANKS * step.nodes == DRAFT_RANKS * (1 + len(tree.ran))
    paths, chances = [[]], []
    for node in range(step.nodes):
        own = slice(DRAFT_RANKS * node, DRAFT_RANKS * (node + 1))
        if node:
            paths.append([*paths[tree.ran[node - 1] // DRAFT_RANKS], tree.tokens[tree.ran[node - 1]]])
        expected = by_torch(bundle, tokens, paths[node])
        assert len(set(tree.tokens[own])) == DRAFT_RANKS
        assert tree.probabilities[own] == pytest.approx([expected[token] for token in tree.tokens[own]], rel=0.03)
        assert tree.probabilities[own] == pytest.approx(sorted(expected.values())[::-1][:DRAFT_RANKS], rel=0.03)
        chances += [(chances[tree.ran[node - 1]] if node else 1) * one for one in tree.probabilities[own]]
    for done in range(0, len(tree.ran), step.width):
        proposed = range(0, DRAFT_RANKS * (done + 1), 1 if step.width > 1 else DRAFT_RANKS)
        waiting = sorted(set(proposed) - set(tree.ran[:done]), key=lambda at: -chances[at])
        assert tree.ran[done : done + step.width] == waiting[: step.width]


@pytest.mark.parametrize(("passes", "width"), [(3, 1), (6, 4)])
def test_every_back_end_guesses_as_the_trained_module_does(drafting, start_backend, passes, width):
    backend = start_backend(drafting.graph, 48, slots=2)
    prefill(backend, TOKENS[:13], 0, 0, next_token=TOKENS[13])
    backend.copy_prefix(0, 1, 12)
    prefill(backend, TOKENS[:15], 12, 1, next_token=0)
    step = DraftStep(14, passes, width)
    assert_same(backend.draft(TOKENS[15:16], step, 1), step, drafting, TOKENS[:16])
    run(backend, [Row(token, at, slot=1) for at, token in enumerate([*TOKENS[15:18], 7, 8], 15)])
    step = DraftStep(15, 2, width)
    assert_same(backend.draft(TOKENS[16:19], step, 1), step, drafting, TOKENS[:19])
    backend.step([Span([TOKENS[18], 7, TOKENS[19], 8, TOKENS[20]], 18, slot=1, parents=(-1, 0, 0, 1, 2))])
    backend.commit(1, [0, 2, 4])
    step = DraftStep(18, 2, width)
    assert_same(backend.draft(TOKENS[19:22], step, 1), step, drafting, TOKENS[:22])


def test_it_goes_with_a_ring_that_has_wrapped_and_with_norms_after_blocks(drafting, start_backend):
    changes = {"window_margin": 64, "post_norm": True, "activation": "geglu", "head_norms": True}
    first, *others = drafting.manifest.architecture.blocks
    shape = drafting.manifest.architecture.with_options(blocks=(first.model_copy(update={"window": 16}), *others))
    shape = shape.with_options(**changes)
    other = replace(
        drafting, manifest=drafting.manifest.model_copy(update={"architecture": shape}), graph=random_graph(shape)
    )
    backend = start_backend(other.graph, 99)
    prefill(backend, TOKENS * 3, 0, next_token=0)
    assert_same(backend.draft([5], DraftStep(89, 2, 3)), DraftStep(89, 2, 3), other, [*TOKENS * 3, 5])


def test_a_long_prompt_reaches_the_layer_in_pieces(drafting, gpu, monkeypatch):
    for module in (plan, cuda_parts):
        monkeypatch.setattr(module, "MAX_DRAFT_ROWS", 17)
    backend = CudaBackend(drafting.graph, 40, gpu)
    prefill(backend, TOKENS[:20], 0, next_token=0)
    assert_same(backend.draft(TOKENS[20:21], DraftStep(19, 1)), DraftStep(19, 1), drafting, TOKENS[:21])


def test_a_round_is_one_graph_and_one_wait_and_follows_the_accepted_path(drafting, gpu, monkeypatch):
    assert drafting.manifest.architecture.vocabulary % 4  # so most rows of logits are not aligned
    backend = CudaBackend(drafting.graph, 40, gpu)
    tokens = TOKENS[:13]
    prefill(backend, tokens[:12], 0, next_token=tokens[12])
    for at in range(12, 15):
        tokens = [*tokens, int(decode(backend, tokens[-1], at)[0].argmax())]
    wrong = [token ^ 1 for token in tokens]
    drafted = [tokens[12], wrong[13], tokens[13], tokens[14], wrong[14], tokens[15], tokens[14], wrong[15], *range(5)]
    rows = [Span(drafted, 12, logits=range(13), parents=(-1, 0, 0, 1, 2, 3, 2, 6, 1, 1, 4, 4, 5))]
    step, path = DraftStep(12, 3, 4), [0, 2, 6]
    first = backend.step(rows, [Sampling()] * 13, step).draft
    assert first.rows == 3
    assert_same(first, step, drafting, tokens)
    with pytest.raises(dsa_edge.DsaEdgeError, match=r"since it has sampled the path \[0, 2, 6\]"):
        backend.commit(0, [0, 1])
    backend.commit(0, path)
    after_sampling = decode(backend, tokens[15], 15)
    backend.step(rows)
    backend.commit(0, path)
    assert backend.draft(tokens[13:], step) == first
    np.testing.assert_array_equal(decode(backend, tokens[15], 15)[0], after_sampling[0])

    events, wait, captured = [], gpu.synchronize, backend._captured
    monkeypatch.setattr(gpu, "synchronize", lambda: events.append("wait") or wait())
    captured.update({key: lambda run=run: events.append("graph") or run() for key, run in captured.items()})
    assert backend.step(rows, [Sampling()] * 13, step).draft == first
    monkeypatch.setattr(gpu, "launch", events.append)
    backend.commit(0, path[:2])
    assert events == ["graph", "wait"]


def test_no_prompt_or_round_needs_a_kernel_that_starting_has_not_loaded(drafting, gpu, monkeypatch):
    kernels, launch, load = set(), gpu.launch, gpu.load
    monkeypatch.setattr(gpu, "load", lambda kernel: (kernels.add(kernel), load(kernel)))
    monkeypatch.setattr(gpu, "launch", lambda one: (kernels.add(one.kernel), launch(one)))
    backend = CudaBackend(drafting.graph, 640, gpu)
    monkeypatch.setattr(gpu, "launch", lambda one: kernels.add(one.kernel))
    monkeypatch.setattr(gpu, "capture", lambda queue: queue)
    backend._sampled[:] = 0
    backend.warm_up(1, drafts=True)
    loaded = set(kernels)
    for length in (1, 20, 33, 70, 130, 300, 600):
        prefill(backend, [0] * length, next_token=0)
    for rows, deepest, width in product(range(1, 17), (1, 2, 4, 8, 15), (1, 4)):
        parents = (-1, *(row if row < deepest else 0 for row in range(rows - 1))) if rows > 1 else ()
        span = Span([0] * rows, 0, logits=range(rows), parents=parents)
        backend.step([span], [Sampling()] * rows, DraftStep(0, 2, width))
    assert kernels == loaded


@pytest.mark.parametrize("parents, draft", [((), DraftStep(0, 3)), ((-1, 0, 1), None), ((-1, 0, 0), None)])
def test_no_round_launches_the_decoder_uncaptured_after_warming_up(drafting, gpu, monkeypatch, parents, draft):
    backend = CudaBackend(drafting.graph, 64, gpu)
    backend.step_costs = backend.step_costs._replace(verify=backend.step_costs.verify[:2])
    backend.warm_up(1, drafts=True)
    events = []
    rows = len(parents) or 1
    span = Span([0] * rows, 0, logits=range(rows), parents=parents)
    backend._captured = dict.fromkeys(backend._captured, lambda: events.append("graph"))
    monkeypatch.setattr(backend, "_queue_decoder", lambda *sizes: events.append("decoder"))
    monkeypatch.setattr(gpu, "capture", lambda queue: queue)
    monkeypatch.setattr(gpu, "synchronize", lambda wait=gpu.synchronize: events.append("wait") or wait())
    backend.step([span], [Sampling()] * rows, draft)
    assert events == ["graph", "wait"]


def test_guesses_that_would_leave_the_cache_are_refused(drafting, bundle):
    backend = OrtBackend(drafting.graph, 16)
    prefill(backend, TOKENS[:14], 0, next_token=0)
    assert len(backend.draft([1], DraftStep(13, 3)).ran) == 2
    for following, step, cause in (
        ([1], DraftStep(13, 4), "within a context of 16"),
        ([1], DraftStep(13, 2, 3), "a tree of 4 nodes after 1 rows at position 13"),
        ([1], DraftStep(0, 7), "It takes 1 to 6, of 1 to 4 rows"),
        ([1], DraftStep(0, 2, 5), "It takes 1 to 6, of 1 to 4 rows"),
        ([1, 2], DraftStep(13, 1), "2 tokens for 1 rows"),
        ([259], DraftStep(13, 1), "a token that is not"),
    ):
        with pytest.raises(dsa_edge.DsaEdgeError, match=cause):
            backend.draft(following, step)
    with pytest.raises(dsa_edge.DsaEdgeError, match="has no draft layer"):
        prefill(OrtBackend(bundle.graph, 16), [1], 0, next_token=1)


@pytest.fixture
def eager(monkeypatch):
    """Checks much that the layer guesses, however poor. Each tree is kept, with the length of the answer before it."""
    guesses = []

    def propose(_):
        tree, paths = guesses[-1][2], [[]]
        for at in tree.ran:
            paths.append([*paths[at // DRAFT_RANKS], tree.tokens[at]])
        return [[token] for token in tree.tokens[:DRAFT_RANKS]] + paths

    monkeypatch.setattr(Drafter, "offer", lambda self, answer, *made: guesses.append((len(answer), *made)))
    monkeypatch.setattr(Drafter, "work_wanted", lambda self: (3, 2))
    draft_with(monkeypatch, propose)
    return guesses


@pytest.mark.parametrize("options", [{}, SAMPLED | {"top_k": 3}, {"logprobs": 0}])
def test_an_answer_to_the_end_of_the_context_is_the_one_without_drafts(drafting, start_backend, eager, options):
    backend, options = start_backend(drafting.graph, 20), options | {"max_tokens": 99}
    plain, usual = (Model(drafting, Prompts(drafting, 20), NO_SPARSITY, backend, speculate=s) for s in ("off", "auto"))
    tokens = plain.generate("Hello, robot.", raw=True, **options).usage.tokens
    assert not eager
    assert usual.generate("Hello, robot.", raw=True, **options).usage.tokens == tokens
    prompt = Prompts(drafting).tokenizer.encode_raw("Hello, robot.")
    for length, step, tree in eager[:3]:
        assert_same(tree, step, drafting, prompt + tokens[:length])


def test_guesses_do_not_depend_on_a_cached_prompt_or_on_losing_the_slot(drafting, eager):
    backend, urgent = OrtBackend(drafting.graph, 640), []
    model = Model(drafting, Prompts(drafting), drafting.manifest.sparsity(), backend, speculate="draft")

    def guesses(prompt=LONG, **options):
        eager.clear()
        model.generate(prompt, raw=True, logprobs=0, **SAMPLED, **options)
        return list(eager)

    alone = guesses()
    guesses(LONG[:128] + "?")
    assert guesses(reuse_cache=True) == alone and model.usage.cached_tokens == 127

    def interrupt(calls):
        if len(calls) == 5:
            urgent.append(queued(model, 2, lambda: model.generate("Stop!", priority=-1, max_tokens=1)))

    spy(model, "decode", interrupt)
    assert guesses() == alone and len(urgent) == 1


def test_the_layers_bytes_are_counted(drafting, eager):
    shape = drafting.manifest.architecture
    model = Model(drafting, Prompts(drafting), NO_SPARSITY, OrtBackend(drafting.graph, 640), speculate="auto")
    usage = model.generate("Hi", raw=True, max_tokens=2).usage
    each = sum(array.nbytes for name, array in drafting.graph.weights.items() if name.startswith("draft."))
    each += 2 * shape.blocks[0].head_size * 2
    assert shape.draft_bytes_read(3, 0) == 3 * each - (64 + 2 * 3 * 96) * 64 // 2
    step = TrafficMeter(drafting.manifest).step_bytes([Span([0], 2)], [1])
    assert usage.bytes_read == step + shape.draft_bytes_read(3, 2)
