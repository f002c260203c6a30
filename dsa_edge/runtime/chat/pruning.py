"""From a request's schemas to those that a grammar holds an answer to."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from dsa_edge.runtime.chat.schemas import (
    DEFINITIONS,
    UNENFORCEABLE,
    MalformedSchemaError,
    check_patterns,
    keywords,
    mapped,
    normalized,
    subschemas,
    target,
    without_references,
)
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import json_rule, reason_of, schema_refusal
from dsa_edge.runtime.options import Function, Json

_COSTLY = re.compile(r"too (large|big|complex|many|deep)|limit|fuel", re.IGNORECASE)
_TOO_MANY = "it has too many alternatives"


def answer_schema(schema: Json) -> Json:
    """Closes the schema of `response_format`. Nothing checks such an answer later, so no keyword is dropped."""
    param = "response_format"
    try:
        whole = normalized(schema)
        if keyword := _first_unenforceable(whole, schema):
            raise schema_refusal(f"a grammar cannot express {keyword}", param)
        return closed(whole, is_call=False)
    except MalformedSchemaError as error:
        raise _malformed(f"in {param}", error, param) from None
    except TooManyAlternativesError:
        raise schema_refusal(_TOO_MANY, param) from None


def tool_schemas(function: Function) -> tuple[Function, str]:
    """Closes a function's parameters. Their whole schema, against which each call is checked, comes as JSON."""
    if function.parameters.get("type", "object") != "object":
        raise RequestError(f'The parameters of the tool {function.name} must have the type "object".', "tools")
    try:
        whole = normalized(function.parameters)
        check_patterns(whole)
        if function.strict and (keyword := _first_unenforceable(whole, function.parameters)):
            raise tool_refusal(function, f"the keyword {keyword}", "a grammar cannot express it")
        return function.model_copy(update={"parameters": closed(whole, is_call=True)}), json.dumps(whole)
    except MalformedSchemaError as error:
        raise _malformed(f"of the tool {function.name}", error, "tools") from None
    except TooManyAlternativesError:
        raise tool_refusal(function, "the keyword allOf", _TOO_MANY) from None


def _malformed(where: str, error: Exception, param: str) -> RequestError:
    return RequestError(f"The schema {where} is malformed: {error}. Correct it.", param, "invalid_schema")


def tool_refusal(function: Function, what: str, reason: str) -> RequestError:
    fix = "Simplify it" if _COSTLY.search(reason) or not function.strict else "Remove it, or do not set strict"
    message = f"In the tool {function.name}, {what} cannot be enforced: {reason}. {fix}."
    return RequestError(message, "tools", "invalid_schema")


def enforceable(function: Function) -> Function:
    """Drops the keywords whose values llguidance refuses. For a strict tool, the first is an error."""
    root = function.parameters

    def fault(schema: Any) -> str:
        return _fault(json.dumps(without_references(schema)))

    def pruned(schema: Any) -> Any:
        if not isinstance(schema, dict) or not fault(keywords(schema)):
            return schema
        own = mapped(keywords(schema), pruned)
        if not fault(own):
            return own
        kept: Json = {}
        for key, value in own.items():
            if not (reason := fault(kept | {key: value})):
                kept[key] = value
            elif function.strict or _COSTLY.search(reason):
                raise tool_refusal(function, f"the keyword {key}", reason)
        return kept

    definitions = mapped({"$defs": root.get("$defs", {})}, pruned)
    return function.model_copy(update={"parameters": pruned(keywords(root)) | definitions})


def _first_unenforceable(whole: Json, given: Json) -> str | None:
    """Finds a keyword that no grammar expresses. A oneOf is one, unless llguidance takes its branches for disjoint."""
    keys = [key for part in subschemas(whole) for key in part]
    if keyword := next((key for key in keys if key in UNENFORCEABLE), None):
        return keyword
    # llguidance trusts a `discriminator`, which only the given schema has.
    overlaps = "oneOf" in keys and _fault(json.dumps(given)) and "oneOf" in _fault(json.dumps(whole))
    return "oneOf" if overlaps else None


@lru_cache(maxsize=64)
def _fault(schema: str) -> str:
    """Says why llguidance refuses a schema, or nothing."""
    from llguidance import LLMatcher

    lark = f"start: {json_rule(json.loads(schema))}"
    return reason_of(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)))


_MAX_STEPS = 20_000  # since alternatives inside an allOf multiply
_MAX_INLINED = 3  # merges inside each other, past which one becomes a definition

_HOLDERS = {"properties", "additionalProperties", "patternProperties", "items", "prefixItems"}
_NAMES_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames", "const", "enum")


class TooManyAlternativesError(Exception):
    """The merged schema would be too large."""


def closed(schema: Json, is_call: bool) -> Json:
    """Narrows a normalized schema to its declared keys, since a small model that may invent keys goes on doing so.

    An object stays open if it allows other keys, or declares none. But with `is_call`, empty `properties` at the top
    are a function without parameters. A oneOf becomes an anyOf, which means the same only if its branches are disjoint.
    The UNENFORCEABLE keywords are dropped.
    """
    return _Merger(schema).whole(is_call)


