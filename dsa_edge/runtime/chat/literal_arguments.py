"""Arguments that are shaped like JSON, but spell keys, strings and constants in a way of their own.

FunctionGemma has bare keys and a tag as quote: {room:<escape>hall<escape>,level:4}.
LFM2 writes a Python call: (room='hall', on=True, colour={"hue": null}). Python's own parser cannot read it, since a key
may be `from` or `max-age`, a string may hold a line break, and JSON's spellings stand beside Python's.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted, raw_text_rule, unlisted_key
from dsa_edge.runtime.chat.markup import Cursor, IncompleteError
from dsa_edge.runtime.chat.schemas import allowed_constants, keywords, listed_keys, without_references
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json

PYTHON_WORDS = {"True": True, "False": False, "None": None}

_KINDS = ["string", "number", "boolean", "null", "array", "object"]
_OF_KIND = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_BARE_KEY = re.compile(r"""[^\s=,()'"]([^=,()]*[^\s=,()])?""")

# What stands between each kind of quotes, for the grammar and the reader alike. An apostrophe before a letter cannot
# end a string, and models leave it unescaped.
_STRING_BODIES = {
    '"""': r'(?:"{0,2}(?:[^"\\]|\\(?s:.)))*',
    "'''": r"(?:'{0,2}(?:[^'\\]|\\(?s:.)))*",
    '"': r'(?:[^"\\]|\\(?s:.))*',
    "'": r"(?:[^'\\]|\\(?s:.)|'[A-Za-z])*",
}
_STRING_ENDS = {quote: re.compile(f"({body}){quote}(?![A-Za-z])") for quote, body in _STRING_BODIES.items()}
_ANY_STRING = "/" + "|".join(quote + body + quote for quote, body in _STRING_BODIES.items()) + "/"
_ONE_CHARACTER = r"""(?:[^'\\]|\\['"\\abfnrtv]|\\x[0-9a-fA-F]{2}|\\u[0-9a-cA-CefEF][0-9a-fA-F]{3})"""
_PLAIN_KEY = r"""/"[^"\\\x00-\x1F]{0,256}"|'[^'\\\x00-\x1F]{0,256}'/"""
_ESCAPE = re.compile(r"\\(?:x\h{2}|u\h{4}|U00(?:0\h|10)\h{4}|[0-7]{1,3}|.)".replace(r"\h", "[0-9a-fA-F]"), re.DOTALL)


class LiteralReader(ABC):
    """Translates literal arguments to JSON. A number keeps its spelling, since a float cannot hold every one."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def read(self) -> str:
        try:
            return self._arguments()
        except RecursionError:
            raise IncompleteError from None

    @abstractmethod
    def _string(self) -> str | None:
        """Takes a string, if one begins here."""

    def _arguments(self) -> str:
        return self._value()

    def _value(self) -> str:
        cursor = self._cursor
        if (text := self._string()) is not None:
            return json.dumps(text, ensure_ascii=False)
        if cursor.takes("["):
            return "[" + ", ".join([self._value() for _ in self._items("]")]) + "]"
        if cursor.takes("{"):
            return self._members("}", ":")
        for word, value in PYTHON_WORDS.items():
            if cursor.takes(word):
                return json.dumps(value)
        return cursor.json_text()

    def _members(self, closing: str, separator: str) -> str:
        members = []
        for _ in self._items(closing):
            if (key := self._string()) is None:
                key = self._cursor.until(separator).rstrip()
            else:
                self._cursor.need(separator)
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {self._value()}")
        return "{" + ", ".join(members) + "}"

    def _items(self, closing: str) -> Iterator[None]:
        """Yields before each item of a list, which may end in a comma."""
        self._cursor.takes(",")
        while not self._cursor.takes(closing):
            yield
            if not self._cursor.sees(closing):
                self._cursor.need(",")


class LiteralArguments(JsonArguments, ABC):
    """The grammar of literal arguments. Only numbers are JSON, and so left to llguidance."""

    _anything: str | None = None  # the rule of any value, once it is needed

    @abstractmethod
    def _string(self, schema: Json) -> str: ...

    @abstractmethod
    def _word(self, value: bool | None) -> str: ...

    def _value(self, schema: Any) -> str:
        if schema is False:
            return self._whole({"allOf": [False]})
        own = {} if schema is True else keywords(schema)
        if "$ref" in own:
            return self._reference(own["$ref"])
        if "const" in own or own.get("enum"):
            constants = allowed_constants(without_references(own))
            return self.rules.either(map(self._constant, constants))
        if branches := own.get("anyOf"):
            kind = {"type": own["type"]} if "type" in own else {}
            return self.rules.either(self._value(kind | ({} if one is True else one)) for one in branches)
        if not own:
            return self._any_value()
        kinds = own.get("type", "object" if "properties" in own else _KINDS)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return self.rules.either(self._of_kind(own, kind) for kind in kinds)

    def _any_value(self) -> str:
        if self._anything is None:
            self._anything = self.rules.fresh()
            body = self._value({"type": _KINDS})
            self.rules.lines.append(f"{self._anything}: {body}")
        return self._anything

    def _of_kind(self, schema: Json, kind: str) -> str:
        foreign = {key for other, keys in _OF_KIND.items() if other != kind for key in keys}
        own = {key: value for key, value in schema.items() if key not in foreign} | {"type": kind}
        if kind == "string":
            return self._string(own)
        if kind == "object":
            return self._object(self.plain_object(own))
        if kind == "array":
            self.check_enforced(own, {"type", "items", "minItems", "maxItems"})
            items = [item for item in [*own.get("prefixItems", ()), own.get("items", {})] if item is not False]
            return self._array(own | {"items": {"anyOf": items}}) if items else '"[]"'
        if kind == "boolean":
            return f"{self._word(True)} | {self._word(False)}"
        return self._word(None) if kind == "null" else self._whole(own)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._string({"const": value})
        if isinstance(value, list):
            return f'"[" {" COMMA ".join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object({"properties": properties, "required": list(value), "additionalProperties": False})
        return self._word(value) if value is None or isinstance(value, bool) else self._whole({"const": value})


class QuotedReader(LiteralReader):
    def __init__(self, cursor: Cursor, quote: str) -> None:
        super().__init__(cursor)
        self._quote = quote

    def _string(self) -> str | None:
        return self._cursor.until(self._quote) if self._cursor.takes(self._quote) else None


class QuotedArguments(LiteralArguments):
    def __init__(self, rules: Rules, function: Function, vocabulary: Vocabulary, quote: str) -> None:
        super().__init__(rules, function)
        self._vocabulary = vocabulary
        self._quote = quote

    def _key(self, key: str | None, listed: list[str]) -> str:
        if key is None:
            return self.rules.define(unlisted_key(r"/\w[\w .-]{0,63}:/", [f"{one}:" for one in listed]), "T") + " WS?"
        return quoted(f"{key}:") + " WS?"

    def _string(self, schema: Json) -> str:
        return f"{self._vocabulary.literal(self._quote)} {raw_text_rule(self, self._vocabulary, schema, self._quote)}"

    def _word(self, value: bool | None) -> str:
        return '("null" | "None")' if value is None else quoted(json.dumps(value))  # the template writes None


def escape_python_arguments(arguments: Mapping[str, Any], escaped_quote: str = "") -> Json:
    """Prepares arguments for a template that prints key=value, so that the call reads back as it was.

    A key that cannot stand bare is quoted. `escaped_quote` is given for a template that does not escape its strings.
    """
    prepared = {}
    for key, value in arguments.items():
        if escaped_quote and isinstance(value, str):
            value = value.replace("\\", "\\\\").replace(escaped_quote, "\\" + escaped_quote)
        prepared[_spelled_key(key)] = value
    return prepared


def write_python_arguments(arguments: Mapping[str, Any]) -> str:
    """Writes what stands between a call's parentheses."""
    members = []
    for key, value in arguments.items():
        is_word = value is None or isinstance(value, bool)
        members.append(f"{_spelled_key(key)}={value if is_word else json.dumps(value, ensure_ascii=False)}")
    return ", ".join(members)


class PythonReader(LiteralReader):
    """Reads a call's arguments, from after its opening parenthesis."""

    def _arguments(self) -> str:
        return self._members(")", "=")

    def _string(self) -> str | None:
        for quote, end in _STRING_ENDS.items():
            if self._cursor.takes(quote):
                return _unescaped(self._cursor.match(end)[1], quote)
        return None


class PythonArguments(LiteralArguments):
    """The grammar of a call's arguments, from after its opening parenthesis."""

    def arguments(self) -> str:
        return self.rules.either(map(self._keyword_arguments, self.objects()))

    def _keyword_arguments(self, schema: Json) -> str:
        listed = listed_keys(schema)

        def member(key: str | None, value: Any) -> str:
            if key is None:
                name = unlisted_key(rf"(/\w[\w.-]{{0,63}}/ | {_PLAIN_KEY})", listed + _string_spellings(listed))
            else:
                name = _any_of([_spelled_key(key), *_string_spellings([key])])
            return f"""{self.rules.define(f'({name}) " "? "=" " "?', "T")} {self.rule(value)}"""

        return self.rules.any_order(schema, member, "COMMA", self._closing(")"))

    def _closing(self, bracket: str) -> str:
        return self.rules.define(f'(COMMA | WS)? "{bracket}"', "T")

    def _key(self, key: str | None, listed: list[str]) -> str:
        if key is not None:
            return f"{self._constant(key)} COLON"
        name = unlisted_key(_PLAIN_KEY, _string_spellings(listed)) if listed else _ANY_STRING
        return f"{self.rules.define(name, 'T')} COLON"

    def _word(self, value: bool | None) -> str:
        return _any_of([str(value), json.dumps(value)])

    def _of_kind(self, schema: Json, kind: str) -> str:
        try:
            return super()._of_kind(schema, kind)
        except RequestError:  # for a keyword that only llguidance enforces. The value is then held to JSON's spelling
            return self._whole(schema | {"type": kind})

    def _string(self, schema: Json) -> str:
        if "const" in schema:
            return self.rules.define(_any_of(_string_spellings([schema["const"]])), "T")
        if schema.keys() == {"type"}:
            return self.rules.define(_ANY_STRING, "T")
        text = f"/{_ONE_CHARACTER}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        for pattern in self.string_limits(schema):
            text += rf" & /[^\\]*/ & {pattern}"
        single_quoted = self.rules.define(f""""'" ({text}) "'" """, "T")
        return f"({single_quoted} | {self._whole(schema)})"


def _spelled_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(str(key)) else json.dumps(key, ensure_ascii=False)


def _string_spellings(texts: Iterable[str]) -> list[str]:
    """Spells each text in double quotes and in single ones."""
    spellings = []
    for text in texts:
        in_double = json.dumps(text, ensure_ascii=False)
        body = in_double[1:-1].replace('\\"', '"').replace("'", "\\'")
        spellings += [in_double, f"'{body}'"]
    return spellings


def _any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(quoted, texts))})"


def _unescaped(body: str, quote: str) -> str:
    r"""Resolves a string's escapes as Python does, and JSON's \/ and surrogate pairs too."""

    def character(match: re.Match[str]) -> str:
        escape = match[0]
        if escape == r"\/" and quote == '"':
            return "/"
        if escape[1] in "01234567":
            return chr(int(escape[1:], 8))
        if len(escape) > 2 or escape[1] in "\n\\'\"abfnrtv":
            return escape.encode().decode("unicode_escape")
        return escape

    return _ESCAPE.sub(character, body).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
