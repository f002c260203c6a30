"""Requests that would cost a naive server minutes, gigabytes or its life."""

import random

import tokenizers


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def as_tool(schema, choice="required"):
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    parameters = {"type": "object", "properties": {"x": inner}, "required": ["x"], "$defs": schema.get("$defs", {})}
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}], "tool_choice": choice}


def chain(definitions, depth):
    def nested(number):
        schema = {"$ref": f"#/$defs/d{number + 1}"} if number + 1 < definitions else {}
        for _ in range(depth):
            schema = {"items": schema}
        return schema

    return {"$defs": {f"d{number}": nested(number) for number in range(definitions)}, "$ref": "#/$defs/d0"}


def multiples(*factors):
    return {"type": "integer", "allOf": [{"multipleOf": factor} for factor in factors]}


def pattern(text):
    return {"type": "string", "pattern": text}


def many_patterns(count):
    return {"type": "object", "patternProperties": {f"^{number}$": {} for number in range(count)}}


PRIMES = 65521, 65519, 65497
SCHEMAS = {
    "A chain of 50 $defs, each 40 deep": chain(50, 40),
    "Three large multiples": multiples(*PRIMES),
    "2,000 patternProperties": many_patterns(2000),
    "a? 15,000 times": pattern("a?" * 15_000),
    "Three nested repeats of 1,000": pattern("^((a{1000}){1000}){1000}$"),
    "A $ref to itself": {"$ref": "#"},
}
LATE = pattern("^[xy]{6}((a{1000}){1000}){1000}$")  # cheap to build, and past six characters impossible to step
BODIES = {
    "85,000 bad logit_bias entries": {"logit_bias": {f"x{number:x}": 0 for number in range(85_000)}},
    "105,000 unknown keys": {f"{number:x}": 0 for number in range(105_000)},
    "A prompt of 600,000 digits": {"messages": [{"role": "user", "content": "1234567890" * 60_000}]},
}


def token_sequences(inner: tokenizers.Tokenizer, count, seed=0):
    """Half are any tokens at all, with lone bytes as common as the rest. Half spell valid text, in any script."""
    draw, vocabulary = random.Random(seed), inner.get_vocab()
    small = sorted(number for piece, number in vocabulary.items() if len(piece) == 1 or piece.startswith("<0x"))[:600]
    special = sorted(inner.get_added_tokens_decoder())
    letters = "ab  \n\té世界👍▁\ufffd\u0301ꙮ𝄞"
    for number in range(count):
        if number % 2:
            pools = [small, small, range(len(vocabulary) + 2), special or small]
            yield [draw.choice(draw.choice(pools)) for _ in range(draw.randint(1, 12))], False
        else:
            text = "".join(draw.choice([*letters, chr(draw.randrange(0xD800))]) for _ in range(draw.randint(1, 10)))
            yield inner.encode(text).ids, True
