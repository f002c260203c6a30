"""Arguments that are shaped like JSON, but spell keys, strings and constants in a way of their own.

FunctionGemma's are here: {room:<escape>hall<escape>,level:4}, with bare keys and a tag as quote.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted, raw_text_rule, unlisted_key
from dsa_edge.runtime.chat.markup import Cursor, IncompleteError
from dsa_edge.runtime.chat.schemas import allowed_constants, keywords, with_references
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json

PYTHON_WORDS = {"True": True, "False": False, "None": None}

_KINDS = ["string", "number", "boolean", "null", "array", "object"]
_OF_KIND = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}


class LiteralReader(ABC):
    """Translates such arguments to JSON text. A number keeps its spelling, since a float cannot hold every one."""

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
    """The grammar of such arguments. Only numbers are JSON, and so left to llguidance."""

    def __init__(self, rules: Rules, function: Function) -> None:
        super().__init__(rules, function)
        self._anything: str | None = None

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
            constants = allowed_constants(with_references(own, self.root, lambda _: {}))
            return self.rules.define(" | ".join(map(self._constant, constants))) if constants else self._value(False)
        if branches := own.get("anyOf"):
            kind = {"type": own["type"]} if "type" in own else {}
            return self.rules.define(
                " | ".join(self._value(kind | ({} if branch is True else branch)) for branch in branches)
            )
        if not own:
            return self._any_value()
        kinds = own.get("type", "object" if "properties" in own else _KINDS)
        return self._of_kinds(own, [kinds] if isinstance(kinds, str) else kinds)

    def _any_value(self) -> str:
        if self._anything is None:
            self._anything = self.rules.fresh()
            body = self._of_kinds({}, _KINDS)
            self.rules.lines.append(f"{self._anything}: {body}")
        return self._anything

    def _of_kinds(self, schema: Json, kinds: list[str]) -> str:
        return self.rules.define(" | ".join(self._of_kind(schema, kind) for kind in kinds))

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
            return self._object(
                {
                    "properties": {key: {"const": item} for key, item in value.items()},
                    "required": [*value],
                    "additionalProperties": False,
                }
            )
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

    def _key(self, key: str | None, listed: Json) -> str:
        if key is None:
            return self.rules.define(unlisted_key(listed, r"/\w[\w .-]{0,63}:/", lambda name: f"{name}:"), "T") + " WS?"
        return quoted(f"{key}:") + " WS?"

    def _string(self, schema: Json) -> str:
        return f"{self._vocabulary.literal(self._quote)} {raw_text_rule(self, self._vocabulary, schema, self._quote)}"

    def _word(self, value: bool | None) -> str:
        return '("null" | "None")' if value is None else quoted(json.dumps(value))  # the template writes None
