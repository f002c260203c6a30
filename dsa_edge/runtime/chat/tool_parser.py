"""The calls that one answer may make: their grammar, and reading one."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Protocol

from dsa_edge.runtime.chat.call_format import PROBE_ID, CallHead, CallSyntax, ToolCallFormat, Words
from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted
from dsa_edge.runtime.chat.literal_arguments import QuotedArguments, QuotedReader
from dsa_edge.runtime.chat.markup import ANY_ID, MARK, Cursor, IncompleteError, MismatchError, marked
from dsa_edge.runtime.chat.pruning import enforceable
from dsa_edge.runtime.chat.python_arguments import PythonArguments, PythonReader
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
        self.most = 0 if forbidden else MAX_CALLS if several else 1

    def rules(self, vocabulary: Vocabulary, guided: bool = True) -> str:
        """Lark, whose rule `calls` is one call up to the end of its arguments, and then any text.

        `guided` says that the grammar holds from the answer's start.
        """
        if self.syntax.pythonic:
            return self._pythonic_rules(vocabulary, guided)
        syntax, rules = self.syntax, Rules()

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
        opening = f"({openings}){'?' * syntax.bare}" if openings else ""
        envelope = r'("[" WS?)? OPEN ("\"type\"" COLON "\"function\"" COMMA)?' if syntax.name_keys else ""
        return "\n".join([f"calls: {opening} {envelope} ({choices}) /(?s:.+)/?", *filter(None, rules.lines)])

    def _pythonic_rules(self, vocabulary: Vocabulary, guided: bool) -> str:
        """This grammar holds from a call's opening. Unless `guided`, it lets any text follow that names no tool."""
        rules = Rules()
        choices = []
        for name, function in self.functions.items():
            head = rules.define(f'WS? ("[" WS?)? {quoted(name)} " "? "(" WS?', "T")
            choices.append(f"{head} {PythonArguments(rules, function).arguments()} /(?s:.+)/?")
        if not guided:
            names = " | ".join(map(quoted, self.functions))
            any_call = rf"/[\s\x1c-\x1f\[]*/ ({names}) /[\s\x1c-\x1f]*(\((?s:.*))?/"
            choices.append(rules.define(f"/(?s:.+)/ & ~({any_call})", "T") + "?")
        opening = vocabulary.literal(self.syntax.spelled_opening)
        return "\n".join([f"calls: {opening} ({' | '.join(choices)})", *filter(None, rules.lines)])

    def keeping(self, functions: Sequence[Function]) -> "ToolParser":
        kept = copy(self)
        kept.functions = {function.name: function for function in functions}
        return kept

    def relaxed(self) -> "ToolParser":
        """Without the keywords that cannot be enforced. It raises if a strict tool has one."""
        return self.keeping(list(map(enforceable, self.functions.values())))

    def read(self, head: CallHead, cursor: Cursor) -> Json:
        """The call, once the cursor's text holds the whole of its arguments."""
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
    """With `guided`, a grammar holds from the answer's start, so the answer is calls or else text, and not both."""

    def __init__(self, parser: ToolParser, guide: Guide, guided: bool) -> None:
        self._parser, self._syntax, self._guide, self._guided = parser, parser.syntax, guide, guided
        starts = "".join(re.escape(opening[0][0]) for opening in self._syntax.openings if opening)
        self._text_run = re.compile(rf"\s*\S[^{starts}]*" if starts else r".*", re.DOTALL)
        self._held, self._started = "", False
        self._call: tuple[CallHead, int] | None = None  # that is being written, and where its arguments begin
        self._depth, self._after_call, self._closed = 0, False, False
        self._made, self.ended = 0, False
        self._held_from: Words | None = None  # the opening after which the grammar already holds

    @property
    def in_call(self) -> bool:
        """Or in what may turn out to be one."""
        return self._after_call or bool(self._held.strip()) or (self._guided and not self._started)

    def read(self, text: str, last: bool = False) -> Iterator[str | Json]:
        """The text and the calls that are now certain, in their order."""
        self._held += text
        while self._held and not self.ended:
            try:
                if self._depth:
                    self._envelope()
                elif found := self._arguments(last) if self._call else self._next(last):
                    yield found
            except IncompleteError:
                return

    def _next(self, last: bool) -> str | None:
        """Takes the head of a call, the markup that closes one, or text."""
        attempts: list[Callable[[Cursor], None]] = [self._opener(opening) for opening in self._openings()]
        unsure = False
        for attempt in attempts + [self._closer(word) for word in self._syntax.closers if self._after_call]:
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
        syntax, first = self._syntax, not (self._started or self._made)
        found = [opening for opening in syntax.openings if first or self._after_call or (opening and not self._guided)]
        if self._after_call:
            found += [syntax.joint] if syntax.joint else []
            found += [(), (",",), (";",)] if syntax.listed and not self._closed else []
        return found

    def _opener(self, opening: Words) -> Callable[[Cursor], None]:
        def attempt(cursor: Cursor) -> None:
            cursor.need(*opening)
            head = None if opening and not self._parser.most else self._head(opening, cursor)
            if head is None or not self._parser.most:
                self.ended = True
                return
            markup = self._syntax.spelled_head(head.name)
            written = self._held[cursor.at :] if head.arguments is None else f":{head.arguments}"
            if MARK in written:  # the token that showed the name to be whole has begun the arguments
                markup += written.replace(MARK, "")
                written = ""
            if self._held_from is None and not self._guide.hold(markup, written):
                self._guide.let_go()
                raise MismatchError
            self._held_from = None
            self._call = head, cursor.at

        return attempt

    def _head(self, opening: Words, cursor: Cursor) -> CallHead:
        """Reads a call's head. In a Pythonic one, the grammar takes hold before the name is whole.

        The token that ends such a name also begins the first key, as in "(city", so it must already be masked.
        """
        written = self._held[cursor.at :]
        try:
            return self._syntax.head(cursor, self._parser.functions)
        except IncompleteError:
            if self._syntax.pythonic and opening and self._held_from is None:
                if self._guide.hold(self._syntax.spelled_opening, written):
                    self._held_from = opening
                else:
                    self._guide.let_go()
            raise
        except MismatchError:
            if self._held_from == opening:
                self._held_from = None
                self._guide.let_go()
            raise

    def _closer(self, word: str) -> Callable[[Cursor], None]:
        def attempt(cursor: Cursor) -> None:
            if self._syntax.pythonic:
                cursor.takes(",")
            cursor.need(word)
            self._held, self._closed = self._held[cursor.at :], word != "]" or self._syntax.bare
            self.ended = word in self._syntax.handover

        return attempt

    def _arguments(self, last: bool) -> str | Json:
        """A call that the answer's end cuts short comes back as text."""
        assert self._call
        head, cursor = self._call[0], Cursor(self._held, self._call[1])
        try:
            call = self._parser.read(head, cursor)
        except (IncompleteError, MismatchError):
            if not last:
                raise IncompleteError from None
            self._call = None
            return self._text(len(self._held))
        self._guide.let_go()
        self._held, self._call, self._depth = self._held[cursor.at :], None, head.depth
        self._made, self._after_call, self._closed = self._made + 1, True, False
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
        text, self._held = self._held[:length], self._held[length:]
        begins = self._made and not self._started
        self._started, self._after_call = self._started or bool(text.strip()), False
        return text.lstrip() if begins else text
