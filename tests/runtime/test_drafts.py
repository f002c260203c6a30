"""Checking drafts changes how many steps an answer takes, and nothing else."""

import json
import random
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest
from scipy.stats import chi2_contingency

import dsa_edge
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.ops.sample import sample
from dsa_edge.ops.step import NO_SPARSITY, Sparsity
from dsa_edge.runtime.engine import turns
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.runtime.prompts import Prompts
from tests.support.released import BUNDLE_1
from tests.support.serving import hello, serving
from tests.support.sharing import LONG, SAMPLED, draft_from, draft_with, model_of, queued, spy

ORDER = {"type": "object", "properties": {"destination_shelf": {"enum": ["north", "south"]}}}
ORDER |= {"required": ["destination_shelf"], "additionalProperties": False}


@pytest.fixture
def guessing(monkeypatch):
    return partial(draft_from, monkeypatch=monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 24},
        SAMPLED,
        SAMPLED | {"top_k": 20, "top_p": 0.8},
        SAMPLED | {"min_p": 0.1, "frequency_penalty": 1, "repetition_penalty": 1.3},
        SAMPLED | {"logprobs": 3},
        SAMPLED | {"schema": {"type": "string", "minLength": 9, "maxLength": 12}},
        SAMPLED | {"stop": list("aeiou"), "max_tokens": 90},
        SAMPLED | {"max_tokens": 999, "logit_bias": {"70": 5}, "prompt": "z" * 620, "raw": True},
    ],
)
def test_an_answer_is_the_one_that_it_is_without_drafts(bundle, guessing, options):
    options = {"prompt": "Hello"} | options
    plain = model_of(bundle, 1).generate(**options)
    guessing(plain.usage.tokens)
    stream = model_of(bundle, 1, speculate="lookup").stream(**options)
    assert "".join(stream) == plain
    usage = stream.usage
    assert (usage.tokens, usage.finish_reason) == (plain.usage.tokens, plain.usage.finish_reason)
    assert usage.steps < len(usage.rates) == len(plain.usage.rates) == plain.usage.steps
    assert [one.logprob for one in stream.answer.logprobs] == pytest.approx(
        [one.logprob for one in plain.logprobs], abs=1e-4
    )


@pytest.mark.parametrize("options", [{}, SAMPLED, {"logprobs": 0}])
def test_every_back_end_checks_drafts(bundle, start_backend, guessing, options):
    backend, options = start_backend(bundle.graph, 48), options | {"max_tokens": 12}
    plain, drafting = (Model(bundle, Prompts(bundle, 48), NO_SPARSITY, backend, speculate=s) for s in ("off", "auto"))
    guessing(tokens := plain.generate("Hi", raw=True, **options).usage.tokens)
    usage = drafting.generate("Hi", raw=True, **options).usage
    assert usage.tokens == tokens and usage.tokens_per_step > 1.3


def test_sampling_cannot_be_told_from_that_without_drafts_though_a_bias_can(bundle, monkeypatch):
    """The seeds differ, and the tree lacks one token at each place. The biased check favours its second branch."""
    tokens = [70, 71, 72]
    options = {"raw": True, "max_tokens": 4, "temperature": 1.5, "logit_bias": dict.fromkeys(map(str, tokens), 30)}
    draft_with(monkeypatch, lambda _: [[70, 71], [71, 72], [71, 70], [70, 72]])

    def endings(speculate, seeds):
        model = model_of(bundle, 1, speculate=speculate)
        return Counter(tuple(model.generate("Hi", seed=seed, **options).usage.tokens[1:]) for seed in seeds)

    def p_value(*counts):
        return chi2_contingency([[some[key] for key in sorted(sum(counts, Counter()))] for some in counts]).pvalue

    plain = endings("off", range(500))
    assert p_value(plain, endings("lookup", range(500, 1000))) > 0.01
    real, draw = OrtBackend.step, random.Random(0)

    def biased(self, batch, *given, **options):
        result = real(self, batch, *given, **options)
        if len(result.logits) > 1 and draw.random() < 0.3:
            result.logits[0, 71] += 99
        return result

    monkeypatch.setattr(OrtBackend, "step", biased)
    assert p_value(plain, endings("lookup", range(500, 1000))) < 1e-4


def test_tokens_that_a_grammar_forces_share_steps_in_python_and_in_the_daemon(bundle):
    plain = model_of(bundle, 1).generate("Hello", schema=ORDER)
    drafted = model_of(bundle, 1, speculate="lookup").generate("Hello", schema=ORDER)
    assert drafted.usage.tokens == plain.usage.tokens and drafted.usage.tokens_per_step >= 3
    form = {"type": "json_schema", "json_schema": {"schema": ORDER}}
    with serving(bundle, speculate="lookup") as served:
        reply = served.post(**hello(max_tokens=60, response_format=form)).json()
        metrics = served.http.get("/metrics").text
    assert json.loads(reply["choices"][0]["message"]["content"]).keys() == {"destination_shelf"}
    assert reply["dsa_edge"]["tokens_per_step"] >= 3
    assert f"dsa_edge_tokens_per_step {reply['dsa_edge']['tokens_per_step']}" in metrics


def test_a_token_after_which_the_logits_are_needed_ends_the_round(bundle, guessing):
    """As when a tool's name has matched, and its grammar takes over."""

    def tokens_of(model):
        real, step = turns.TurnRunner._emit, model.backend.step

        def sampling_step(batch, sampling=(), *given, **options):
            """Samples as a GPU does, which leaves no logits."""
            result = step(batch, sampling, *given, **options)
            return result._replace(tokens=list(map(sample, result.logits, sampling)), logits=()) if sampling else result

        model.backend.step = sampling_step

        def emit(self, state, token):
            real(self, state, token)
            if len(state.usage.tokens) % 4 == 2:
                state.sampler.forced.append(77)

        with mock.patch.object(turns.TurnRunner, "_emit", emit):
            return model.generate("Hello", **SAMPLED).usage.tokens

    guessing(plain := tokens_of(model_of(bundle, 1)))
    assert tokens_of(model_of(bundle, 1, speculate="lookup")) == plain and set(plain[2::4]) == {77}


