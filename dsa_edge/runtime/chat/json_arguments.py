"""A call's arguments as a grammar in which an object's keys come in any order.

llguidance holds an object to the order of its schema, so a model that began with a later key could never write an
earlier one. Here objects, and what holds them, are rules of our own. Every other value is left to llguidance.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable
from itertools import count
from typing import Any

from dsa_edge.runtime.chat.pruning import tool_refusal
from dsa_edge.runtime.chat.schemas import (
    alternatives,
    keywords,
    listed_keys,
    of_unlisted_key,
    resolved,
    target,
    without_references,
)
from dsa_edge.runtime.grammar import Vocabulary, json_rule
from dsa_edge.runtime.options import Function, Json

MAX_KEYS = 64  # of one object, since llguidance gives a rule 64 bits to remember them in

# It is enough for any usual layout. Without a bound, a small model could pad for ever.
_SPACE = r" {1,4}| ?\r?\n\n?( {0,24}|\t{1,6})"
_PUNCTUATION = rf"""
WS: /{_SPACE}/
OPEN: "{{" WS?
COMMA: / {{0,2}},/ WS?
COLON: / {{0,2}}:/ WS?
"""
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}
_COUNTS = {"minProperties", "maxProperties"}


def quoted(text: str) -> str:
    """Writes a text as a Lark literal."""
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """The lines of a Lark grammar. Equal bodies share one name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = count()

    def fresh(self, prefix: str = "r") -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, body: str, prefix: str = "r") -> str:
        """Names a rule or, with the prefix T, a terminal."""
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = self.fresh(prefix)
            self.lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def either(self, choices: Iterable[str]) -> str:
        return self.define(" | ".join(choices))

    def lark(self, calls: str) -> str:
        return "\n".join([f"calls: {calls}", _PUNCTUATION, *self.lines])

    def any_order(self, schema: Json, member: Callable[[str | None, Any], str], between: str, end: str) -> str:
        """Defines an object's members in any order, and then `end`. `member` is given None for an unlisted key."""
        required = dict.fromkeys(schema.get("required", []))
        unlisted = schema.get("additionalProperties", True)
        listed = {**dict.fromkeys(required, unlisted), **schema.get("properties", {})}  # the required take the low bits
        members = [member(key, value) for key, value in listed.items() if value is not False or key in required]
        is_open = unlisted is not False and not (members and _COUNTS & schema.keys())
        least = schema.get("minProperties", 0)
        most = min(schema.get("maxProperties", MAX_KEYS), len(members))
        if not (most or is_open):
            return end
        following = self.fresh()
        rest = self.fresh()
        choices = [f"{one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(members)]
        if is_open:
            choices.append(f"{member(None, unlisted)} {rest}::_")
        whole = f"is_ones([0:{len(required)}])" if required else "true"
        more = "" if is_open else f" %if bit_count_lt(_, {most})"
        self.lines += [
            f"{following}::_ : {' | '.join(choices)}",
            f"{rest}::_ : {end} %if and({whole}, bit_count_ge(_, {least})) | {between} {following}::_{more}",
        ]
        return self.define(f"{following}::0x0" + ("" if required or least else f" | {end}"))


def _is_plain_object(schema: Json) -> bool:
    """Whether `Rules.any_order` can enforce all of an object's schema."""
    required = schema.get("required", [])
    keys = listed_keys(schema)
    least = schema.get("minProperties", 0)
    most = schema.get("maxProperties", len(keys))
    # With a most, an optional key could take the last place of a required one.
    countable = least <= min(most, len(keys)) and (most >= len(keys) or not required)
    countable = countable and bool(keys or not _COUNTS & schema.keys())
    return schema.keys() <= _OF_OBJECTS | _COUNTS and len(keys) <= MAX_KEYS and countable


def unlisted_key(pattern: str, listed: Iterable[str]) -> str:
    """Writes a terminal's body, for a key that matches `pattern` and has none of the listed spellings."""
    return pattern + "".join(f" & ~{quoted(key)}" for key in listed)


class JsonArguments:
    """The rules for one function, whose parameters are closed."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self.rules = rules
        self.root = function.parameters
        self.schema: Json = {"type": "object", **keywords(resolved(self.root, self.root) or {})}
        self._function = function
        self._references: dict[str, str] = {}
        self._undefined: list[str] = []

    def arguments(self) -> str:
        return self.rule(self.schema)

    def rule(self, schema: Any) -> str:
        """Defines a value. References are defined in a loop, since a long chain would pass Python's recursion limit."""
        name = self._value(schema)
        while self._undefined:
            reference = self._undefined.pop()
            body = self._value(target(reference, self.root))
            self.rules.lines.append(f"{self._references[reference]}: {body}")
        return name

    def check_enforced(self, schema: Json, enforced: Collection[str]) -> None:
        """Refuses a strict tool whose schema has any other keyword."""
        if self._function.strict and (others := schema.keys() - enforced):
            raise tool_refusal(self._function, f"the keyword {min(others)}", "this model's arguments are not JSON")

    def string_limits(self, schema: Json) -> list[str]:
        """Lists a terminal for a string's pattern, if it can have one. Its length is the caller's to enforce."""
        pattern = _whole_pattern(schema.get("pattern"))
        enforced = {"type", "minLength", "maxLength"}
        self.check_enforced(schema, enforced | {"pattern"} if pattern else enforced)
        return [pattern] if pattern else []

    def objects(self) -> list[Json]:
        """Lists the plain objects of which the arguments must be one."""
        return [self.plain_object(one) for one in alternatives(self.schema, self.root)]

    def plain_object(self, schema: Json) -> Json:
        """The part of an object's schema that `Rules.any_order` can enforce."""
        if not _is_plain_object(schema):
            self.check_enforced(schema, _OF_OBJECTS)
            kept = {key: value for key, value in schema.items() if key in _OF_OBJECTS}
            schema = kept | {"additionalProperties": of_unlisted_key(schema)}
        if not _is_plain_object(schema):
            raise tool_refusal(self._function, "the keyword properties", f"it has too many keys, over {MAX_KEYS}")
        return schema

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._whole({} if schema is True else {"allOf": [schema]})
        own = keywords(schema)
        text = json.dumps(schema)
        if '"properties"' not in text and '"$ref"' not in text:
            return self._whole(own)
        kind = own.get("type")
        if own.keys() == {"$ref"}:
            return self._reference(own["$ref"])
        others = own.keys() - {"type"}
        if others == {"anyOf"}:
            branches = self._branches(own["anyOf"], kind)
            return self.rules.either(map(self._value, branches)) if branches else self._whole(own)
        if isinstance(kind, list) and kind and own.keys() <= _OF_OBJECTS | _OF_ARRAYS:
            return self.rules.either(self._value(_of_type(own, one)) for one in kind)
        if kind in ("object", None) and others and _is_plain_object(own):
            return self._object(own)
        if kind == "array" and own.keys() <= _OF_ARRAYS and isinstance(own.get("items"), dict):
            return self._array(own)
        return self._whole(own)

    def _branches(self, branches: list[Any], kind: Any) -> list[Any]:
        """Moves the type beside an anyOf into each branch. If one has another type, there are none."""
        if kind is None:
            return branches
        inner = [resolved(branch, self.root) for branch in branches]
        if not all(isinstance(one, dict) and one.get("type", kind) == kind for one in inner):
            return []
        return [branch if "type" in one else {"type": kind, **one} for branch, one in zip(branches, inner, strict=True)]

    def _reference(self, reference: str) -> str:
        if reference not in self._references:
            self._references[reference] = self.rules.fresh()
            self._undefined.append(reference)
        return self._references[reference]

    def _object(self, schema: Json) -> str:
        listed = listed_keys(schema)

        def member(key: str | None, value: Any) -> str:
            return f"{self._key(key, listed)} {self._value(value)}"

        return self.rules.define("OPEN " + self.rules.any_order(schema, member, "COMMA", self._closing("}")))

    def _closing(self, bracket: str) -> str:
        return self.rules.define(f'WS? "{bracket}"', "T")

    def _key(self, key: str | None, listed: list[str]) -> str:
        """Writes the rule of a key and its colon. None is any key that is not listed."""
        if key is None:
            return self.rules.define(unlisted_key(r'/"[^"\\\x00-\x1F]{0,256}"/', map(quoted, listed)), "T") + " COLON"
        return f"{quoted(quoted(key))} COLON"

    def _array(self, schema: Json) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most is not None and most < max(least, 1):
            return self._whole(schema)
        item = self._value(schema["items"])
        most_more = "" if most is None else most - 1
        more = "" if most == 1 else f"(COMMA {item}){{{max(least - 1, 0)},{most_more}}}"
        end = self._closing("]")
        return self.rules.define(f'"[" WS? {item} {more} {end}' + ("" if least else f' | "[" {end}'))

    def _whole(self, schema: Json) -> str:
        """Leaves a value to llguidance."""
        if without_references(schema) != schema:
            schema = schema | {"$defs": self.root["$defs"]}
        scalar = schema.get("type") in ("string", "integer", "number", "boolean", "null")
        return self.rules.define(json_rule(schema, _ESCAPES if scalar else _ESCAPES | {"whitespace_pattern": _SPACE}))


def _of_type(schema: Json, kind: Any) -> Json:
    relevant = {"object": _OF_OBJECTS, "array": _OF_ARRAYS}.get(kind, set())
    return {key: value for key, value in schema.items() if key in relevant} | {"type": kind}


_TEXT = r"/(?s:.*)/"


def raw_text_rule(values: JsonArguments, vocabulary: Vocabulary, schema: Json, end: str, padded: bool = False) -> str:
    """Defines a string without escapes, and then `end`. With `padded`, a line break may stand on either side."""
    if "const" in schema:
        text = quoted(schema["const"]) if schema["const"] else "/(?:)/"
    else:
        limits = values.string_limits(schema)
        if schema.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if limits and padded:
            limits += [rf'~("\n" {_TEXT})', rf'~({_TEXT} "\n")']
        text = " & ".join([_TEXT, f"~({_TEXT} {quoted(end)} {_TEXT})", *limits])
    text = rf'"\n"? ({text}) "\n"?' if padded else f"({text})"
    closing = vocabulary.literal(end)
    if "<[" in closing:  # a special token, which no terminal may hold
        return f"{values.rules.define(text, 'T')} {closing}"
    return values.rules.define(f"{text} {closing}", "T")  # as two, a lexer could not tell where free text ends


def _whole_pattern(pattern: str | None) -> str | None:
    """Writes a terminal for the texts that hold a match, unless the pattern has an anchor in its midst."""
    if pattern is None or not (parts := re.fullmatch(r"(\^?)(.*?)((?<!\\)\$)?", pattern)):
        return None
    if re.search(r"(?<![\\\[])\^|(?<!\\)\$", parts[2]):
        return None
    body = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], parts[2])
    return f"({'' if parts[1] else _TEXT} /(?:{body})/ {'' if parts[3] else _TEXT})"
