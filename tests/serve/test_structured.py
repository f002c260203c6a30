"""Schemas and tools. The model is random, so only the grammar can make its answers valid."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import tokenizers

from dsa_edge.bundle.store import TextAssets
from dsa_edge.runtime.chat.call_format import ToolCallFormat
from dsa_edge.runtime.chat.tool_support import find_support
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.hostile import shaped
from tests.support.scripted import scripted_daemon
from tests.support.serving import hello, serving
from tests.support.tiny import TEMPLATE


def strict(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SPEED = {"type": "integer", "minimum": -5, "maximum": 40}
SCHEMAS = [
    strict(speed=SPEED, side={"enum": ["left", "right"]}),
    {"type": "array", "items": {"type": "string", "maxLength": 4}, "minItems": 1, "maxItems": 3},
    strict(part={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, ok={"type": ["boolean", "null"]}),
    {"$defs": {"s": SPEED}, "anyOf": [strict(to={"$ref": "#/$defs/s"}), {"const": "é\n"}]},
]
TOOLS = [
    {"type": "function", "function": {"name": "drive", "parameters": SCHEMAS[0]}},
    {"type": "function", "function": {"name": "drive_home", "description": "It takes nothing."}},
]

# Three ways in which real templates write calls.
_TURNS = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|s|>{{ m.role }}\n"
_END = "<|e|>{% endfor %}{% if add_generation_prompt %}<|s|>assistant\n{{ opening }}{% endif %}"
TEMPLATES = {
    "tagged": (
        "{{ m.content }}{% for c in m.tool_calls %}{{ '' if loop.first else '\n' }}<call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</call>{% endfor %}',
        ToolCallFormat('<call>\n{"name": "', '", "arguments": ', '}\n</call>\n<call>\n{"name": "', "}\n</call>"),
    ),
    "bare": (
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One only') }}{% endif %}{{ m.content }}"
        '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": '
        "{{ c.function.arguments | tojson }}}{% endfor %}",
        ToolCallFormat('{"name": "', '", "parameters": ', None, "}"),
    ),
    "special": (
        "{% if m.tool_calls %}<|s|>{{ m.tool_calls | map(attribute='function') | list | tojson }}"
        "{% else %}{{ m.content }}{% endif %}",
        ToolCallFormat('<|s|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
    ),
}


@pytest.fixture(scope="module", params=[*TEMPLATES, "unaware"])
def tooled(request, bundle):
    longer = bundle.manifest.architecture.with_options(max_context=2048)
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"architecture": longer}))
    if request.param in TEMPLATES:
        turn, form = TEMPLATES[request.param]
        bundle = replace(bundle, text=TextAssets(bundle.text.tokenizer, _TURNS + turn + _END))
        assert find_support(Tokenizer(bundle.text, {})).form == form
    with scripted_daemon(bundle) as running:
        running.kind, running.form = request.param, find_support(Tokenizer(bundle.text, {})).form
        yield running


@pytest.fixture(scope="module")
def aimless(bundle):
    """Its logits are random numbers, which cost far less than the tiny model's."""
    with scripted_daemon(bundle) as running:
        yield running


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_fifty_sampled_answers_follow_the_schema(served, aimless, schema):
    answers = set()
    for seed in range(50):
        daemon = aimless if seed % 10 else served
        [choice] = daemon.chat(**shaped(schema), temperature=1.5, seed=seed, max_tokens=200).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
        answers.add(choice.message.content)
    assert len(answers) > 5


