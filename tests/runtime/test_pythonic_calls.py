"""Calls in LFM2's form: Python's literals as JSON, their grammar, and their way back into a prompt."""

import json
import random

import jsonschema
import pytest

from dsa_edge import DsaEdgeError
from tests.support.scripted import (
    FORMS,
    SPECIAL,
    TOOLS,
    made,
    pythonic,
    rewritten,
    said,
    scripted_daemon,
    scripted_model,
    template,
    tokenizer_of,
)

START = "<|tool_call_start|>"
END = "<|tool_call_end|>"
USER = {"role": "user", "content": "Hi"}
OPEN_TOOL = {"name": "my-tools.go", "parameters": {"type": "object"}}


def with_lfm2_tags(source):
    return source.replace("[TOOL_CALLS]", START).replace("[/TOOL_CALLS]", END)


TEMPLATES = {
    "escaping": with_lfm2_tags(FORMS["pythonic"]),
    "single quotes, unescaped": with_lfm2_tags(pythonic("'{{ value }}'")),
    "double quotes, unescaped": with_lfm2_tags(pythonic('"{{ value }}"')),
    "no calls": template(),
}


def lfm2(bundle, source=TEMPLATES["no calls"], pieces=(), special=True):
    tokenizer = tokenizer_of(pieces, [*SPECIAL, START, END] if special else SPECIAL)
    tokenizer.add_tokens([] if special else [START, END])  # as in LFM2.5
    return rewritten(bundle, source, tokenizer)


@pytest.fixture(scope="module")
def model(bundle):
    return scripted_model(lfm2(bundle))


def arguments_of(model, text, tool=OPEN_TOOL, **options):
    answer = said(model, f"{START}[{tool['name']}({text})]{END}", tools=[tool], **options)
    [(name, arguments)] = made(answer.tool_calls)
    assert (answer, name) == ("", tool["name"])
    return arguments


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("[True, False, None, true, false, null]", [True, False, None, True, False, None]),
        ("[-74.5, 0, 1e-07, 12345678901234567890]", [-74.5, 0, 1e-07, 12345678901234567890]),
        ("""{'a': [{"b": None}, [],], "c'": {}, 'd\\n': 'True',}""", {"a": [{"b": None}, []], "c'": {}, "d\n": "True"}),
        ("""'grep "]" log, a=1)]'""", 'grep "]" log, a=1)]'),
        (r"'it\'s \"so\" \\'", 'it\'s "so" \\'),
        ("'it's a=1) here'", "it's a=1) here"),
        ("'one\ntwo\\nthree\\\nfour'", "one\ntwo\nthreefour"),
        (r"'\x41\101\0\u00e9\U0001F642\t'", "AA\0é🙂\t"),
        (r'"\ud83d\ude42 \ud83d \/"', "🙂 \ufffd /"),
        (r"'\d+\/ C:\Users\x \é'", r"\d+\/ C:\Users\x \é"),
        ('"""say ""a=1)"" \n\'"""', 'say ""a=1)"" \n\''),
        ("""['', "", '''''']""", ["", "", ""]),
    ],
)
def test_a_python_literal_becomes_json(model, literal, value):
    assert json.dumps(arguments_of(model, f"from={literal}")) == json.dumps({"from": value})


def test_a_number_too_large_for_a_float_stays_json(model):
    answer = said(model, f"{START}[my-tools.go(n=1e999)]", tools=[OPEN_TOOL])
    assert answer.tool_calls[0]["function"]["arguments"] == '{"n": 1e999}'


@pytest.mark.parametrize("text", ["a=__import__('os')", "a=1+1", "'hall'", "**{'a': 1}", "a=f'{b}'", "a=NaN"])
def test_an_expression_cannot_be_written(model, text):
    tool = {"name": "go", "parameters": {"properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}}
    assert arguments_of(model, text, tool) in ({"a": 1}, {"a": "b"})


@pytest.mark.parametrize("quote", ["'", '"'])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, "a\nb", "abcd"),
        ({"type": "string", "pattern": "^[A-Z]{3}$"}, "ABC", "abc"),
        ({"enum": ["a\\b", "c"]}, "a\\b", "d"),
        ({"enum": ["a", "bcd"], "maxLength": 2}, "a", "bcd"),
    ],
)
def test_a_string_is_held_to_its_schema_in_either_quotes(model, quote, schema, good, bad):
    tool = {"name": "go", "parameters": {"properties": {"it": schema}, "required": ["it"]}, "strict": True}
    assert arguments_of(model, f"it={quote}{json.dumps(good)[1:-1]}{quote}", tool) == {"it": good}
    jsonschema.validate(arguments_of(model, f"it={quote}{bad}{quote}", tool)["it"], schema)


