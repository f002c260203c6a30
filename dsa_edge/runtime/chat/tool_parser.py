"""The tool calls that one answer may make: their grammar, and telling them from its text."""

import re
import secrets
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from typing import Protocol

from dsa_edge.runtime.chat.call_format import PROBE_ID, SPARE_BRACE, CallHead, CallSyntax, ToolCallFormat, Words
from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted
from dsa_edge.runtime.chat.literal_arguments import PythonArguments, PythonReader, QuotedArguments, QuotedReader
from dsa_edge.runtime.chat.markup import ANY_ID, MARK, Cursor, IncompleteError, MismatchError, marked
from dsa_edge.runtime.chat.pruning import enforceable
from dsa_edge.runtime.chat.xml_arguments import read_xml_arguments, xml_arguments_rule
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_CALLS = 8  # in one answer


class ToolParser:
    def __init__(
        self,
        form: ToolCallFormat,
        functions: Sequence[Function],
        several: bool,
        tokenizer: Tokenizer,
        forbidden: bool = False,
    ) -> None:
        """With `forbidden`, calls are recognised only so that the answer can end where one begins."""
        self._form = form
        self.syntax = CallSyntax.of(form, tokenizer)
        self.functions = {function.name: function for function in functions}
        self.most = MAX_CALLS if several else 1
        if forbidden:
            self.most = 0

    def rules(self, vocabulary: Vocabulary, guided: bool = True) -> str:
        """Writes Lark whose rule `calls` is one call up to the end of its arguments, and then any text.

        `guided` says that the grammar holds from the answer's start.
        """
        syntax = self.syntax
        if syntax.pythonic:
            return self._pythonic_rules(vocabulary, guided)
        rules = Rules()

        def words(some: Words) -> str:
            spelled = (
                "/[A-Za-z0-9_-]{1,32}/" if word == ANY_ID else vocabulary.literal(word.replace(MARK, ""))
                for word in some
            )
            return " WS? ".join(spelled)

        def key(keys: Words) -> str:
            return rules.define(" | ".join(quoted(quoted(key)) for key in dict.fromkeys(keys)), "T")

        def call(function: Function) -> str:
            values = self._arguments_rule(rules, function, vocabulary)
            if not syntax.name_keys:
                return f"{quoted(function.name)} WS? {words(syntax.middle)} {'' if self._form.xml else 'WS?'} {values}"
            name = f"{key(syntax.name_keys)} COLON {quoted(quoted(function.name))}"
            arguments = f"{key(syntax.argument_keys)} COLON {values}"
            return f"{name} COMMA {arguments} | {arguments} COMMA {name}"

        choices = " | ".join(map(call, self.functions.values()))
        openings = " | ".join(f"{words(opening)} WS?" for opening in syntax.openings if opening)
        optional = "?" if syntax.bare else ""
        opening = f"({openings}){optional}" if openings else ""
        envelope = r'("[" WS?)? OPEN ("\"type\"" COLON "\"function\"" COMMA)?' if syntax.name_keys else ""
        return rules.lark(f"{opening} {envelope} ({choices}) /(?s:.+)/?")

    def _pythonic_rules(self, vocabulary: Vocabulary, guided: bool) -> str:
        """Writes a grammar that holds from a call's opening. Unless `guided`, text that names no tool may follow."""
        rules = Rules()
        choices = []
        for name, function in self.functions.items():
            head = rules.define(f'WS? ("[" WS?)? {quoted(name)} " "? "(" WS?', "T")
            choices.append(f"{head} {PythonArguments(rules, function).arguments()} /(?s:.+)/?")
        if not guided:
            names = " | ".join(map(quoted, self.functions))
            any_call = rf"/[\s\x1c-\x1f\[]*/ ({names}) /[\s\x1c-\x1f]*(\((?s:.*))?/"
            choices.append(rules.define(f"/(?s:.+)/ & ~({any_call})", "T") + "?")
        return rules.lark(f"{vocabulary.literal(self.syntax.spelled_opening)} {rules.either(choices)}")

    def keeping(self, functions: Sequence[Function]) -> "ToolParser":
        kept = copy(self)
        kept.functions = {function.name: function for function in functions}
        return kept

    def relaxed(self) -> "ToolParser":
        """Drops the keywords that cannot be enforced. It raises if a strict tool has one."""
        return self.keeping(list(map(enforceable, self.functions.values())))

    def read(self, head: CallHead, cursor: Cursor) -> Json:
        """Reads a call, once the cursor's text holds the whole of its arguments."""
        arguments = head.arguments or self._read_arguments(self.functions[head.name], cursor)
        # Mistral's template takes back ids of nine letters and digits only.
        identifier = secrets.token_hex(len(PROBE_ID))[: len(PROBE_ID)]
        return {"id": identifier, "type": "function", "function": {"name": head.name, "arguments": arguments}}

    def _arguments_rule(self, rules: Rules, function: Function, vocabulary: Vocabulary) -> str:
        form = self._form
        if form.xml:
            return xml_arguments_rule(rules, function, form.xml, form.first_closer, vocabulary)
        if form.quote:
            return QuotedArguments(rules, function, vocabulary, form.quote).arguments()
        return JsonArguments(rules, function).arguments()

    def _read_arguments(self, function: Function, cursor: Cursor) -> str:
        form = self._form
        if form.xml:
            return read_xml_arguments(cursor, function, form.xml, form.first_closer, self.syntax.special)
        if form.quote:
            return QuotedReader(cursor, marked(form.quote, self.syntax.special)).read()
        if form.pythonic:
            return PythonReader(cursor).read()
        if self.syntax.name_keys:
            cursor.need(":")
        return cursor.json_text()


