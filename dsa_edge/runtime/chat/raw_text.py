"""The grammar of a string that is written as it is, with no JSON escapes, up to a closing tag."""

import re

from dsa_edge.runtime.chat.json_arguments import JsonArguments, quoted
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Json

_TEXT = r"/(?s:.*)/"


def raw_text_rule(values: JsonArguments, vocabulary: Vocabulary, schema: Json, end: str, padded: bool = False) -> str:
    """Lark for a string and then `end`. With `padded`, a line break on either side of it is no part of it."""
    if "const" in schema:
        text = quoted(schema["const"]) if schema["const"] else "/(?:)/"
    else:
        pattern = whole_pattern(schema.get("pattern"))
        values.check_enforced(schema, {"type", "minLength", "maxLength", *(["pattern"] if pattern else [])})
        limits = [pattern] if pattern else []
        if schema.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if limits and padded:
            limits += [rf'~("\n" {_TEXT})', rf'~({_TEXT} "\n")']
        text = " & ".join([_TEXT, f"~({_TEXT} {quoted(end)} {_TEXT})", *limits])
    text = rf'"\n"? ({text}) "\n"?' if padded else f"({text})"
    if "<[" in (closing := vocabulary.literal(end)):  # a special token, which no terminal may hold
        return f"{values.rules.define(text, 'T')} {closing}"
    return values.rules.define(f"{text} {closing}", "T")  # as two, a lexer could not tell where free text ends


def whole_pattern(pattern: str | None) -> str | None:
    """A Lark expression for the texts that hold a match. It cannot have an anchor in its midst."""
    if pattern is None or not (parts := re.fullmatch(r"(\^?)(.*?)((?<!\\)\$)?", pattern)):
        return None
    if re.search(r"(?<![\\\[])\^|(?<!\\)\$", parts[2]):
        return None
    body = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], parts[2])
    return f"({'' if parts[1] else _TEXT} /(?:{body})/ {'' if parts[3] else _TEXT})"
