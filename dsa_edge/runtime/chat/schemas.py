"""The parts of a JSON schema: its keywords, the schemas inside it, and its references."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from dsa_edge.runtime.options import Json

DEFINITIONS = "#/$defs/"
_MAX_ALTERNATIVES = 256

_ONE_SCHEMA = """items additionalItems additionalProperties propertyNames contains not if then else unevaluatedItems
unevaluatedProperties"""
_BY_NAME = "properties patternProperties dependentSchemas dependencies $defs definitions"
_LISTS = "anyOf oneOf allOf prefixItems"
_PLAIN = """$ref $dynamicRef $recursiveRef type const enum minItems maxItems uniqueItems minContains maxContains
required minProperties maxProperties dependentRequired minLength maxLength pattern format minimum maximum
exclusiveMinimum exclusiveMaximum multipleOf"""
_BEYOND_GRAMMARS = """uniqueItems contains minContains maxContains unevaluatedItems propertyNames unevaluatedProperties
dependencies dependentRequired dependentSchemas not if then else"""
UNENFORCEABLE = frozenset(_BEYOND_GRAMMARS.split())  # by llguidance, whatever their values
_KEYWORDS = frozenset(f"{_ONE_SCHEMA} {_BY_NAME} {_LISTS} {_PLAIN}".split()) - {"$defs", "definitions"}
_HOLDS_SCHEMAS = frozenset(f"{_ONE_SCHEMA} {_LISTS}".split())
_HOLDS_BY_NAME = frozenset(_BY_NAME.split())


def keywords(schema: Json) -> Json:
    """Those that constrain a value. The others only describe it."""
    return {key: value for key, value in schema.items() if key in _KEYWORDS}


def mapped(schema: Json, change: Callable[[Any], Any]) -> Json:
    """With `change` applied to each schema that is directly inside it."""

    def inside(key: str, value: Any) -> Any:
        if key in _HOLDS_BY_NAME and isinstance(value, dict):
            return {name: change(item) for name, item in value.items()}
        if key in _HOLDS_SCHEMAS:
            return list(map(change, value)) if isinstance(value, list) else change(value)
        return value

    return {key: inside(key, value) for key, value in schema.items()}


def subschemas(schema: Json) -> Iterator[Json]:
    """The schema, and every one inside it."""
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            mapped(part, waiting.append)


def of_unlisted_key(schema: Json) -> Any:
    """A schema that admits the value of any key which an object's `properties` do not list."""
    others = schema.get("additionalProperties", True)
    if "patternProperties" not in schema:
        return others
    allowed = [one for one in (*schema["patternProperties"].values(), others) if one is not False]
    return {"anyOf": allowed} if allowed else False


def target(reference: Any, root: Json) -> Any:
    """What a $ref points to inside `root`, or None."""
    if not isinstance(reference, str) or not re.fullmatch("#(/.*)?", reference):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        holder = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
        found = holder.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(holder, dict) else None
    return found


def resolved(schema: Any, root: Json) -> Any:
    """The schema that a lone $ref, or an allOf of one, stands for."""
    seen: list[Any] = []
    while isinstance(schema, dict) and len(own := keywords(schema)) == 1 and own not in seen:
        seen.append(own)
        wrapped = own["allOf"][0] if isinstance(own.get("allOf"), list) and len(own["allOf"]) == 1 else None
        if (inner := target(own.get("$ref"), root) if wrapped is None else wrapped) is None:
            break
        schema = inner
    return schema


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Schemas of one type or one constant each. Together they admit what `schema` does."""
    found, waiting = list[Json](), [schema]
    for _ in range(_MAX_ALTERNATIVES):  # a $ref may lead back to itself
        if not waiting:
            break
        own = keywords(one) if isinstance(one := resolved(waiting.pop(0), root), dict) else {}
        if branches := own.get("anyOf"):
            waiting += branches
        elif "const" in own or "enum" in own:
            found += [{"const": value} for value in ([own["const"]] if "const" in own else own["enum"])]
        elif isinstance(own.get("type"), list):
            waiting += [own | {"type": kind} for kind in own["type"]]
        else:
            found.append({"type": "object", **own} if "properties" in own else own)
    return found or [{}]


def with_references(schema: Any, root: Json, change: Callable[[str], Json]) -> Any:
    """With what `change` gives in the place of each $ref into `root`."""
    if not isinstance(schema, dict):
        return schema
    inner = mapped(schema, lambda part: with_references(part, root, change))
    return inner if target(inner.get("$ref"), root) is None else {**change(inner.pop("$ref")), **inner}