class Guide(Protocol):
    def hold(self, head: str, text: str) -> bool:
        """Holds the model to the grammar after our `head` and its own `text`, if the grammar can begin so."""

    def let_go(self) -> None: ...


class CallScanner:
    """Tells calls from text while an answer is written.

    The model writes freely until a tool's whole name has matched, so a grammar never turns text into a call. From there
    the grammar holds it to that tool's schema, and lets go when the arguments end. With `guided`, a grammar holds from
    the answer's start, so the answer is calls or else text.
    """

    def __init__(self, parser: ToolParser, guide: Guide, guided: bool) -> None:
        self._parser = parser
        self._syntax = parser.syntax
        self._guide = guide
        self._guided = guided
        starts = "".join(re.escape(opening[0][0]) for opening in self._syntax.openings if opening)
        self._text_run = re.compile(rf"\s*\S[^{starts}]*" if starts else r".*", re.DOTALL)
        self._held = ""
        self._started = False  # the answer has text
        self._call: tuple[CallHead, int] | None = None  # that is being written, and where its arguments begin
        self._depth = 0
        self._after_call = False
        self._closed = False  # the list of calls
        self._made = 0
        self.ended = False
        self._held_from: Words | None = None  # the opening after which the grammar already holds

    @property
    def in_call(self) -> bool:
        """Whether the answer is in a call, or in what may turn out to be one."""
        return self._after_call or bool(self._held.strip()) or (self._guided and not self._started)

    def read(self, text: str, last: bool = False) -> Iterator[str | Json]:
        """Yields the text and the calls that are now certain."""
        self._held += text
        while self._held and not self.ended:
            try:
                if self._depth:
                    self._envelope()
                    continue
                found = self._arguments(last) if self._call else self._next(last)
                if found:
                    yield found
            except IncompleteError:
                return

    def _next(self, last: bool) -> str | None:
        """Takes the head of a call, the markup that closes one, or text."""
        attempts = [partial(self._open, opening) for opening in self._openings()]
        if self._after_call:
            attempts += [partial(self._close, word) for word in self._syntax.closers]
        unsure = False
        for attempt in attempts:
            try:
                return attempt(Cursor(self._held))
            except IncompleteError:
                unsure = True
            except MismatchError:
                pass
        if (unsure and not last) or (self._made and not self._held.strip()):
            raise IncompleteError
        if self._after_call and (self._guided or (unsure and last)):
            self.ended = True
            return None
        run = self._text_run.match(self._held)
        return self._text(len(run[0].rstrip() or run[0]) if run else len(self._held))

    def _openings(self) -> list[Words]:
        syntax = self._syntax
        if self._after_call:
            joints = [syntax.joint] if syntax.joint else []
            if syntax.listed and not self._closed:
                joints += [(), (",",), (";",)]
            return syntax.openings + joints
        if self._started or self._made:
            return [] if self._guided else [opening for opening in syntax.openings if opening]
        return syntax.openings

    def _open(self, opening: Words, cursor: Cursor) -> None:
        cursor.need(*opening)
        if not self._parser.most:
            if not opening:  # only its head tells a bare call from text
                self._syntax.head(cursor, self._parser.functions)
            self.ended = True
            return
        head = self._head(opening, cursor)
        markup = self._syntax.spelled_head(head.name)
        written = self._held[cursor.at :] if head.arguments is None else f":{head.arguments}"
        if MARK in written:  # the token that showed the name to be whole has begun the arguments
            markup += written.replace(MARK, "")
            written = ""
        if self._held_from is None and not self._hold(markup, written):
            raise MismatchError
        self._held_from = None
        self._call = head, cursor.at

    def _hold(self, markup: str, written: str) -> bool:
        holds = self._guide.hold(markup, written)
        if not holds:
            self._guide.let_go()
        return holds

    def _head(self, opening: Words, cursor: Cursor) -> CallHead:
        """Reads a call's head. In a Pythonic one, the grammar takes hold before the name is whole.

        The token that ends such a name also begins the first key, as in "(city", so it must already be masked.
        """
        written = self._held[cursor.at :]
        try:
            return self._syntax.head(cursor, self._parser.functions)
        except IncompleteError:
            is_due = self._syntax.pythonic and opening and self._held_from is None
            if is_due and self._hold(self._syntax.spelled_opening, written):
                self._held_from = opening
            raise
        except MismatchError:
            if self._held_from == opening:
                self._held_from = None
                self._guide.let_go()
            raise

    def _close(self, word: str, cursor: Cursor) -> None:
        if self._syntax.pythonic:
            cursor.takes(",")
        cursor.need(word)
        self._held = self._held[cursor.at :]
        if word != SPARE_BRACE:
            self._closed = word != "]" or self._syntax.bare
        self.ended = word in self._syntax.handover

    def _arguments(self, last: bool) -> str | Json:
        """Takes a call's arguments. A call that the answer's end cuts short comes back as text."""
        assert self._call
        head, start = self._call
        cursor = Cursor(self._held, start)
        try:
            call = self._parser.read(head, cursor)
        except (IncompleteError, MismatchError):
            if not last:
                raise IncompleteError from None
            self._call = None
            return self._text(len(self._held))
        self._guide.let_go()
        self._held = self._held[cursor.at :]
        self._call = None
        self._depth = head.depth
        self._made += 1
        self._after_call = True
        self._closed = False
        self.ended = self._made == self._parser.most
        return call

    def _envelope(self) -> None:
        """Takes a key that follows the arguments, such as an id, or the brace that closes the call."""
        cursor = Cursor(self._held)
        try:
            if cursor.takes("}"):
                self._depth -= 1
            else:
                cursor.need(",")
                if not cursor.sees('"'):
                    raise MismatchError
                cursor.json()
                cursor.need(":")
                cursor.json()
                cursor.sees(",")  # a number is whole only once something follows it
            self._held = self._held[cursor.at :]
        except MismatchError:
            self._depth = 0

    def _text(self, length: int) -> str:
        text = self._held[:length]
        self._held = self._held[length:]
        begins = self._made and not self._started
        self._started = self._started or bool(text.strip())
        self._after_call = False
        return text.lstrip() if begins else text
