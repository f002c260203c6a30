"""Requests with different adapters share one engine, and each gets what it gets alone."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.bundle.adapters import ADAPTERS, open_adapters
from dsa_edge.ops.step import NO_SPARSITY, Span
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.adapters.conftest import NAMES
from tests.support.serving import serving
from tests.support.sharing import draft_from, model_of, queued, spy

SYSTEM = {"role": "system", "content": "You steer a small robot through a warehouse, and answer briefly. " * 2}


def ask(model, adapter, text, **options):
    messages = [SYSTEM, {"role": "user", "content": text}]
    return model.generate(messages, adapter=adapter, max_tokens=10, ignore_eos=True, **options).usage


def test_each_request_gets_what_it_gets_alone_from_a_small_pool(with_adapters):
    cases = [(adapter, text) for adapter in ("", *NAMES) for text in ("Go.", "Stop.")]
    with model_of(with_adapters, 1) as alone:
        expected = {case: ask(alone, *case).tokens for case in cases}
    assert len({tuple(expected[adapter, "Go."]) for adapter in ("", *NAMES)}) == 4
    rng = random.Random(0)
    requests = [(rng.choice(cases), rng.choice([0, 0, -1])) for _ in range(60)]
    with model_of(with_adapters, 3, parallel=3) as model, ThreadPoolExecutor(6) as threads:
        steps = spy(model, "decode")
        usages = list(threads.map(lambda one: ask(model, *one[0], priority=one[1], reuse_cache=True), requests))
        assert len(model.backend.adapters.shape.names) == 2
    assert [usage.tokens for usage in usages] == [expected[case] for case, _ in requests]
    assert any(usage.cached_tokens for usage in usages) and any(usage.preemptions for usage in usages)
    assert max(len({span.adapter for span in batch} - {None}) for batch in steps) == 2


def test_a_cached_prompt_serves_only_its_own_adapter(with_adapters):
    with model_of(with_adapters, 3) as model:
        cached = [ask(model, adapter, "Go.", reuse_cache=True).cached_tokens for adapter in ("", "one", "two") * 2]
    assert cached[:3] == [0, 0, 0] and min(cached[3:]) > 100


def test_the_least_recently_used_adapter_gives_way(with_adapters):
    adapters = open_adapters(with_adapters)
    with model_of(with_adapters, 3) as model:
        pool = model.backend.adapters
        pool.make_room(adapters.values())
        loads = []
        for name in ("one", "two", "one", "three", "one", "two"):
            ask(model, name, "Go.")
            loads.append(pool.loads)
        assert loads == [1, 2, 2, 3, 3, 4]
        with pytest.raises(DsaEdgeError, match="A step has 3 adapters, and the pool holds 2"):
            model.backend.step([Span([1], 0, slot=slot, adapter=one) for slot, one in enumerate(adapters.values())])


def test_drafts_and_the_gate_work_with_an_adapter_on_the_kernels(with_adapters, gpu, monkeypatch):
    backend = CudaBackend(with_adapters.graph, 64, gpu)
    prompts = Prompts(with_adapters, 64)
    options = {"raw": True, "max_tokens": 6, "ignore_eos": True}
    plain = Model(with_adapters, prompts, NO_SPARSITY, backend)
    base, truth = (plain.generate("Go.", adapter=name, **options).usage for name in ("", "two"))
    assert base.tokens != truth.tokens
    assert truth.bytes_per_token - base.bytes_per_token == plain.adapter_named("two").nbytes
    gated = plain.generate("Go.", adapter="two", mode="adaptive", **options).usage
    assert gated.activation_rate < 0.9 and gated.tokens[0] == truth.tokens[0]
    plain.engine.stop()
    plain.engine.join()
    draft_from(truth.tokens, monkeypatch)
    with Model(with_adapters, prompts, NO_SPARSITY, backend, speculate="lookup") as drafting:
        drafted = drafting.generate("Go.", adapter="two", **options).usage
    assert drafted.tokens == truth.tokens and drafted.steps < truth.steps


def test_an_answer_keeps_its_adapter_when_the_file_is_deleted(own_copy):
    with model_of(own_copy, 1) as model:
        model.backend.adapters.most_places = 1
        expected = ask(model, "one", "Go.").tokens
        urgent = []

        def interrupt(calls):
            if len(calls) == 3:
                ADAPTERS.remove(own_copy.path, "one")
                urgent.append(queued(model, 2, lambda: ask(model, "two", "Stop.", priority=-1)))

        spy(model, "decode", interrupt)
        usage = ask(model, "one", "Go.")
        assert (usage.tokens, usage.preemptions, len(urgent[0].result().tokens)) == (expected, 1, 10)


def test_a_request_chooses_by_adapter_model_header_or_rule(with_adapters, tmp_path):
    (tmp_path / "p.yaml").write_text(
        "rules:\n- {name: dock, when: {patterns: dock, turns: 1}, adapter: two, mode: dense}"
    )
    with serving(with_adapters, name="base", policy=str(tmp_path / "p.yaml"), adapter="three") as served:

        def chosen(*text, **changes):
            reply = served.post(*text, max_tokens=1, **changes).json()
            assert reply["model"] == (reply["dsa_edge"]["adapter"] or "base")
            return reply["dsa_edge"]["adapter"]

        assert [card.id for card in served.openai.models.list()] == ["base", "one", "three", "two"]
        assert served.openai.models.retrieve("one").parent == "base"
        assert (chosen(), chosen(adapter=""), chosen(model="one"), chosen("Go to the dock")) == (
            "three",
            None,
            "one",
            "two",
        )
        assert chosen("Go to the dock", headers={"X-DSA-Adapter": "one"}) == "one"
        assert chosen(model="one", adapter="two") == "two"
        turns = [
            {"role": role, "content": text} for role, text in (("user", "dock"), ("assistant", "k"), ("user", "Hi"))
        ]
        assert chosen(messages=turns) == "three"
        assert served.openai.responses.create(model="one", input="Hi", max_output_tokens=16).model == "one"
        refusal = served.post(adapter="four")
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "adapter")
        assert "The bundle has: one, three, two" in refusal.text


def test_a_reload_brings_the_first_adapter_and_then_its_next_version(own_copy, with_adapters):
    folder = own_copy.path / "adapters"
    shutil.rmtree(folder)

    def answer(served, name):
        return served.chat(model=name, max_tokens=8).choices[0].message.content

    with serving(with_adapters) as served:
        expected = {name: answer(served, name) for name in ("m", "one", "two")}
    assert len(set(expected.values())) == 3
    with serving(own_copy) as served:
        assert answer(served, "site") == expected["m"]
        for name in ("one", "two"):
            ADAPTERS.write(own_copy, "site", (with_adapters.path / f"adapters/{name}.npz").read_bytes())
            assert served.daemon.reload().result()
            assert (answer(served, "site"), answer(served, "m")) == (expected[name], expected["m"])
        ADAPTERS.write(own_copy, "site", b"half")
        assert not served.daemon.reload().result()
        assert answer(served, "site") == expected["two"]


def test_a_file_that_is_overwritten_in_place_fails_only_its_own_requests(own_copy):
    with serving(own_copy) as served:
        (own_copy.path / "adapters/one.npz").write_bytes((own_copy.path / "adapters/three.npz").read_bytes())
        refusal = served.post(adapter="one")
        assert refusal.status_code == 503 and "The adapter one cannot be loaded" in refusal.text
        assert served.post(adapter="two").status_code == 200


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adapter": "four"}, "There is no adapter 'four'"),
        ({"adapter_pool": 0}, "--adapter-pool 0 is out of range"),
        ({"name": "one"}, "both named one"),
        ({"policy": "rules:\n- {name: a, adapter: four}"}, "line 2: rules.0.adapter: the bundle has no such adapter"),
    ],
)
def test_a_daemon_refuses_to_start_with_a_wrong_setting(with_adapters, tmp_path, settings, message):
    if "policy" in settings:
        (tmp_path / "p.yaml").write_text(settings["policy"])
        settings = {"policy": str(tmp_path / "p.yaml")}
    with pytest.raises(DsaEdgeError, match=message), serving(with_adapters, **settings):
        pass
