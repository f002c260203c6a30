"""What a schema lets a model write: declared keys only, and nothing that breaks a keyword."""

import json
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.chat import pruning
from dsa_edge.runtime.chat.pruning import closed
from dsa_edge.runtime.chat.schemas import normalized
from dsa_edge.runtime.options import Options
from tests.support.scripted import FORMS, made, rewritten, said, scripted_model, written

NUMBER = {"type": "integer"}
A = {"type": "object", "properties": {"a": NUMBER}, "required": ["a"]}
B = {"type": "object", "properties": {"b": NUMBER}}
REF = {"$ref": "#/$defs/A"}
BOTH = {"b": 2, "a": 1}
CLOSED = {
    "plain": (A, {"a": 1}),
    "required only": (B | {"required": ["a"]}, BOTH),
    "nested": ({"properties": {"in": A}}, {"in": {"a": 1}}),
    "items": ({"properties": {"in": {"type": "array", "items": REF}}}, {"in": [{"a": 1}]}),
    "optional": ({"properties": {"in": {"anyOf": [REF, {"type": "null"}]}}}, {"in": {"a": 1}}),
    "anyOf": ({"anyOf": [A, B]}, {"b": 2}),
    "beside anyOf": (B | {"anyOf": [REF, {"required": ["b"]}]}, BOTH),
    "allOf": ({"allOf": [REF, B]}, BOTH),
    "beside $ref": (REF | B, BOTH),
    "allOf of members": ({"allOf": [{"properties": {"in": REF}}, {"properties": {"in": B}}]}, {"in": BOTH}),
    "recursive": ({"properties": {"in": {"$ref": "#", "type": "object"}, "a": NUMBER}}, {"in": {"in": {"a": 1}}}),
    "anchor": ({"properties": {"it": A | {"$anchor": "it"}, "in": {"$ref": "#it"}}}, {"in": {"a": 1}}),
    "values of a map": ({"additionalProperties": A}, {"in": {"a": 1}}),
    "then": (A | {"if": {"required": ["a"]}, "then": B}, BOTH),
    "no parameters": ({"type": "object", "properties": {}}, {}),
}


@pytest.fixture(scope="module")
def models(bundle):
    return {name: scripted_model(rewritten(bundle, FORMS[name])) for name in ("tagged", "xml", "quoted", "pythonic")}


def tool(schema, **more):
    return {"name": "go", "parameters": schema | {"$defs": {"A": A}}, **more}


def calls_of(model, schema, arguments, **more):
    return made(said(model, written(model, [("go", arguments)]), tools=[tool(schema, **more)]).tool_calls)


def allows(model, text, **options):
    """Whether the grammar lets the model write it."""
    return model.prompts.prepare("Hi", Options.of_keywords(**options)).matcher.take_text(text)


def allows_call(model, schema, arguments):
    return allows(model, written(model, [("go", arguments)]), tools=[tool(schema)])


def with_invented_key(value):
    """In its innermost object."""
    if isinstance(value, list):
        return [with_invented_key(value[0])]
    return {"in": with_invented_key(value["in"])} if "in" in value else value | {"new": 3}


@pytest.mark.parametrize("name", CLOSED)
def test_a_call_has_its_declared_keys_in_any_order_and_no_others(models, name):
    schema, arguments = CLOSED[name]
    for form, model in models.items():
        if (name, form) != ("items", "xml"):  # whose template here writes a list as Python does
            assert calls_of(model, schema, arguments) == [("go", arguments)]
            assert not allows_call(model, schema, with_invented_key(arguments))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"additionalProperties": NUMBER},
        A | {"patternProperties": {"^n": NUMBER}},
        {"allOf": [REF, {"additionalProperties": {}}]},
    ],
)
def test_other_keys_are_written_if_the_schema_allows_them_or_declares_none(models, schema):
    for model in models.values():
        assert calls_of(model, schema, {"a": 1, "new": 3}) == [("go", {"a": 1, "new": 3})]