def test_an_answer_that_is_cut_says_so(served):
    [choice] = served.chat(response_format={"type": "json_object"}, max_tokens=1).choices
    assert (choice.message.content, choice.finish_reason) == ("{", "length")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "points to nothing"),
        ({"$ref": "#"}, "leads only back to itself"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"enum": list(range(10_000))}, "limit is 32,000"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(served, schema, cause):
    response = served.post(**shaped(schema))
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_required_or_named_call_is_valid(tooled):
    tooled.backend.wants = ""
    for seed in range(6):
        options = {"tools": TOOLS, "temperature": 1.5, "seed": seed, "max_tokens": 200}
        [named] = tooled.chat(**options, tool_choice={"type": "function", "function": {"name": "drive"}}).choices
        [(name, arguments)] = calls_of(named.message)
        assert (name, named.message.content, named.finish_reason) == ("drive", None, "tool_calls")
        jsonschema.validate(arguments, SCHEMAS[0])
        [required] = tooled.chat(**options, tool_choice="required", parallel_tool_calls=False).choices
        [(name, arguments)] = calls_of(required.message)
        jsonschema.validate(arguments, SCHEMAS[0] if name == "drive" else strict())


def test_calls_that_the_model_chooses_are_parsed_and_streamed(tooled):
    form, expected = tooled.form, [("drive", {"speed": 3, "side": "left"})]
    text = f'{form.opening}drive{form.middle}{{"speed": 3, "side": "left"}}'
    if form.joint:
        text, expected = f"{text}{form.joint}drive_home{form.middle}{{}}", [*expected, ("drive_home", {})]
    words = "On <it>." if tooled.kind in ("tagged", "unaware") else ""
    tooled.backend.wants = words + text + form.closing
    with tooled.openai.chat.completions.stream(**hello(tools=TOOLS, max_tokens=200)) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.content or "", calls_of(choice.message)) == (words, expected)
    assert choice.finish_reason == "tool_calls"


def test_a_chosen_call_is_held_to_its_schema_too(tooled):
    tooled.backend.wants = f"{tooled.form.opening}drive{tooled.form.middle}[nonsense]"
    [choice] = tooled.chat(tools=TOOLS, max_tokens=200, parallel_tool_calls=False).choices
    jsonschema.validate(calls_of(choice.message)[0][1], SCHEMAS[0])


@pytest.mark.parametrize("options", [{}, shaped(strict(n={"const": 1}))])
def test_an_answer_may_do_without_its_tools(tooled, options):
    tooled.backend.wants = '{"n": 1}'
    [choice] = tooled.chat(tools=TOOLS, **options).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ('{"n": 1}', None, "stop")


def test_tools_calls_results_and_variables_reach_the_prompt(tooled, bundle):
    call = {"id": "1", "type": "function", "function": {"name": "drive", "arguments": '{"speed":7}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Arrived"}]
    body = {"messages": hello()["messages"] + turns, "tools": TOOLS, "chat_template_kwargs": {"opening": "Well,"}}
    tokens = tooled.http.post("/tokenize", json=body).json()["tokens"]
    prompt = "".join(Tokenizer(bundle.text, {}).decode_stream(tokens))
    assert all(part in prompt for part in ("It takes nothing.", '{"speed": 7}', "Arrived"))
    assert prompt.endswith("Well,") == (tooled.kind != "unaware")


def test_bytes_that_are_not_utf8_are_replaced_in_an_answer_a_prompt_and_run(bundle, command, monkeypatch):
    """github.com/vllm-project/vllm/issues/17448"""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<|s|>", "<|e|>", "x"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    inner.add_special_tokens(pieces[256:258])
    bundle, tokens = replace(bundle, text=TextAssets(inner.to_str(), TEMPLATE)), [0x0A, 0xF0, 258]
    wanted = iter([*tokens, 257] * 2)
    with serving(bundle) as served:
        assert served.http.post("/v1/completions", json={"prompt": tokens, "max_tokens": 1}).status_code == 200
        monkeypatch.setattr(
            type(served.manager.model.backend),
            "_run_head",
            lambda _, rows, __: (np.eye(259)[[next(wanted) for _ in rows]], [1]),
        )
        assert served.chat().choices[0].message.content == "\n\ufffdx"
    monkeypatch.setattr("dsa_edge.cli.generate.open_bundle", lambda *_: bundle)
    assert command("run", bundle.path, "Hi", "--backend", "onnxruntime").stdout == "\n\ufffdx\n"
