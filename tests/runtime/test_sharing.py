"""Several requests on one model: priorities, cache slots, batches, threads and cancelling."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest import mock

import pytest

import dsa_edge
from dsa_edge.runtime.answer import READ_AHEAD
from tests.support.sharing import LONG, SAMPLED, model_of, queued, spy


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("options", [{"max_tokens": 24}, SAMPLED, SAMPLED | {"schema": {"type": "string"}}])
@pytest.mark.parametrize(("method", "call"), [("prefill", 3), ("decode", 12)])
def test_a_preempted_request_gets_the_tokens_that_it_gets_alone(bundle, slots, options, method, call):
    model, urgent, order = model_of(bundle, slots), [], []
    alone = [model.generate(prompt, mode="adaptive", **options).usage.tokens for prompt in (LONG, "Stop!")]
    model.generator.on_end = lambda state: order.append(state.priority)

    def interrupt(calls):
        if len(calls) == call:
            urgent.append(queued(model, 2, lambda: model.generate("Stop!", mode="adaptive", priority=-1, **options)))

    prefills = spy(model, "prefill")
    spy(model, method, interrupt)
    usage = model.generate(LONG, mode="adaptive", **options).usage
    assert ([usage.tokens, urgent[0].result().usage.tokens], order, usage.preemptions) == (alone, [-1, 0], 1)
    computed = sum(len(span.tokens) for (span,) in prefills)
    assert (computed == usage.prompt_tokens + urgent[0].result().usage.prompt_tokens) == (slots == 2)
    if method == "prefill":
        assert [span.positions.stop for (span,) in prefills[:4]] == [
            64,
            128,
            192,
            urgent[0].result().usage.prompt_tokens,
        ]


def test_a_start_that_two_conversations_share_is_copied_and_changes_no_token(bundle):
    model, prompts = model_of(bundle, 2), [LONG + "Why did it stop? " * 8, LONG + "When did it start? " * 8]
    alone = [model_of(bundle, 1).generate(prompt, **SAMPLED).usage.tokens for prompt in prompts]
    copies = model.backend.copy_prefix = mock.Mock(wraps=model.backend.copy_prefix)
    usages = [model.generate(prompt, reuse_cache=True, **SAMPLED).usage for prompt in prompts * 2]
    assert [usage.tokens for usage in usages] == alone * 2
    copies.assert_called_once_with(0, 1, usages[1].cached_tokens // 64 * 64)
    assert usages[1].cached_tokens > len(LONG)
    assert all(usage.cached_tokens == usage.prompt_tokens - 1 for usage in usages[2:])


def test_each_answer_of_a_batch_has_its_own_sampling_grammar_and_rate(bundle):
    model = model_of(bundle, 4, 4)
    asked = [
        {"prompt": "One", "max_tokens": 40, "mode": "dense"},
        {"prompt": "Two", "mode": "aggressive", **SAMPLED},
        {"prompt": "Three", "mode": "dense", "schema": {"type": "string", "minLength": 30}, **SAMPLED},
        {"prompt": LONG, "mode": "dense", "presence_penalty": 2, "max_tokens": 9},
    ]
    alone, futures = [model.generate(**options).usage for options in asked], []

    def join(calls):
        if len(calls) == 1:
            futures.extend(queued(model, n + 2, lambda o=o: model.generate(**o)) for n, o in enumerate(asked[1:]))

    spy(model, "prefill", join)
    steps = spy(model, "decode")
    together = [model.generate(**asked[0]).usage] + [future.result().usage for future in futures]
    assert [usage.tokens for usage in together] == [usage.tokens for usage in alone]
    assert [u.activation_rate for u in together] == pytest.approx([u.activation_rate for u in alone], abs=1e-3)
    assert {len({span.slot for span in batch}) for batch in steps} == {1, 2, 3, 4}


@pytest.mark.parametrize(("slots", "parallel"), [(1, 1), (3, 2)])
def test_many_threads_each_get_their_own_answer(bundle, slots, parallel):
    model, prompts = model_of(bundle, slots, parallel), [f"Question {n}. " * n for n in range(1, 13)]

    def answer(prompt):
        return model.generate(prompt, priority=len(prompt) % 3, reuse_cache=True, **SAMPLED).usage.tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))


@pytest.mark.parametrize("way", ["event", "stream", "model"])
def test_another_thread_cancels_an_answer_in_its_prefill(bundle, way):
    model, event = model_of(bundle, 1), threading.Event()
    alone, stream = model.generate(LONG, **SAMPLED).usage.tokens, model.stream(LONG, cancel=event)
    cancel = {"event": event.set, "stream": stream.cancel, "model": model.cancel}[way]
    prefills = spy(model, "prefill", lambda calls: len(calls) == 2 and ThreadPoolExecutor(1).submit(cancel).result())
    assert (list(stream), stream.usage.finish_reason, len(prefills)) == ([], "cancelled", 2)
    after = model.generate(LONG, reuse_cache=True, **SAMPLED).usage
    assert (after.tokens, after.cached_tokens) == (alone, 128)


def test_a_cancelled_answer_keeps_what_it_had_written(bundle):
    stream = model_of(bundle, 1).stream("Hello", **SAMPLED)
    list(islice(stream.outputs(), 5))
    stream.cancel()
    rest = list(stream.outputs())
    assert (
        5 <= len(stream.usage.tokens) == 4 + len(rest) <= 5 + READ_AHEAD and stream.usage.finish_reason == "cancelled"
    )


def test_more_conversations_than_fit_are_refused_with_the_number_that_would(bundle, monkeypatch):
    with dsa_edge.load(bundle.path, backend="onnxruntime", conversations=3) as model:
        needed = model.backend.footprint
    monkeypatch.setattr("dsa_edge.backends.ort.available_host_bytes", lambda: needed.total + needed.cache // 6)
    with pytest.raises(dsa_edge.DsaEdgeError, match=r"9 conversations .* --conversations 3 would fit"):
        dsa_edge.load(bundle.path, backend="onnxruntime", conversations=9, reserve_memory=0)
    with pytest.raises(dsa_edge.DsaEdgeError, match=r"--conversations 2 is out of range.*from 4"):
        dsa_edge.load(bundle.path, backend="onnxruntime", conversations=2, parallel=4)