def test_a_strict_tool_is_held_to_json_where_only_that_can_be_enforced(model):
    pair = {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "boolean"}], "items": False}
    schema = {"properties": {"day": {"type": "string", "format": "date"}, "pair": pair}}
    tool = {"name": "go", "parameters": schema}
    assert arguments_of(model, "day='2026-01-31', pair=[1, True]", tool) == {"day": "2026-01-31", "pair": [1, True]}
    with pytest.raises(DsaEdgeError, match=r"withheld.*format"):
        arguments_of(model, "day='soon'", tool)
    strict = tool | {"strict": True}
    assert arguments_of(model, 'day="2026-01-31", pair=[1, true]', strict) == {"day": "2026-01-31", "pair": [1, True]}
    jsonschema.validate(arguments_of(model, "day='soon'", strict), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_token_that_ends_a_name_is_already_masked(bundle, choice):
    tokenizer = tokenizer_of(special=[*SPECIAL, START, END])
    tokenizer.add_tokens(["(place", "()"])  # which the scripted model writes whole
    model = scripted_model(rewritten(bundle, template(), tokenizer))
    tool = {"name": "go", "parameters": {"properties": {"room": {"const": "hall"}}, "required": ["room"]}}
    options = {"tools": [tool], "tool_choice": choice, "logit_bias": {str(tokenizer.token_to_id("(")): 10}}
    for wrong in ("go(place='hall')", "go()"):
        answer = said(model, f"{START}[go(room='hall'), {wrong}]{END}", **options)
        assert (answer, made(answer.tool_calls)) == ("", [("go", {"room": "hall"})] * 2)


@pytest.mark.parametrize("text", ["[lamps(on=True)]", "[lam(on=True)]", "[lamp is off]", "[]", "[lamp_te", "é"])
def test_what_names_no_tool_stays_text(model, text):
    answer = said(model, START + text, tools=TOOLS)
    assert (answer, answer.tool_calls) == (text, [])


def random_value(rng, depth):
    kinds = [
        lambda: "".join(rng.choices(["'", '"', "\\", "\n", "n", "é", ")]", ", a=", "\1", "<|e|>"], k=rng.randrange(6))),
        lambda: rng.choice([True, False, None, -3, 2.5e-9]),
        lambda: [random_value(rng, depth - 1) for _ in range(rng.randrange(3))],
        lambda: {kinds[0](): random_value(rng, depth - 1) for _ in range(rng.randrange(3))},
    ]
    return rng.choice([kinds[0], *kinds[: 4 if depth else 2]])()


@pytest.mark.parametrize("special", [True, False], ids=["special tags", "added tags"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_an_earlier_call_reads_back_as_it_was(bundle, name, special):
    model = scripted_model(lfm2(bundle, TEMPLATES[name], special=special))
    keys = ["from", "max-age", "$top", "two words", "größe", "a=b", "it's", " ", "f(x)", ""]
    tools = [{"name": "my-tools.go", "parameters": {"properties": {key: {} for key in keys}}}]
    rng = random.Random(name)
    tokenizer = model.prompts.tokenizer
    for _ in range(6):
        calls = [("my-tools.go", {key: random_value(rng, 2) for key in rng.sample(keys, 4)}) for _ in range(2)]
        sent = [{"id": "a", "function": {"name": name, "arguments": json.dumps(values)}} for name, values in calls]
        tokens = model.prompts.encode([USER, {"role": "assistant", "content": "So.", "tool_calls": sent}])
        assert tokens.count(tokenizer.encode_special("<|e|>")[0]) == 2
        turn = tokenizer.spell(tokens).split("<|s|>assistant\n")[1].removesuffix("<|e|>")
        answer = said(model, turn.replace("<|e|>", "<|\0e|>"), tools=tools)
        assert (answer, made(answer.tool_calls)) == ("So.", calls)


def test_the_daemon_streams_calls_and_a_template_without_calls_gets_them_back_as_written(bundle):
    text = f'Well.{START}[lamp(room="hall", on=True, colour={{"hue": 0.5}}), lamp_test()]{END}'
    with scripted_daemon(lfm2(bundle, pieces=[text])) as served:
        served.backend.wants = text
        with served.openai.chat.completions.stream(model="m", messages=[USER], tools=TOOLS) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        first = served.backend.prompt
        calls = [call.model_dump(include={"id", "type", "function"}, exclude_none=True) for call in message.tool_calls]
        assert made(calls) == [("lamp", {"room": "hall", "on": True, "colour": {"hue": 0.5}}), ("lamp_test", {})]
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "Lit"}
        history = [USER, {"role": "assistant", "content": message.content, "tool_calls": calls}, result]
        served.openai.chat.completions.create(model="m", messages=history, tools=TOOLS, max_tokens=1)
        assert served.backend.prompt.startswith(f"{first}{text}<|e|><|s|>tool\nLit<|e|>")


def test_a_named_tool_is_called_whatever_the_model_wants(model):
    choice = {"type": "function", "function": {"name": "lamp_test"}}
    for wanted in ("No.", f'{START}[lamp(room="hall", on=True)]{END}'):
        assert made(said(model, wanted, tools=TOOLS, tool_choice=choice).tool_calls) == [("lamp_test", {})]
