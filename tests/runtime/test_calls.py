"""Tool calls, as each family of models writes them."""

import json
import random

import jsonschema
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.options import Options
from tests.support.scripted import (
    FORMS,
    SPECIAL,
    TAGS,
    TOOLS,
    made,
    rewritten,
    said,
    scripted_model,
    template,
    tokenizer_of,
    written,
)

HALL = {"on": True, "room": "hall"}  # which is not the schema's order
ARGUMENTS = json.dumps(HALL)
NAMED = f'{{"name": "lamp", "arguments": {ARGUMENTS}}}'
XML = "<function=lamp>\n<parameter=on>\nTrue\n</parameter>\n<parameter=room>\nhall\n</parameter>\n</function>"


@pytest.fixture(scope="module")
def models(bundle):
    return {name: scripted_model(rewritten(bundle, source)) for name, source in FORMS.items()}


@pytest.mark.parametrize(
    ("form", "text", "words"),
    [
        ("tagged", f"<tool_call>{NAMED}</tool_call>", ""),
        ("tagged", f"At once.\n\n<tool_call>\n\n{NAMED}\n</tool_call>\n", "At once."),
        ("tagged", f"<tool_call>{json.dumps(json.loads(NAMED), indent=4)}</tool_call>", ""),
        ("tagged", f'<tool_call>{{"arguments":{ARGUMENTS},"name":"lamp"}}</tool_call>', ""),
        ("tagged", f"<tool_call>[{NAMED}]</tool_call> Done.", "Done."),
        ("tagged", f"<tool_call>{NAMED}", ""),
        ("tagged", f"<tool_call>{NAMED}}}</tool_call>", ""),
        ("bare", NAMED, ""),
        ("bare", f'\n{{ "type" : "function", "name":"lamp","parameters":{ARGUMENTS} }}', ""),
        ("bare", f'{{"type": "function", "function": {NAMED}}}', ""),
        ("bare", f"Yes.<|python_tag|>{NAMED}", "Yes."),
        ("listed", f"Sure.[TOOL_CALLS] [{NAMED}]", "Sure."),
        ("listed", f'[TOOL_CALLS][{NAMED[:-1]}, "id": "Zx81kLm2Q"}}]', ""),
        ("listed", f'[TOOL_CALLS][{{"id": "Zx81kLm2Q", {NAMED[1:]}]', ""),
        ("unwrapped", f"So.[TOOL_CALLS]lamp[ARGS]{ARGUMENTS}", "So."),
        ("unwrapped", f"[TOOL_CALLS] lamp [ARGS] {ARGUMENTS}", ""),
        ("xml", f"Fine.\n<tool_call>\n{XML}\n</tool_call>", "Fine."),
        ("xml", XML.replace("\n", "").replace("True", "true"), ""),
        (
            "pairs",
            "So.\n<call>lamp\n<key>on</key><value>true</value>\n<key>room</key> <value>hall</value></call>",
            "So.",
        ),
        ("quoted", "<call>call:lamp{on: true, room: <escape>hall<escape>}</call>", ""),
        ("quoted", "<call>call:lamp{on:true,room:<escape>hall<escape>}</call><result>An invented one", ""),
        ("pythonic", '[TOOL_CALLS][lamp(on=True, room="hall")][/TOOL_CALLS]Lighting it.', "Lighting it."),
        ("pythonic", "So.[TOOL_CALLS] [\n  lamp (\n    on = true,\n    'room'='hall',\n  ),\n][/TOOL_CALLS]", "So."),
        ("pythonic", "[TOOL_CALLS]lamp(room='''hall''',on=True)", ""),
        ("pythonic", "[TOOL_CALLS][lamp(on=True, room='hall')][/TOOL_CALLS], lamp_test()", ", lamp_test()"),
    ],
)
def test_a_call_is_known_however_it_is_spelled(models, form, text, words):
    answer = said(models[form], text, tools=TOOLS)
    assert (answer, made(answer.tool_calls)) == (words, [("lamp", HALL)])


