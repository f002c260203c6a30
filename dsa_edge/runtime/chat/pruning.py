"""From a request's schemas to those that a grammar holds an answer to."""

import json
import re
from functools import lru_cache
from typing import Any

from dsa_edge.runtime.chat.closing import TooManyAlternativesError, closed
from dsa_edge.runtime.chat.schemas import UNENFORCEABLE, keywords, mapped, subschemas, with_references
from dsa_edge.runtime.chat.validation import MalformedSchemaError, check_patterns, normalized
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import json_rule, reason_of, schema_refusal
from dsa_edge.runtime.options import Function, Json

_COSTLY = re.compile(r"too (large|big|complex|many|deep)|limit|fuel", re.IGNORECASE)
_TOO_MANY = "it has too many alternatives"


def answer_schema(schema: Json) -> Json:
    """The schema of `response_format`, closed. Nothing checks such an answer later, so no keyword is dropped."""
    param = "response_format"
    try:
        whole = normalized(schema)
        if keyword := _first_unenforceable(whole, schema):
            raise schema_refusal(f"a grammar cannot express {keyword}", param)
        return closed(whole, is_call=False)
    except MalformedSchemaError as error:
        raise RequestError(
            f"The schema in {param} is malformed: {error}. Correct it.", param, "invalid_schema"
        ) from None
    except TooManyAlternativesError:
        raise schema_refusal(_TOO_MANY, param) from None


def tool_schemas(function: Function) -> tuple[Function, str]:
    """The function with its parameters closed, and their whole schema as JSON, against which each call is checked."""
    if function.parameters.get("type", "object") != "object":
        raise RequestError(f'The parameters of the tool {function.name} must have the type "object".', "tools")
    try:
        whole = normalized(function.parameters)
        check_patterns(whole)
        if function.strict and (keyword := _first_unenforceable(whole, function.parameters)):
            raise tool_refusal(function, f"the keyword {keyword}", "a grammar cannot express it")
        return function.model_copy(update={"parameters": closed(whole, is_call=True)}), json.dumps(whole)
    except MalformedSchemaError as error:
        message = f"The schema of the tool {function.name} is malformed: {error}. Correct it."
        raise RequestError(message, "tools", "invalid_schema") from None
    except TooManyAlternativesError:
        raise tool_refusal(function, "the keyword allOf", _TOO_MANY) from None


def tool_refusal(function: Function, what: str, reason: str) -> RequestError:
    fix = "Simplify it" if _COSTLY.search(reason) or not function.strict else "Remove it, or do not set strict"
    message = f"In the tool {function.name}, {what} cannot be enforced: {reason}. {fix}."
    return RequestError(message, "tools", "invalid_schema")


def enforceable(function: Function) -> Function:
    """The function without the keywords whose values llguidance refuses. For a strict tool, the first is an error."""
    root = function.parameters

    def fault(schema: Any) -> str:
        return _fault(json.dumps(with_references(schema, root, lambda _: {})))

    def pruned(schema: Any) -> Any:
        if not isinstance(schema, dict) or not fault(own := keywords(schema)):
            return schema
        if not fault(own := mapped(own, pruned)):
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
    """A oneOf is among them, unless llguidance takes its branches for disjoint."""
    keys = [key for part in subschemas(whole) for key in part]
    if keyword := next((key for key in keys if key in UNENFORCEABLE), None):
        return keyword
    # llguidance trusts a `discriminator`, which only the given schema has.
    overlaps = "oneOf" in keys and _fault(json.dumps(given)) and "oneOf" in _fault(json.dumps(whole))
    return "oneOf" if overlaps else None


@lru_cache(maxsize=64)
def _fault(schema: str) -> str:
    """Why llguidance refuses it, or nothing."""
    from llguidance import LLMatcher

    lark = f"start: {json_rule(json.loads(schema))}"
    return reason_of(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)))
