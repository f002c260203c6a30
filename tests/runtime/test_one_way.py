"""Python, `run` and HTTP generate in one way."""

import json
from dataclasses import replace

import numpy as np
import pydantic
import pytest

import dsa_edge
from dsa_edge.bundle.manifest import SamplingDefaults, Source
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.pipeline import export
from dsa_edge.export.source.text import read_templates, sampling_defaults
from dsa_edge.hub import ModelFiles
from tests.support.scripted import FORMS, TOOLS, made, rewritten, said, scripted_model
from tests.support.serving import serving
from tests.support.tiny import TEMPLATE, edit_json

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 2, "maxItems": 3}
SAMPLED = {"temperature": 1.4, "seed": 3, "top_k": 90, "max_tokens": 40}
CALL = '<tool_call>{"name": "lamp", "arguments": {"on": true, "room": "Hall"}}</tool_call>'


class Move(pydantic.BaseModel, extra="forbid"):
    speed: int = pydantic.Field(ge=0, le=9)
    reverse: bool


@pytest.fixture(scope="module")
def model(bundle):
    with dsa_edge.load(bundle.path, backend="onnxruntime") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def served(bundle):
    with serving(bundle) as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "max_tokens": 9},
        SAMPLED | {"mode": "dense", "top_p": 0.9},
        SAMPLED | {"min_p": 0.05, "stop": "e"},
        SAMPLED | {"schema": SCHEMA, "mode": "aggressive"},
        SAMPLED | {"tools": TOOLS[1:]},
    ],
)
def test_the_same_request_gives_the_same_tokens(bundle, model, served, command, options):
    answer = model.generate("Hello", **options)
    flags = [f"--{key.replace('_', '-')}={json.dumps(value).strip(chr(34))}" for key, value in options.items()]
    ran = json.loads(command("run", bundle.path, "Hello", "--backend=onnxruntime", "--json", *flags).stdout)
    body = {key: value for key, value in options.items() if key != "schema"}
    if "schema" in options:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    reply = served.post(**body).json()
    over_http = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
    assert (ran["text"], ran["completion_tokens"]) == over_http == (answer, len(answer.usage.tokens))


def test_penalties_and_logprobs_are_the_daemons(model, served):
    options = SAMPLED | {"frequency_penalty": 1.5, "repetition_penalty": 1.2}
    ours = model.generate("Hello", logprobs=3, **options).logprobs
    theirs = served.post(logprobs=True, top_logprobs=3, **options).json()["choices"][0]["logprobs"]["content"]
    assert [entry.logprob for entry in ours] == pytest.approx([entry["logprob"] for entry in theirs])


def test_min_p_keeps_only_the_tokens_near_the_likeliest(model):
    def gaps(**options):
        entries = model.generate("Hello", logprobs=1, temperature=1, seed=0, max_tokens=60, **options).logprobs
        return [entry.top[0][1] - entry.logprob for entry in entries]

    assert max(gaps(min_p=0.3)) <= -np.log(0.3) < max(gaps())


def test_a_pydantic_model_is_a_schema(model):
    assert isinstance(model.generate("Hello", schema=Move, **SAMPLED | {"max_tokens": 99}).parsed, Move)
    with pytest.raises(dsa_edge.DsaEdgeError, match="not whole JSON"):
        _ = model.generate("Hello", schema=Move, max_tokens=2).parsed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "fast"}, "no mode 'fast'"),
        ({"profile": "legal"}, "no profile 'legal'"),
        ({"tools": TOOLS, "raw": True}, "raw prompt"),
        ({"tools": TOOLS, "tool_choice": "fan"}, "not among the tools"),
        ({"schema": SCHEMA, "stop": "]"}, "would cut the JSON"),
        ({"presence_penalty": 3}, "presence_penalty"),
    ],
)
def test_a_bad_option_is_refused_before_the_first_piece(model, options, cause):
    with pytest.raises(dsa_edge.DsaEdgeError, match=cause):
        model.stream("Hello", **options)