def test_a_round_ends_where_a_segment_with_its_own_mode_begins(bundle, guessing, monkeypatch):
    model = model_of(bundle, 1, speculate="lookup")
    guessing(model_of(bundle, 1).generate("Hello", **SAMPLED).usage.tokens)
    monkeypatch.setattr(
        OutputProcessor, "segment", property(lambda _: "reasoning" if len(model.usage.tokens) % 3 else "answer")
    )
    model.sparsity, model.generator.on_end = Sparsity(attention_budget=512), (ended := []).append
    assert model.generate("Hello", thought_mode="dense", **SAMPLED).usage.tokens_per_step > 1
    assert [step.sparsity.attention_budget for step in ended[0].steps] == ([None, None, 512] * 8)[:23]


@pytest.mark.parametrize("is_faulty", [lambda batch: len(batch) == 5, lambda batch: batch[0].parents])
def test_the_check_of_a_back_end_finds_a_fault_in_its_steps_of_a_few_rows(bundle, is_faulty):
    backend = model_of(bundle, 1).backend
    assert check_outputs(backend, bundle.expected()).ok
    step = backend.step

    def faulty(batch, **options):
        result = step(batch, **options)
        return result._replace(logits=result.logits * (-9 if is_faulty(batch) else 1))

    backend.step = faulty
    assert not check_outputs(backend, bundle.expected()).ok


def test_a_request_that_lost_its_slot_runs_its_checks_again_to_the_same_bits(bundle, guessing):
    guessing(model_of(bundle, 1).generate(LONG, **SAMPLED).usage.tokens)
    backend, urgent = OrtBackend(bundle.graph, 640), []
    model = Model(bundle, Prompts(bundle), bundle.manifest.sparsity(), backend, speculate="lookup")
    alone = model.generate(LONG, logprobs=0, **SAMPLED)

    def interrupt(calls):
        if len(calls) == alone.usage.steps - 2:
            urgent.append(queued(model, 2, lambda: model.generate("Stop!", priority=-1, max_tokens=1)))

    spy(model, "decode", interrupt)
    again = model.generate(LONG, logprobs=0, **SAMPLED)
    assert (again.logprobs, again.usage.steps, again.usage.preemptions) == (alone.logprobs, alone.usage.steps, 1)
    assert alone.usage.tokens_per_step > 1 and min(alone.usage.rates) + 0.1 < max(alone.usage.rates) < 1


def test_bytes_are_counted_for_each_token_and_the_governor_is_told_the_rate_that_reads_as_much(bundle, monkeypatch):
    shape, model = bundle.manifest.architecture, model_of(bundle, 1)
    plain = model.generate("Hi", raw=True, max_tokens=5).usage
    caches = [shape.state_bytes_read(plain.prompt_tokens + step, None) for step in range(4)]
    assert plain.bytes_per_token == round(shape.weight_bytes_read(1) + np.mean(caches))
    gated = model.generate("Hi", raw=True, max_tokens=5, mode="aggressive").usage
    rung = next(rung for rung in bundle.manifest.rungs if rung.rate == bundle.manifest.modes["aggressive"].rate)
    assert gated.bytes_per_token == round(
        shape.weight_bytes_read(gated.activation_rate, rung.head_rate) + np.mean(caches)
    )

    draft_with(monkeypatch, lambda answer: [plain.tokens[len(answer) :]])
    steering = mock.Mock(sparsity=lambda asked, rungs: asked)
    steering.governor.energy().since.return_value = None
    drafting = Model(bundle, Prompts(bundle), NO_SPARSITY, model.backend, steering, speculate="lookup")
    usage = drafting.generate("Hi", raw=True, max_tokens=5).usage
    assert (usage.tokens_per_step, usage.activation_rate) == (4, 1)
    assert plain.bytes_per_token / 4 < usage.bytes_per_token < plain.bytes_per_token * 0.7
    counted, seconds, rates = zip(*(call.args for call in steering.count.call_args_list), strict=True)
    assert counted == (1, 1, 1, 1) and sum(seconds) == pytest.approx(usage.decode_s)
    equal = np.interp(usage.bytes_per_token - caches[0], [shape.weight_bytes_read(r) for r in (0, 1)], [0, 1])
    assert rates == pytest.approx([equal] * 4, abs=1e-3)


def test_run_drafts_with_a_released_bundle_and_only_when_asked(command):
    words = "run", BUNDLE_1, "Hello", "--backend", "onnxruntime", "--json", "--schema", json.dumps(ORDER)
    plain, drafted = (json.loads(command(*words, *more).stdout) for more in ([], ["--speculate", "lookup"]))
    assert plain["tokens_per_step"] == 1 < drafted["tokens_per_step"]
    assert drafted["bytes_per_token"] < plain["bytes_per_token"]


@pytest.mark.parametrize(
    ("word", "advice"), [("draft", "`dsa-edge tune BUNDLE -o OUT` makes one"), ("yes", "auto, off, lookup")]
)
def test_a_way_to_draft_that_cannot_be_had_is_refused(bundle, word, advice):
    with pytest.raises(dsa_edge.DsaEdgeError, match=advice):
        dsa_edge.load(bundle.path, speculate=word)