class _Merger:
    """Merges `parts`, which are schemas that one value must all follow, into one.

    An object's keys may be declared beside a $ref, in the parts of an allOf, or in a branch of an anyOf. Closing each
    place alone would forbid the others' keys.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, list[Any]]] = []
        self._steps = 0
        self._depth = 0

    def whole(self, is_call: bool) -> Json:
        """Merges the root. References are defined in a loop, since they may form a cycle or a long chain."""
        top = self._merged(self._flattened([self._root]), is_call)
        result: Json = {"allOf": [False]} if top is False else top
        while self._undefined:
            name, parts = self._undefined.pop()
            result.setdefault("$defs", {})[name] = self._merged(parts)
        return result

    def _schema(self, parts: Sequence[Any]) -> Any:
        flat = self._flattened(parts)
        if flat == [False] or not any(isinstance(part, dict) and part.keys() & {"$ref", "allOf"} for part in parts):
            return self._merged(flat)
        # llguidance passes over a contradictory branch or member, but not if that is behind a $ref.
        if len(flat) > 1 and self._depth < _MAX_INLINED:
            self._depth += 1
            merged = self._merged(flat)
            self._depth -= 1
            return merged
        if (key := json.dumps(flat)) not in self._names:
            self._names[key] = str(len(self._names))
            self._undefined.append((self._names[key], flat))
        return {"$ref": DEFINITIONS + self._names[key]}

    def _flattened(self, parts: Sequence[Any]) -> list[Any]:
        """Replaces each $ref and allOf among the parts with what it stands for."""
        flat: list[Any] = []
        followed: set[str] = set()
        waiting = list(parts)
        while waiting:
            part = waiting.pop(0)
            if part is False:
                return [False]
            own = {} if part is True else dict(part)
            own.pop("$defs", None)
            waiting[:0] = own.pop("allOf", [])
            reference = own.pop("$ref", None)
            if reference and reference not in followed:
                followed.add(reference)
                waiting.insert(0, target(reference, self._root))
            if own and own not in flat:
                flat.append(own)
        return flat

    def _merged(self, parts: list[Any], is_call: bool = False) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooManyAlternativesError
        if parts == [False]:
            return False
        for index, part in enumerate(parts):
            if choice := next((key for key in ("anyOf", "oneOf") if key in part), None):
                rest = {key: value for key, value in part.items() if key != choice}
                others = [*parts[:index], rest, *parts[index + 1 :]]
                branches = [self._schema([*others, branch]) for branch in part[choice]]
                possible = [branch for branch in branches if branch is not False]
                return {"anyOf": possible} if possible else False
        holders = [part for part in parts if part.keys() & _HOLDERS]
        if len(holders) > 1 and any(part.keys() & {"patternProperties", "prefixItems"} for part in holders):
            # Which schema governs a member then depends on its name or place, so llguidance intersects them.
            return {"allOf": [self._joined([part]) for part in parts]}
        merged = self._joined(parts)
        if merged and "properties" in merged and (merged["properties"] or is_call):
            keys = dict.fromkeys(key for part in parts for key in self._declared(part))
            allows_others = any(part.get(key, False) is not False for part in parts for key in _NAMES_OTHER_KEYS)
            if not allows_others and all(part.get("minProperties", 0) <= len(keys) for part in parts):
                if "additionalProperties" not in merged:
                    merged["properties"] |= {key: {} for key in keys if key not in merged["properties"]}
                merged["additionalProperties"] = False
        return merged

    def _joined(self, parts: list[Json]) -> Any:
        """Joins parts that have no $ref, allOf or alternatives of their own."""
        joined: Json = {}
        for part in parts:
            for key, value in part.items():
                if key in _HOLDERS or key in UNENFORCEABLE or joined.setdefault(key, value) == value:
                    continue
                if key == "required":
                    joined[key] = list(dict.fromkeys(joined[key] + value))
                elif key == "type":
                    joined[key] = _common_types(joined[key], value)
                else:
                    joined.setdefault("allOf", []).append({key: value})
        if joined.get("type") == []:
            return False
        for key in ("items", "additionalProperties"):
            if given := [part[key] for part in parts if key in part]:
                joined[key] = self._schema(given)
        if listed := [part["properties"] for part in parts if "properties" in part]:
            names = dict.fromkeys(name for properties in listed for name in properties)
            joined["properties"] = {name: self._schema([_of_member(name, part) for part in parts]) for name in names}
        for part in parts:
            if "patternProperties" in part:
                joined["patternProperties"] = {
                    key: self._schema([own]) for key, own in part["patternProperties"].items()
                }
            if "prefixItems" in part:
                joined["prefixItems"] = [self._schema([own]) for own in part["prefixItems"]]
        return joined

    def _declared(self, schema: Json) -> Iterator[str]:
        """The keys that a schema names, under any condition."""
        waiting: list[Any] = [schema]
        seen: list[Json] = []
        while waiting:
            for part in self._flattened([waiting.pop()]):
                if part is False or part in seen:
                    continue
                seen.append(part)
                yield from part.get("properties", ())
                yield from part.get("required", ())
                waiting += [part[key] for key in ("if", "then", "else") if key in part]
                waiting += part.get("anyOf", []) + part.get("oneOf", [])
                for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                    for key, needs in part.get(keyword, {}).items():
                        yield key
                        waiting.append({"required": needs} if isinstance(needs, list) else needs)


def _of_member(name: str, schema: Json) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _common_types(first: str | list[str], second: str | list[str]) -> str | list[str]:
    sides = [[kinds] if isinstance(kinds, str) else kinds for kinds in (first, second)]
    widened = [{*kinds, "integer"} if "number" in kinds else set(kinds) for kinds in sides]
    common = [kind for kind in dict.fromkeys(sides[0] + sides[1]) if kind in widened[0] & widened[1]]
    return common[0] if len(common) == 1 else common