@pytest.mark.parametrize("tag", ["<|tool_call|>", "<tool_call>"])
def test_granite_may_open_with_either_tag_and_close_a_brace_too_many(bundle, tag):
    model = scripted_model(rewritten(bundle, "Answer with <|tool_call|> followed by a JSON list." + template()))
    call = f'{{"arguments": {ARGUMENTS}, "name": "lamp"}}}}'
    answer = said(model, f"{tag}[{call}, {call}]", tools=TOOLS)
    assert (answer, made(answer.tool_calls)) == ("", [("lamp", HALL)] * 2)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("tagged", "Calls begin with <tool_call>, as you know."),
        ("tagged", NAMED),
        ("tagged", '<tool_call>{"name": "lamps", "arguments": {}}</tool_call>'),
        ("tagged", '<tool_call>{"name": "lamp_te'),
        ("bare", '{"name": "Rover", "age": 3}'),
        ("bare", '{"name": "lamp", "price": 3}'),
        ("bare", '{"name": "lamp"}'),
        ("bare", f"It would be {NAMED}"),
        ("listed", f"[{NAMED}]"),
        ("listed", f"[TOOL_\0CALLS][{NAMED}]"),
        ("unwrapped", f"lamp[AR\0GS]{ARGUMENTS}"),
        ("xml", "<function=lampshade>\n</function>"),
        ("pairs", "<call>lamps</call>"),
        ("quoted", "call:lamp{on:true}"),
        ("pythonic", "[lamp(on=True, room='hall')]"),
        ("pythonic", "[TOOL_\0CALLS][lamp_test()]"),
    ],
)
def test_what_only_resembles_a_call_stays_text(models, form, text):
    answer = said(models[form], text, tools=TOOLS)
    assert (answer, answer.tool_calls) == (text.replace("\0", ""), [])


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_breaks_its_schema_is_mended(models, form):
    closed = {"room": {"enum": ["hall", "den"]}, "level": {"type": "integer", "minimum": 0, "maximum": 9}}
    schema = {"type": "object", "properties": closed, "required": list(closed), "additionalProperties": False}
    for wrong in ({"level": 12, "room": "hall"}, {"room": "roof"}, {"level": 1, "size": 2}, {}):
        text = written(models[form], [("lamp", wrong)])
        [(_, arguments)] = made(said(models[form], text, tools=[{"name": "lamp", "parameters": schema}]).tool_calls)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("form", FORMS)
def test_under_none_no_markup_is_shown_and_no_tool_is_told_of(models, form):
    words = "" if form == "bare" else "Well."
    answer = said(models[form], words + written(models[form], [("lamp", HALL)]), tools=TOOLS, tool_choice="none")
    assert (answer, answer.tool_calls) == (words, [])
    assert "lamp" not in models[form].backend.prompt


@pytest.mark.parametrize("form", FORMS)
def test_allowed_tools_are_the_only_ones_called_and_all_are_told_of(models, form):
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": "lamp_test"}}]}
    options = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}
    answer = said(models[form], written(models[form], [("lamp", HALL)]), **options)
    assert (answer, made(answer.tool_calls)) == ("", [("lamp_test", {})])
    assert '"name": "lamp",' in models[form].backend.prompt


def test_one_call_ends_the_answer_if_parallel_calls_are_off(models):
    text = written(models["tagged"], [("lamp", HALL), ("lamp_test", {})])
    assert made(said(models["tagged"], text, tools=TOOLS, parallel_tool_calls=False).tool_calls) == [("lamp", HALL)]


def test_a_stop_string_does_not_cut_a_call(models):
    answer = said(models["tagged"], f"<tool_call>{NAMED}</tool_call>In the hall", tools=TOOLS, stop="hall")
    assert (answer, made(answer.tool_calls)) == ("In the ", [("lamp", HALL)])


