"""JSON schemas: their parts and references, whether they are well formed, and whether a value follows them."""

import json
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
    """Keeps the keywords that constrain a value, and drops those that only describe it."""
    return {key: value for key, value in schema.items() if key in _KEYWORDS}


def mapped(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Applies `change` to each schema that is directly inside a schema."""

    def inside(key: str, value: Any) -> Any:
        if key in _HOLDS_BY_NAME and isinstance(value, dict):
            return {name: change(item) for name, item in value.items()}
        if key in _HOLDS_SCHEMAS:
            return list(map(change, value)) if isinstance(value, list) else change(value)
        return value

    return {key: inside(key, value) for key, value in schema.items()}


def subschemas(schema: Json) -> Iterator[Json]:
    """Yields a schema, and every one inside it."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict):
            yield part
            mapped(part, waiting.append)


def listed_keys(schema: Json) -> list[str]:
    return list(dict.fromkeys([*schema.get("required", ()), *schema.get("properties", ())]))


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
    while isinstance(schema, dict):
        own = keywords(schema)
        if len(own) != 1 or own in seen:
            break
        seen.append(own)
        parts = own.get("allOf")
        inner = parts[0] if isinstance(parts, list) and len(parts) == 1 else target(own.get("$ref"), root)
        if inner is None:
            break
        schema = inner
    return schema


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Splits a schema into some of one type or one constant each."""
    found: list[Json] = []
    waiting = [schema]
    for _ in range(_MAX_ALTERNATIVES):  # a $ref may lead back to itself
        if not waiting:
            break
        one = resolved(waiting.pop(0), root)
        own = keywords(one) if isinstance(one, dict) else {}
        if branches := own.get("anyOf"):
            waiting += branches
        elif "const" in own or "enum" in own:
            found += [{"const": value} for value in ([own["const"]] if "const" in own else own["enum"])]
        elif isinstance(own.get("type"), list):
            waiting += [own | {"type": kind} for kind in own["type"]]
        else:
            found.append({"type": "object", **own} if "properties" in own else own)
    return found or [{}]


def without_references(schema: Any) -> Any:
    """Drops every $ref, so that a part of a schema can be judged alone."""
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in mapped(schema, without_references).items() if key != "$ref"}


_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_COUNT = re.compile(r"(min|max)[A-Z]")
_PATTERN_PARTS = (
    r"\\[pPxu]\{[^{}]*\}",  # an escape with braces
    r"\\[wdsWDS]-|-(?=\\[wdsWDS])",  # a hyphen beside a class, which makes no range
    r"\\0\d*|\\.",  # any other escape
    r"\[\^\](?=[*+?{$]|$)",  # JavaScript's "any character"
    r"\{(?:\d+,?\d*|,\d+)\}|\{",  # a quantifier, or a bare brace
)
_PATTERN_PART = re.compile("|".join(_PATTERN_PARTS), re.DOTALL)
_RESPELLED = {r"\Z": "$", r"\0": r"\x00", "[^]": r"[\s\S]", "{": r"\{", "-": r"\-"}


class MalformedSchemaError(Exception):
    """A keyword has a value that no draft allows."""


def normalized(schema: Json) -> Json:
    """Rewrites a schema's constraints in draft 2020-12, with every $ref pointing to an entry of its own $defs."""
    from jsonschema_rs import ValidationError, meta

    root = json.loads(json.dumps(schema))  # a program may have given tuples
    names: dict[str, str] = {}
    waiting: list[tuple[str, Any]] = []

    def named(reference: Any) -> str:
        if (found := _referred(reference, root)) is None:
            raise MalformedSchemaError(f"the $ref {json.dumps(reference):.200} points to nothing in the schema")
        if reference not in names:
            name = re.sub(r"\W", "", reference.rpartition("/")[2], flags=re.ASCII) or "root"
            names[reference] = f"{name}-{len(names)}" if name in names.values() else name
            waiting.append((names[reference], found))
        return DEFINITIONS + names[reference]

    def rewritten(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        own = mapped(_modern(keywords(part)), rewritten)
        for key in _REFERENCES:
            if key in own:
                own["$ref"] = named(own.pop(key))
        return own

    result: Json = rewritten(root)
    while waiting:
        name, found = waiting.pop()
        result.setdefault("$defs", {})[name] = rewritten(found)
    try:
        meta.validate(result)
    except ValidationError as error:
        raise MalformedSchemaError(_finding(error, "the schema")) from None
    for reference, name in names.items():
        end = resolved(result["$defs"][name], result)
        if isinstance(end, dict) and keywords(end).keys() == {"$ref"}:
            raise MalformedSchemaError(f"the $ref {json.dumps(reference):.200} leads only back to itself")
    return result


def check_patterns(schema: Json) -> None:
    """Raises MalformedSchemaError unless `violation` can compile this normalized schema."""
    from jsonschema_rs import Draft202012Validator, ValidationError

    try:
        Draft202012Validator(schema)
    except ValidationError as error:
        raise MalformedSchemaError(_finding(error, "a pattern")) from None


def violation(schema: str, text: str) -> str:
    """Says how a JSON text breaks a normalized schema, or nothing if it follows it."""
    from jsonschema_rs import Draft202012Validator, ValidationError

    validator = Draft202012Validator(json.loads(schema), validate_formats=True)
    try:
        validator.validate(json.loads(text))
    except ValidationError as error:
        return f"it breaks {error.schema_path[-1] if error.schema_path else 'it'} in {_finding(error, 'its arguments')}"
    except (ValueError, RecursionError):
        return "its arguments nest too deeply, or are not Unicode"
    return ""


def allowed_constants(schema: Json) -> list[Any]:
    """Lists the values of a schema's const or enum that its other keywords allow too.

    If they allow none it lists all, since llguidance would refuse a whole grammar for one empty alternative.
    """
    from jsonschema_rs import Draft202012Validator

    values = [schema["const"]] if "const" in schema else schema["enum"]
    return list(filter(Draft202012Validator(schema).is_valid, values)) or values


def _finding(error: Any, whole: str) -> str:
    return f"{'.'.join(map(str, error.instance_path)) or whole:.200}: {error.message:.200}"


def _referred(reference: Any, root: Json) -> Any:
    """The schema that a pointer, an anchor or an $id names. Nothing outside `root` is ever fetched."""
    if not isinstance(reference, str):
        return None
    for pointer in (reference, reference.removeprefix(str(root.get("$id")))):
        if (found := target(pointer, root)) is not None:
            return found
    for part in subschemas(root):
        if reference in (part.get("$id"), f"#{part.get('$anchor')}", f"#{part.get('$dynamicAnchor')}"):
            return part
    return None


def _modern(given: Json) -> Json:
    """Rewrites one schema's own keywords without older drafts' spellings, and drops those that say nothing."""
    own = {key: value for key, value in given.items() if value is not None or key == "const"}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if own.get(exclusive) is False:
            del own[exclusive]
        elif own.get(exclusive) is True and bound in own:
            own[exclusive] = own.pop(bound)
    further_items = own.pop("additionalItems", True)
    if isinstance(own.get("items"), list):
        own["prefixItems"] = own["items"] or [True]
        own["items"] = further_items
    if own.get("uniqueItems") is False:
        del own["uniqueItems"]
    if own.get("propertyNames") == {"type": "string"}:  # as in each of zod's records
        del own["propertyNames"]
    if own.get("not") == {}:  # zod's `undefined`, in a union with what is optional
        return {"allOf": [False]}
    required = own.get("required")
    if isinstance(required, list) and all(isinstance(key, str) for key in required):
        own["required"] = list(dict.fromkeys(required))
    if isinstance(own.get("pattern"), str):
        own["pattern"] = _portable(own["pattern"])
    patterned = own.get("patternProperties")
    if isinstance(patterned, dict):
        own["patternProperties"] = {_portable(pattern): value for pattern, value in patterned.items()}
    for key, value in own.items():
        if _COUNT.match(key) and isinstance(value, float) and value.is_integer():
            own[key] = int(value)
    return own


def _portable(pattern: str) -> str:
    r"""Respells what JavaScript or Python takes in a pattern and Rust does not, such as [\w-.], \Z, \0 and a{,3}."""

    def respelled(match: re.Match[str]) -> str:
        part = match[0]
        if re.fullmatch(r"\\.-", part):
            return part[:2] + r"\-"
        return _RESPELLED.get(part, part.replace("{,", "{0,"))

    return _PATTERN_PART.sub(respelled, pattern)
