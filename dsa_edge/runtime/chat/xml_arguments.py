"""Arguments as elements, such as Qwen3-Coder's <parameter=KEY>VALUE</parameter>, where a string has no quotes."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from dsa_edge.runtime.chat.call_format import XmlTags
from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted, raw_text_rule, unlisted_key
from dsa_edge.runtime.chat.literal_arguments import PYTHON_WORDS
from dsa_edge.runtime.chat.markup import Cursor, marked
from dsa_edge.runtime.chat.schemas import alternatives, of_unlisted_key
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


def read_xml_arguments(cursor: Cursor, function: Function, tags: XmlTags, last: str, special: Collection[str]) -> str:
    """Reads the arguments up to the tag `last`, as JSON. Only its schema says whether a value such as 42 is text."""
    root = function.parameters
    objects = alternatives(root, root)
    key_end, *value_start = marked(tags.between, special).split()
    arguments = {}
    while not cursor.takes(marked(last, special)):
        cursor.need(marked(tags.start, special))
        key = cursor.until(key_end)
        cursor.need(*value_start)
        text = cursor.until(marked(tags.end, special))
        if tags.between.endswith("\n"):
            text = text.removeprefix("\n").removesuffix("\n")
        schemas = [one.get("properties", {}).get(key, of_unlisted_key(one)) for one in objects]
        choices = [one for schema in schemas if schema is not False for one in alternatives(schema, root)]
        cdata = tags.cdata and _CDATA.fullmatch(text)
        arguments[key] = cdata[1] if cdata else _typed(text, choices)
    return json.dumps(arguments, ensure_ascii=False)


def xml_arguments_rule(rules: Rules, function: Function, tags: XmlTags, last: str, vocabulary: Vocabulary) -> str:
    values = JsonArguments(rules, function)
    between = " WS? ".join(map(vocabulary.literal, tags.between.split()))

    def value(schema: Json) -> list[str]:
        if isinstance(schema.get("const", ""), str) and schema.get("type", "string") == "string":
            return [raw_text_rule(values, vocabulary, schema, tags.end, padded=tags.between.endswith("\n"))]
        words = [quoted(word) for word, meant in PYTHON_WORDS.items() if _admits(schema, meant)]
        return [f"WS? {one} WS? {vocabulary.literal(tags.end)}" for one in (values.rule(schema), *words)]

    def member(listed: Json, key: str | None, own: Any) -> str:
        name = rules.define(unlisted_key("/[A-Za-z0-9_.-]{1,64}/", listed), "T") if key is None else quoted(key)
        ways = [way for one in alternatives(own, values.root) for way in value(one)]
        return f"WS? {vocabulary.literal(tags.start)} {name} {between} {rules.either(ways)}"

    end = rules.define(f"WS? {vocabulary.literal(last)}")
    orders = [rules.any_order(one, partial(member, one.get("properties", {})), "", end) for one in values.objects()]
    return rules.either(orders)


def _admits(schema: Json, value: Any) -> bool:
    """Whether a schema admits a value, judged by its constant or its type alone."""
    if "const" in schema:
        return bool(schema["const"] == value and isinstance(schema["const"], bool) == isinstance(value, bool))
    kind = _KINDS.get(type(value))
    return kind is not None and (not schema or schema.get("type") in (kind, "number" if kind == "integer" else kind))


def _typed(text: str, choices: list[Json]) -> Any:
    with suppress(ValueError, RecursionError):
        value = PYTHON_WORDS[text.strip()] if text.strip() in PYTHON_WORDS else json.loads(text)
        json.dumps(value, allow_nan=False)
        if {"const": text} not in choices and any(_admits(schema, value) for schema in choices):
            return value
    return text