def test_an_answer_to_a_schema_has_only_declared_keys_too(models):
    model, schema = models["tagged"], {"allOf": [REF, B], "$defs": {"A": A}}
    assert said(model, '{"a": 1, "b": 2}', schema=schema).parsed == BOTH
    assert not allows(model, '{"a": 1, "b": 2,', schema=schema)
    assert allows(model, '{"new": 3}', response_format={"type": "json_object"})
    with pytest.raises(DsaEdgeError, match="oneOf"):  # {"a": 1} would match both
        said(model, "", schema={"oneOf": [A, B]})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = []


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_discriminated_union_is_enforced_even_strictly(models):
    owner = {"pet": {"kind": "dog", "pups": [{"kind": "dog"}]}}
    assert said(models["tagged"], json.dumps(owner), schema=Owner).parsed == Owner(**owner)
    function = {"name": "go", "parameters": Owner.model_json_schema(), "strict": True}
    for model in models.values():
        assert made(said(model, written(model, [("go", owner)]), tools=[function]).tool_calls) == [("go", owner)]


def random_schema(rng, depth):
    if depth == 0:
        return rng.choice([{}, NUMBER, {"type": ["number", "null"]}, {"minimum": 1}, {"enum": [0, None]}, REF, False])
    makers = {
        "properties": lambda: {key: random_schema(rng, depth - 1) for key in rng.sample("abc", 2)},
        "required": lambda: rng.sample("abc", 1),
        "type": lambda: rng.choice(["object", ["object", "integer"]]),
        "additionalProperties": lambda: random_schema(rng, 0),
        "patternProperties": lambda: {"[cd]": random_schema(rng, 0)},
        "allOf": lambda: [random_schema(rng, depth - 1) for _ in range(2)],
        "anyOf": lambda: [random_schema(rng, depth - 1) for _ in range(2)],
        "$ref": lambda: REF["$ref"],
    }
    return {key: makers[key]() for key in rng.sample(list(makers), rng.randint(1, 3))}


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice([0, 1, 1.5, None])
    return {key: random_value(rng, depth - 1) for key in rng.sample("aabcd", rng.randrange(4))}


def test_closing_admits_no_new_value_and_bars_only_those_with_keys():
    rng, admitted = random.Random(0), 0
    for _ in range(200):
        schema = random_schema(rng, 2) | {"$defs": {"A": A}}
        given, narrowed = map(jsonschema.Draft202012Validator, (schema, closed(normalized(schema), False)))
        for value in (random_value(rng, 2) for _ in range(15)):
            was, is_now = given.is_valid(value), narrowed.is_valid(value)
            assert was == is_now or (was and value and isinstance(value, dict)), (schema, value)
            admitted += is_now
    assert admitted > 500


@pytest.mark.parametrize("form", ["quoted", "pythonic"])
def test_an_enum_that_contradicts_its_type_leaves_the_other_alternatives(models, form):
    schema = {"properties": {"it": {"type": "object", "anyOf": [{"enum": [0, None]}, REF]}}}
    assert calls_of(models[form], schema, {"it": {"a": 1}}) == [("go", {"it": {"a": 1}})]


def test_alternatives_that_multiply_are_refused(models):
    with pytest.raises(DsaEdgeError, match="too many alternatives"):
        calls_of(
            models["tagged"],
            {"allOf": [{"anyOf": [{"required": [f"{n}{side}"]} for side in "abcdefgh"]} for n in range(8)]},
            {},
        )


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "integer", "maximum": "5"}, 'properties.it.maximum: "5"'),
        ({"type": "string", "maxLength": -1}, "properties.it.maxLength"),
        ({"type": "int"}, "properties.it.type"),
        ({"type": "string", "required": True}, "properties.it.required"),
        ({"enum": "a, b"}, "properties.it.enum"),
        ({"items": {"anyOf": [{"multipleOf": 0}]}}, "properties.it.items.anyOf.0.multipleOf"),
        ({"exclusiveMinimum": True}, "properties.it.exclusiveMinimum"),
        ("string", "properties.it"),
        ({"pattern": "("}, "pattern"),
        ({"$ref": "#/$defs/Missing"}, "Missing.* points to nothing"),
        ({"$ref": "other.json"}, "other.json.* points to nothing"),
        ({"$ref": "#/properties/it"}, "leads only back to itself"),
    ],
)
def test_a_malformed_keyword_is_refused_by_name(models, part, named):
    schema = {"properties": {"it": part}}
    for options, param in (({"tools": [tool(schema)]}, "tools"), ({"schema": schema}, "response_format")):
        with pytest.raises(DsaEdgeError, match=named) as refusal:
            said(models["tagged"], "", **options)
        assert (refusal.value.param, refusal.value.code) == (param, "invalid_schema")


