"""Checks that a JSON schema is well formed, and that a value follows it."""

import json
import re
from typing import Any

from dsa_edge.runtime.chat.schemas import DEFINITIONS, keywords, mapped, resolved, subschemas, target
from dsa_edge.runtime.options import Json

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
    """Its message names the keyword, and says what is wrong with it."""


def normalized(schema: Json) -> Json:
    """The schema's constraints in draft 2020-12, with every $ref pointing to an entry of its own $defs.

    It raises MalformedSchemaError for a keyword whose value no draft allows.
    """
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
        if isinstance(end := resolved(result["$defs"][name], result), dict) and keywords(end).keys() == {"$ref"}:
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
    """How a JSON text breaks a normalized schema, or nothing if it follows it."""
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
    """Lists the values of a schema's const or enum that its other keywords allow too."""
    from jsonschema_rs import Draft202012Validator

    values = [schema["const"]] if "const" in schema else schema["enum"]
    return list(filter(Draft202012Validator(schema).is_valid, values))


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
    """One schema's own keywords, without the spellings of older drafts and those that say nothing."""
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
    if isinstance(required := own.get("required"), list) and all(isinstance(key, str) for key in required):
        own["required"] = list(dict.fromkeys(required))
    if isinstance(own.get("pattern"), str):
        own["pattern"] = _portable(own["pattern"])
    if isinstance(patterned := own.get("patternProperties"), dict):
        own["patternProperties"] = {_portable(pattern): value for pattern, value in patterned.items()}
    for key, value in own.items():
        if _COUNT.match(key) and isinstance(value, float) and value.is_integer():
            own[key] = int(value)
    return own


def _portable(pattern: str) -> str:
    r"""The pattern without what JavaScript or Python takes and Rust does not, such as [\w-.], \Z, \0 and a{,3}."""

    def respelled(match: re.Match[str]) -> str:
        part = match[0]
        if re.fullmatch(r"\\.-", part):
            return part[:2] + r"\-"
        return _RESPELLED.get(part, part.replace("{,", "{0,"))

    return _PATTERN_PART.sub(respelled, pattern)
