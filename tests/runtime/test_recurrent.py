"""A model with recurrent state gives the tokens that it gives alone, whatever the engine does around it."""

from dataclasses import replace
from itertools import product

import pytest

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.ops.step import NO_SPARSITY
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.support.sharing import SAMPLED, draft_from, queued, spy
from tests.support.states import MODELS

CONTEXT = 320
SYSTEM = "The belt stopped at noon, and started again. " * 3
OPTIONS = SAMPLED | {"raw": True, "reuse_cache": True}


@pytest.fixture(scope="module", params=["hybrid", "delta"])
def hybrid(request, bundle):
    """The tiny bundle's tokenizer, on a recurrent block, attention and a draft layer with random weights."""
    architecture = MODELS[request.param].with_options(vocabulary=260, max_context=CONTEXT).with_draft(96)
    manifest = bundle.manifest.model_copy(update={"architecture": architecture, "stop_tokens": []})
    return replace(bundle, manifest=manifest, graph=random_graph(architecture))


def started(hybrid, backend, speculate="off", parallel=1):
    return Model(hybrid, Prompts(hybrid, CONTEXT), NO_SPARSITY, backend, parallel=parallel, speculate=speculate)


def interrupted(model, kind, call, prompt):
    """Returns the usage of an answer that an urgent request interrupts at one of its steps, and that request's."""
    urgent, step = [], model.backend.step

    def interrupt(calls):
        if len(calls) == call:
            urgent.append(queued(model, 2, lambda: model.generate("Stop!", priority=-1, **OPTIONS)))

    spy(model, kind, interrupt)
    usage = model.generate(prompt, **OPTIONS).usage
    other = urgent[0].result().usage
    model.backend.step = step
    return usage, other


@pytest.mark.parametrize("speculate", ["off", "auto"])
@pytest.mark.parametrize("slots", [1, 2])
def test_drafts_preemption_and_a_reused_prefix_in_any_mix_change_no_token(hybrid, monkeypatch, speculate, slots):
    backend, prompt = OrtBackend(hybrid.graph, CONTEXT, exact=True, slots=slots), SYSTEM + "Why did it stop? " * 5
    alone = [started(hybrid, backend).generate(text, **OPTIONS).usage.tokens for text in (prompt, "Stop!")]
    draft_from(alone[0], monkeypatch)
    for earlier, interruption in product((None, SYSTEM + "When?", prompt), (None, ("prefill", 1), ("decode", 3))):
        model = started(hybrid, backend, speculate)
        if earlier:
            model.generate(earlier, **OPTIONS)
        if interruption:
            usage, other = interrupted(model, *interruption, prompt)
            assert other.tokens == alone[1] and usage.preemptions == 1
        else:
            usage = model.generate(prompt, **OPTIONS).usage
        assert usage.tokens == alone[0]
        assert (usage.cached_tokens >= 128, usage.tokens_per_step > 1) == (bool(earlier), speculate == "auto")


def test_the_kernels_give_the_same_tokens_with_all_three_at_once(hybrid, gpu, monkeypatch):
    backend, prompt = CudaBackend(hybrid.graph, CONTEXT, gpu), SYSTEM[:30] + "Why?"
    alone = started(hybrid, backend).generate(prompt, **OPTIONS).usage.tokens
    draft_from(alone, monkeypatch)
    model = started(hybrid, backend, "auto")
    model.generate(SYSTEM[:30] + "When?", **OPTIONS | {"max_tokens": 12})
    usage, _ = interrupted(model, "decode", 3, prompt)
    assert (usage.tokens, usage.preemptions) == (alone, 1) and usage.cached_tokens > 27 and usage.tokens_per_step > 1


def test_each_answer_of_a_batch_is_the_one_that_it_is_alone(hybrid):
    model = started(hybrid, OrtBackend(hybrid.graph, CONTEXT, exact=True, slots=3), parallel=3)
    prompts = [SYSTEM[:length] for length in (3, 70, 20)]
    alone = [model.generate(prompt, **OPTIONS).usage.tokens for prompt in prompts]
    steps, streams = spy(model, "decode"), [model.stream(prompt, **OPTIONS) for prompt in prompts]
    others = [queued(model, 0, stream.finish) for stream in streams]
    assert [other.result().usage.tokens for other in others] == alone
    assert max(map(len, steps)) > 1


def test_a_chats_second_turn_reuses_its_first_prompt(hybrid, start_backend):
    model = started(hybrid, start_backend(hybrid.graph, CONTEXT))
    chat = [{"role": "user", "content": SYSTEM[:60]}]
    first = model.generate(chat, reuse_cache=True, max_tokens=12)
    chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    second, fresh = (model.generate(chat, reuse_cache=reuse, max_tokens=3).usage for reuse in (True, False))
    assert (second.cached_tokens, second.tokens) == (first.usage.prompt_tokens, fresh.tokens)


def test_a_start_that_prompts_share_is_reused_once_one_has_left_it(hybrid, gpu):
    """The state of the first prompt was kept only at its end. The second is cut where it leaves the first."""
    model = started(hybrid, CudaBackend(hybrid.graph, CONTEXT, gpu))
    prompts = [SYSTEM[:20] + question * 3 for question in ("Why now? ", "How so? ", "Is it? ")]
    usages = [model.generate(prompt, **OPTIONS | {"max_tokens": 3}).usage for prompt in prompts]
    assert [usage.cached_tokens for usage in usages] == [0, 0, 20]
    assert usages[2].tokens == model.generate(prompts[2], **SAMPLED | {"raw": True, "max_tokens": 3}).usage.tokens
