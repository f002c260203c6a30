"""JSON schemas as grammars, and the masks that hold an answer to one. llguidance does the parsing."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import Array
from dsa_edge.runtime.chat.schemas import violation
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.logits_processors import TokenConstraint

if TYPE_CHECKING:  # it is imported where it is used, since most answers have no grammar
    from llguidance import LLTokenizer

MAX_SCHEMA_BYTES = 32_000  # of all the schemas of a request

# Free whitespace would let a small model pad for ever. This also replaces a schema's own options.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DEAD_END = "no JSON text can satisfy it, as when a $ref leads only back to itself"
_SPECIAL_BYTE = "applying '\xff'"  # llguidance begins a special token's bytes with that one
_STOP_REASONS = {  # that llguidance gives by their names alone
    "NoExtension": _DEAD_END,
    "NoExtensionBias": _DEAD_END,
    "LexerTooComplex": "its patterns and numbers are too complex",
    "ParserTooComplex": "it has too many alternatives at one place",
}


class Grammar(NamedTuple):
    lark: str
    param: str  # the part of the request that it came from


def json_rule(schema: Mapping[str, Any], layout: Mapping[str, Any] | None = None) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': layout or _LAYOUT})}"


def check_schema_size(schemas: Sequence[Mapping[str, Any]], param: str) -> None:
    size = len(json.dumps(schemas, ensure_ascii=False, separators=(",", ":")).encode())
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(
            f"The schemas take {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Shorten them.", param
        )


class Vocabulary:
    """A bundle's tokens as bytes. Until it is used it is small, and can be pickled."""

    def __init__(self, bundle: Bundle) -> None:
        self.size = bundle.manifest.architecture.vocabulary
        self.stop_tokens = bundle.manifest.stop_tokens
        self._tokenizer = bundle.text.tokenizer

    @cached_property
    def inner(self) -> "LLTokenizer":
        """llguidance's tokenizer. It is made when first needed, since it takes a second and tens of megabytes."""
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer, self.size, self.stop_tokens or None)
        except ValueError as error:
            raise RequestError(
                f"Schemas, tools and logprobs need a tokenizer that llguidance reads: {error}."
            ) from error

    def bytes_of(self, token: int) -> bytes:
        return self.inner.decode_bytes([token])

    def literal(self, text: str) -> str:
        """Returns a rule for exactly this text, in which special tokens count as such."""
        rules = []
        for special, run in groupby(self.inner.tokenize_str(text, parse_special=True), self.inner.is_special_token):
            tokens = list(run)
            rules += [f"<[{token}]>" for token in tokens] if special else [json.dumps(self.inner.decode_str(tokens))]
        return " ".join(rules)


def schema_refusal(reason: str, param: str, code: str | None = "invalid_schema") -> RequestError:
    return RequestError(f"The schema in {param} cannot be enforced: {reason}. Simplify it.", param, code)


def reason_of(error: str) -> str:
    """Returns an error of llguidance's without the grammar that it quotes."""
    reason = (re.findall(r"^error: (.*)", error, re.MULTILINE) or [error.strip().partition("\n")[0]])[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?| in regex /.*", "", reason)[:300]
    if _SPECIAL_BYTE in error:
        return "one of its fixed texts spells a special token of the model's"
    if "regex parse error" in error:
        return f"a pattern does not parse ({reason})"
    return _STOP_REASONS.get(reason, reason)


def unpack_mask(bits: bytes, size: int) -> Array:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(bool)


class Matcher(TokenConstraint, Protocol):
    """An answer's grammar, and the check of what that cannot enforce."""

    def violation(self, schema: str, text: str) -> str:
        """Says how a JSON text breaks a schema, or nothing if it follows it."""

    def open(self, aborted: Callable[[], bool]) -> object:
        """Takes what it needs to run, as its request begins."""

    def close(self) -> None:
        """Gives that back."""


class GrammarMatcher:
    """One answer's way through a Lark grammar.

    A hostile grammar can hang or crash the process that holds this. The daemon keeps it in a worker.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: Grammar) -> None:
        from llguidance import LLMatcher, LLParserLimits

        lark, param = grammar
        if not vocabulary.stop_tokens:
            raise RequestError(f"{param} needs a model that has a stop token, and this one has none.", param)
        self._vocabulary = vocabulary
        self._param = param
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.inner, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        self._check()
        if warnings := self._matcher.get_grammar_warnings():  # of a part that it would not enforce
            raise self._refusal(warnings[0])
        self._start = self._matcher.deep_copy()
        self.first_bitmask = self.bitmask()

    def bitmask(self) -> bytes:
        """Returns a bit for each token that may come next."""
        bits = self._matcher.compute_bitmask()
        self._check()
        if not unpack_mask(bits, self._vocabulary.size).any():
            raise self._refusal(_DEAD_END)
        return bits

    def allowed(self) -> Array:
        return unpack_mask(self.bitmask(), self._vocabulary.size)

    def forced_tokens(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens[:FEW_ROWS]

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def take_text(self, text: str, markup: str = "") -> bool:
        inner = self._vocabulary.inner
        tokens = inner.tokenize_str(markup, parse_special=True) if markup else []
        tokens += inner.tokenize_str(text) if text else []
        self._matcher = self._start.deep_copy()  # its own reset keeps the latest mask, and may give that again
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def violation(self, schema: str, text: str) -> str:
        return violation(schema, text)

    def open(self, aborted: Callable[[], bool]) -> None: ...

    def close(self) -> None: ...

    def take_forced(self) -> None:
        """Passes the text that every answer must have from here, and checks that something can follow it."""
        forced = self._matcher.compute_ff_bytes()
        self._check()
        self._matcher.try_consume_tokens(self._vocabulary.inner.tokenize_bytes(forced) if forced else [])
        self.bitmask()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._refusal(self._matcher.get_error())

    def _refusal(self, error: str) -> RequestError:
        return schema_refusal(reason_of(error), self._param)