@pytest.mark.parametrize("form", ["tagged", "xml", "quoted", "pythonic"])
@pytest.mark.parametrize(
    ("keyword", "schema", "value"),
    [
        ("format", {"type": "string", "format": "path"}, "/dev"),
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2]),
        ("pattern", {"type": "string", "pattern": "^(?!x)"}, "a"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword(models, form, keyword, schema, value):
    model, function = models[form], {"name": "open", "parameters": {"type": "object", "properties": {"it": schema}}}
    calls = [("open", {"it": value})]
    assert made(said(model, written(model, calls), tools=[*TOOLS, function]).tool_calls) == calls
    with pytest.raises(DsaEdgeError, match=f"tool open.*keyword {keyword}"):
        said(model, "", tools=[*TOOLS, function | {"strict": True}])


def test_a_schema_past_the_limit_is_refused_though_its_tool_is_not_strict(models):
    tool = {"name": "pick", "parameters": {"properties": {"n": {"enum": list(range(10_000))}}}}
    with pytest.raises(DsaEdgeError, match="limit is 32,000"):
        said(models["tagged"], "", tools=[tool])


def test_in_xml_the_schema_says_whether_a_value_is_text(models):
    calls = [("lamp", {"room": "42", "level": 4, "on": False, "colour": {"name": "true", "hue": 0.5}})]
    assert made(said(models["xml"], written(models["xml"], calls), tools=TOOLS).tool_calls) == calls


@pytest.mark.parametrize("form", ["pairs", "quoted", "pythonic"])
@pytest.mark.parametrize("special", [[], TAGS], ids=["as text", "as special tokens"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_any_value_is_read_from_arguments_that_are_not_json(bundle, form, special, choice):
    model = scripted_model(rewritten(bundle, FORMS[form], tokenizer_of(special=SPECIAL + special)))
    values = {
        "text": ({"type": "string"}, '\n a:"1",{b}\\ é\n'),
        "empty": ({"type": "string", "maxLength": 3}, ""),
        "digits": ({"type": ["string", "null"], "pattern": "^[0-9]+$"}, "42"),
        "choice": ({"enum": ["", 4, None, [1, "a"], {"b": True}]}, {"b": True}),
        "none": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, None),
        "list": ({"type": "array", "items": {"type": "number"}}, [-1.5, 2]),
        "free": ({"type": "object"}, {"a": [None, {"b c": "d"}], "e": 1}),
    }
    tool = {"name": "set", "parameters": {"properties": {key: schema for key, (schema, _) in values.items()}}}
    calls = [("set", {key: value for key, (_, value) in values.items()}), ("set", {})]
    answer = said(model, written(model, calls), tools=[tool], tool_choice=choice)
    assert (answer, made(answer.tool_calls)) == ("", calls)


def test_a_value_in_cdata_is_unwrapped(bundle):
    source = FORMS["pairs"].replace(
        "{{ value if", "{{ '<![CDATA[' ~ value ~ ']]>' if '<' in value | string else value if"
    )
    model, calls = scripted_model(rewritten(bundle, source)), [("lamp", {"room": "a < b", "on": True})]
    assert "CDATA" in written(model, calls)
    assert made(said(model, written(model, calls), tools=TOOLS).tool_calls) == calls


WORDS = ["Yes", "é", "日本", "🙂", "<", "<tool", "{", '{"name":', "[", "lamp", "</think", "<b>", '"', "\\", "}", "]"]


def random_answer(rng, form, model):
    """Its text, and the thought, the words and the calls that are in it."""

    def words(*more):
        return "So " + "".join(rng.choice([*WORDS, *more]) + rng.choice(["", " ", "\n"]) for _ in range(5)) + "."

    def call():
        arguments = [("room", words()), ("on", rng.random() < 0.5), ("level", rng.randrange(10))]
        arguments = [*arguments, ("colour", {"name": words(), "hue": 1.5})][: rng.randint(2, 4)]
        return ("lamp", dict(rng.sample(arguments, len(arguments)))) if rng.random() < 0.8 else ("lamp_test", {})

    calls = [call() for _ in range(rng.randrange(2 if form == "bare" else 4))]
    thought = words(model.prompts.tokenizer.without_special(written(model, [call()]))) * rng.randrange(2)
    text = "" if (calls and form == "bare") else words() * rng.randrange(2)
    return f"<think>\n{thought}\n</think>\n\n" * bool(thought) + text + written(model, calls), thought, text, calls


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_cut_into_tokens_anywhere_no_call_is_invented_or_lost(bundle, models, form):
    rng = random.Random(form)
    answers = [random_answer(rng, form, models[form]) for _ in range(40)]
    model = scripted_model(rewritten(bundle, FORMS[form], tokenizer_of(text for text, *_ in answers)))
    for text, thought, words, calls in answers * 3:
        model.backend.wants = text
        stream = model.stream("Hello", tools=TOOLS, max_tokens=2000)
        pieces = list(stream.outputs())
        assert "".join(piece.reasoning for piece in pieces) == stream.answer.reasoning == thought
        assert "".join(piece.text for piece in pieces) == stream.answer == words
        assert made(stream.answer.tool_calls) == calls


def test_a_second_call_is_not_given_the_mask_of_the_first(bundle):
    model = scripted_model(rewritten(bundle, FORMS["tagged"]))
    matcher = model.prompts.prepare("Hello", Options.of_keywords(tools=TOOLS)).matcher
    closing = model.prompts.tokenizer.encode_plain("}")[0]
    for name, may_close in (("lamp_test", True), ("lamp", False)):
        assert matcher.take_text(": {", f'<tool_call>{{"name":"{name}","arguments"')
        assert matcher.allowed()[closing] == may_close