def test_a_checkpoints_sampling_and_named_templates_reach_the_daemon(checkpoint_copy, recipe, tmp_path):
    edit_json(checkpoint_copy / "generation_config.json", do_sample=True, temperature=0.6, top_k=2)
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": FORMS["tagged"]}]
    edit_json(checkpoint_copy / "tokenizer_config.json", chat_template=named)
    export(str(checkpoint_copy), tmp_path / "bundle", recipe)
    bundle = open_bundle(tmp_path / "bundle")
    assert (bundle.text.template, bundle.text.tool_template) == (TEMPLATE, FORMS["tagged"])
    assert bundle.manifest.sampling == SamplingDefaults(temperature=0.6, top_k=2)
    hot = replace(bundle, manifest=bundle.manifest.model_copy(update={"sampling": SamplingDefaults(top_k=2)}))
    with serving(hot) as served:

        def among_two(**options):
            reply = served.post(temperature=2, seed=0, logprobs=True, top_logprobs=2, max_tokens=40, **options).json()
            entries = reply["choices"][0]["logprobs"]["content"]
            return all(entry["logprob"] >= entry["top_logprobs"][1]["logprob"] for entry in entries)

        assert among_two() and not among_two(top_k=0)


def test_templates_in_files_replace_the_configs_and_greedy_is_a_temperature_of_0(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    (tmp_path / "chat_template.jinja").write_text("plain")
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "old"}')
    assert read_templates(ModelFiles(Source(model="tiny", revision=None), tmp_path)) == ("plain", "tools")
    assert sampling_defaults({"do_sample": False, "temperature": 0.7}, tmp_path).temperature == 0


@pytest.fixture
def scripted(bundle, monkeypatch):
    """The commands start this model, whatever bundle they are given."""
    model = scripted_model(changed := rewritten(bundle, FORMS["tagged"]))
    for module in ("generate", "evaluate"):
        monkeypatch.setattr(f"dsa_edge.cli.{module}.open_bundle", lambda *_: changed)
    monkeypatch.setattr("dsa_edge.runtime.model.open_with_slots", lambda *_: model.backend)
    return model


def test_run_and_chat_show_a_thought_apart_and_run_prints_each_call(bundle, scripted, command, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-8-sig")
    scripted.backend.wants = f"<think>Dark.</think>Yes.{CALL}"
    ran = command("run", bundle.path, "Light!", "--tools", tmp_path / "tools.json")
    assert ran.stdout == 'Yes.\n{"name": "lamp", "arguments": {"on": true, "room": "Hall"}}\n'
    scripted.backend.wants = "<think>Dark.</think>Yes."
    chatted = command("chat", bundle.path, stdin="One\nTwo\n")
    assert chatted.stdout == "Yes.\nYes.\n" and "<think>Dark.</think>Yes.<|e|>" in scripted.backend.prompt
    assert "Thinking: Dark." in ran.stderr and "Thinking: Dark." in chatted.stderr


def test_tasks_score_tool_calls(bundle, scripted, command, tmp_path):
    wanted = [[{"name": "lamp", "arguments": {"room": "hall", "on": on}}] for on in (True, False, 1)]
    lines = [{"prompt": "Light!", "tools": TOOLS, "expected_calls": calls, "max_tokens": 99} for calls in (*wanted, [])]
    (tmp_path / "tasks").write_text("\n".join(map(json.dumps, lines)))
    assert made(said(scripted, CALL, tools=TOOLS).tool_calls) == [("lamp", {"on": True, "room": "Hall"})]
    score = json.loads(command("eval", bundle.path, "--tasks", tmp_path / "tasks", "--mode=dense", "--json").stdout)
    score = score["modes"]["dense"]
    assert [miss["line"] for miss in score["misses"]] == [2, 3, 4]
    assert 0 < score["first_token_s"] <= score["answer_s"] <= score["slowest_answer_s"]
