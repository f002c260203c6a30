"""Tells calls from text while an answer is written.

The model writes freely until a tool's whole name has matched, so a grammar never turns text into a call. From there
the grammar holds it to that tool's schema, and lets go when the arguments end.
"""

import re
from collections.abc import Callable, Iterator
from typing import Protocol

from dsa_edge.runtime.chat.call_syntax import CallHead, Words
from dsa_edge.runtime.chat.markup import MARK, Cursor, IncompleteError, MismatchError
from dsa_edge.runtime.chat.tool_parser import ToolParser
from dsa_edge.runtime.options import Json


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