def test_a_constant_that_spells_a_special_token_is_refused_by_that_cause(models):
    with pytest.raises(DsaEdgeError, match="spells a special token"):
        said(models["tagged"], "", schema={"const": "a<|s|>b"})


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        ({"type": "integer", "maximum": 5, "exclusiveMaximum": True}, 4, 5),
        ({"type": "array", "items": [NUMBER], "additionalItems": False}, [1], [1, 2]),
        ({"type": "string", "maxLength": 2.0, "description": None, "enum": None, "examples": "a"}, "ab", "abc"),
        ({"type": "array", "maxItems": 1, "uniqueItems": False}, [1], [1, 2]),
        ({"type": "string", "pattern": r"^[\w-\.]+@{x}a{,2}\Z"}, "a-b.c@{x}a", "a@{x}aaa"),
        ({"type": "string", "pattern": r"^[^\0][.-\d]-\d[^]$"}, "a--1b", "aa-1b"),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": NUMBER}, {"a": 1}, {"a": "b"}),
        ({"anyOf": [{"not": {}}, NUMBER]}, 1, "a"),
    ],
)
def test_older_and_careless_spellings_are_enforced(models, part, good, bad):
    schema = {"properties": {"it": part}}
    assert calls_of(models["tagged"], schema, {"it": good}, strict=True) == [("go", {"it": good})]
    assert not allows_call(models["tagged"], schema, {"it": bad})


@pytest.mark.parametrize(
    ("keyword", "part", "good", "bad"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ("not", NUMBER | {"not": {"const": 13}}, 12, 13),
        ("pattern", {"type": "string", "pattern": "^(?!x)"}, "a", "x"),
        ("format", {"type": "string", "format": "json-pointer"}, "/a", "a"),
        ("oneOf", {"oneOf": [NUMBER, NUMBER | {"minimum": 2}]}, 1, 2),
        ("required", {"properties": {"a": NUMBER}, "dependentRequired": {"a": ["b"]}}, BOTH, {"a": 1}),
    ],
)
def test_a_call_that_breaks_what_no_grammar_holds_is_withheld(models, keyword, part, good, bad):
    schema = {"properties": {"it": part}}
    for model in models.values():
        assert calls_of(model, schema, {"it": good}) == [("go", {"it": good})]
        model.backend.wants = written(model, [("go", {"it": bad})])
        stream = model.stream("Hi", tools=[tool(schema)])
        with pytest.raises(DsaEdgeError, match=f"call of go was withheld.*{keyword}") as error:
            list(stream)
        assert (error.value.code, stream.answer, stream.answer.tool_calls) == ("invalid_tool_call", "", [])


def test_a_pruned_schema_is_remembered_but_not_for_a_strict_tool(models, monkeypatch):
    model, schema = models["tagged"], {"properties": {"it": {"type": "string", "format": "remembered"}}}
    assert calls_of(model, schema, {"it": "a"})
    with pytest.raises(DsaEdgeError, match="keyword format"):
        calls_of(model, schema, {"it": "a"}, strict=True)
    monkeypatch.delattr(pruning, "_fault")
    assert calls_of(model, schema, {"it": "b"}) == [("go", {"it": "b"})]
