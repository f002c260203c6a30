"""Arguments as FunctionGemma writes them: {room:<escape>hall<escape>,level:4}, with bare keys and a tag as quote."""

import json
from collections.abc import Iterator
from typing import Any

from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted, unlisted_key
from dsa_edge.runtime.chat.markup import Cursor, IncompleteError
from dsa_edge.runtime.chat.raw_text import raw_text_rule
from dsa_edge.runtime.chat.schemas import keywords
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json

_KINDS = ["string", "number", "boolean", "null", "array", "object"]
_OF_KIND = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_NULL = '("null" | "None")'  # the template itself writes the second


def read_quoted_arguments(cursor: Cursor, quote: str) -> str:
    """The arguments as JSON."""

    def members(closing: str) -> Iterator[None]:
        while not cursor.takes(closing):
            yield
            cursor.takes(",")

    def value() -> Any:
        if cursor.takes(quote):
            return cursor.until(quote)
        if cursor.takes("["):
            return [value() for _ in members("]")]
        if cursor.takes("{"):
            return {cursor.until(":"): value() for _ in members("}")}
        return None if cursor.takes("None") else cursor.json()

    try:
        return json.dumps(value(), ensure_ascii=False)
    except RecursionError:
        raise IncompleteError from None


class QuotedArguments(JsonArguments):
    """The grammar of such arguments. Only numbers and booleans are JSON, and so left to llguidance."""

    def __init__(self, rules: Rules, function: Function, vocabulary: Vocabulary, quote: str) -> None:
        super().__init__(rules, function)
        self._vocabulary = vocabulary
        self._quote = quote
        self._anything: str | None = None

    def _value(self, schema: Any) -> str:
        if schema is False:
            return self._whole({"allOf": [False]})
        own = {} if schema is True else keywords(schema)
        if "$ref" in own:
            return self._reference(own["$ref"])
        if "const" in own or own.get("enum"):
            return self.rules.define(" | ".join(map(self._constant, [own["const"]] if "const" in own else own["enum"])))
        if branches := own.get("anyOf"):
            kind = {"type": own["type"]} if "type" in own else {}
            return self.rules.define(
                " | ".join(self._value(kind | ({} if branch is True else branch)) for branch in branches)
            )
        if not own:
            return self._any_value()
        kinds = own.get("type", "object" if "properties" in own else _KINDS)
        return self._of_kinds(own, [kinds] if isinstance(kinds, str) else kinds)

    def _key(self, key: str | None, listed: Json) -> str:
        if key is None:
            return self.rules.define(unlisted_key(listed, r"/\w[\w .-]{0,63}:/", lambda name: f"{name}:"), "T") + " WS?"
        return quoted(f"{key}:") + " WS?"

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
        return _NULL if kind == "null" else self._whole(own)

    def _string(self, schema: Json) -> str:
        return f"{self._vocabulary.literal(self._quote)} {raw_text_rule(self, self._vocabulary, schema, self._quote)}"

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
        return _NULL if value is None else self._whole({"const": value})
