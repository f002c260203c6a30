r"""Arguments as LFM2 writes them, which are those of a Python call: room='it\'s', on=True, colour={"hue": null}).

Python's own parser cannot read them. A key may be `from` or `max-age`, a string may hold a line break, and JSON's
spellings stand beside Python's.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dsa_edge.runtime.chat.json_arguments import quoted, unlisted_key, whole_pattern
from dsa_edge.runtime.chat.literal_arguments import LiteralArguments, LiteralReader
from dsa_edge.runtime.chat.schemas import alternatives
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.options import Json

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
        objects = [self.plain_object(one) for one in alternatives(self.schema, self.root)]
        return self.rules.define(" | ".join(map(self._keyword_arguments, objects)))

    def _keyword_arguments(self, schema: Json) -> str:
        listed = [*schema.get("required", ()), *schema.get("properties", ())]

        def member(key: str | None, value: Any) -> str:
            if key is None:
                spellings = [*listed, *_string_spellings(listed)]
                name = unlisted_key(spellings, rf"(/\w[\w.-]{{0,63}}/ | {_PLAIN_KEY})", str)
            else:
                name = _any_of([_spelled_key(key), *_string_spellings([key])])
            return f"""{self.rules.define(f'({name}) " "? "=" " "?', "T")} {self.rule(value)}"""

        return self.rules.any_order(schema, member, "COMMA", self._closing(")"))

    def _closing(self, bracket: str) -> str:
        return self.rules.define(f'(COMMA | WS)? "{bracket}"', "T")

    def _key(self, key: str | None, listed: Json) -> str:
        if key is not None:
            return f"{self._constant(key)} COLON"
        name = unlisted_key(_string_spellings(listed), _PLAIN_KEY, str) if listed else _ANY_STRING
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
        enforced = {"type", "minLength", "maxLength"}
        if pattern := whole_pattern(schema.get("pattern")):
            text += rf" & /[^\\]*/ & {pattern}"
            enforced.add("pattern")
        self.check_enforced(schema, enforced)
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
