"""From an answer's tokens to what its caller gets: reasoning, text up to a stop string, and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from dsa_edge.runtime.chat.markup import MARK, marked, marks_of, overlap, unmarked
from dsa_edge.runtime.chat.reasoning import ReasoningFormat, ReasoningScanner
from dsa_edge.runtime.chat.tool_parser import CallScanner, ToolParser
from dsa_edge.runtime.errors import InvalidCallError
from dsa_edge.runtime.grammar import Matcher
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import Json

Segment = Literal["reasoning", "answer", "call"]


class StopStrings:
    """Finds stop strings in a text. Each of the `special` tokens matches as that token, and spelled out too."""

    def __init__(self, stops: Sequence[str], special: Mapping[str, int]) -> None:
        self.marks = marks_of(special)
        self.tokens = {token for spelling, token in special.items() if spelling in stops}  # each a whole stop string
        self.found = False
        # Here such a token is one surrogate, so that no stop string matches a part of its spelling.
        longest_first = sorted(self.marks.values(), key=len, reverse=True)
        self._surrogates = {mark: chr(ord(MARK) + number) for number, mark in enumerate(longest_first, 1)}
        self._invisible = dict.fromkeys(map(ord, self._surrogates.values()))
        self._stops = {*stops, *(self._folded(marked(stop, special)) for stop in stops)}
        self._held = ""

    def read(self, text: str) -> str:
        """Returns the text that is now certain to come before any of them."""
        held = self._held + self._folded(text)
        starts = [held.index(stop) for stop in self._stops if stop in held]
        self.found = bool(starts)
        certain = min(starts, default=len(held) - max((overlap(held, stop) for stop in self._stops), default=0))
        self._held = "" if self.found else held[certain:]
        return held[:certain].translate(self._invisible)

    def finish(self) -> str:
        """Returns what was held back."""
        held = self._held
        self._held = ""
        return held.translate(self._invisible)

    def _folded(self, text: str) -> str:
        for mark, surrogate in self._surrogates.items():
            text = text.replace(mark, surrogate)
        return text


class OutputProcessor:
    """Parses an answer, and holds back text that may yet turn out to begin reasoning, a call or a stop string.

    It also tells `logits_processor` when its grammar holds: never inside reasoning, and not between calls.
    """

    def __init__(
        self,
        decode: Callable[[int], str],
        logits_processor: LogitsProcessor,
        stops: StopStrings,
        calls: ToolParser | None,
        matcher: Matcher | None,
        reasoning_format: ReasoningFormat | None,
        call_schemas: Mapping[str, str],
    ) -> None:
        """Unless `logits_processor` has it from the start, `matcher` holds only in a call that the model begins."""
        self._decode = decode
        self._logits_processor = logits_processor
        self._stops = stops
        self._guided = logits_processor.constraint is not None
        self._matcher = matcher
        self._call_schemas = call_schemas
        self._format = reasoning_format
        self._scanner = ReasoningScanner(reasoning_format) if reasoning_format else None
        self._calls = CallScanner(calls, self, self._guided) if calls else None
        self._marks = (
            dict(calls.syntax.marks if calls else ())
            | (reasoning_format.marks if reasoning_format else {})
            | stops.marks
        )
        self._unread = ""
        self._reasoning = ""
        self.stopped = False
        self.reasoning_tokens = 0
        self._tokens_read = 0
        self.tool_calls: list[Json] = []
        self._steer_reasoning()

    @property
    def segment(self) -> Segment:
        """The part of the answer that the next token belongs to."""
        if self._scanner and self._scanner.inside:
            return "reasoning"
        return "call" if self._calls and self._calls.in_call else "answer"

    def read(self, token: int) -> str:
        """Takes a token, and returns the text that is now certain."""
        self._tokens_read += 1
        if self.segment == "reasoning":
            self.reasoning_tokens += 1
        if token in self._stops.tokens and self._may_stop:  # as the model's own stop tokens do, in reasoning too
            text = self.finish()
            self.stopped = True
            return text
        self._unread += self._marks.get(token) or self._decode(token)
        if self._matcher and not self._logits_processor.constraint and getattr(self._decode, "pending", False):
            return ""  # a grammar cannot take over inside a character
        return self._scan(last=False)

    def finish(self) -> str:
        """Returns what was still held back."""
        text = "" if self.stopped else self._scan(last=True)
        return text + self._stops.finish()

    def take_reasoning(self) -> str:
        """Returns the reasoning that has become certain since this was last called."""
        reasoning = self._reasoning
        self._reasoning = ""
        return reasoning

    def hold(self, head: str, text: str) -> bool:
        self._logits_processor.constraint = self._matcher
        return self._matcher is None or self._matcher.take_text(text, head)

    def let_go(self) -> None:
        self._logits_processor.constraint = None

    def _scan(self, last: bool) -> str:
        text = self._after_reasoning(self._unread, last)
        self._unread = ""
        certain = ""
        found = self._calls.read(text, last) if self._calls else [text]
        for is_text, run in groupby(found, lambda one: isinstance(one, str)):
            pieces: list[Any] = list(run)
            if is_text:
                certain += self._before_stop("".join(pieces))  # joined, since a piece may end inside a special token
            else:
                self.tool_calls += map(self._checked, pieces)
            if self.stopped:
                break
        self.stopped = self.stopped or bool(self._calls and self._calls.ended and not last)
        return certain

    def _checked(self, call: Json) -> Json:
        """Returns the call if it follows its tool's whole schema, of which the grammar may have held only a part."""
        assert self._matcher
        function = call["function"]
        name = function["name"]
        if reason := self._matcher.violation(self._call_schemas[name], function["arguments"]):
            message = f"The model's call of {name} was withheld, since {reason}. Ask again, or reword the request."
            raise InvalidCallError(message, "tools", "invalid_tool_call")
        return call

    def _after_reasoning(self, text: str, last: bool) -> str:
        if not (self._scanner and self._format):
            return text
        was_closed = self._scanner.closed
        reasoning, text = self._scanner.read(text, last)
        self._reasoning += unmarked(reasoning, self._marks.values())
        self._steer_reasoning()
        resumes = self._guided and self._scanner.closed and not was_closed
        # The token that closed the reasoning was free, so what else it wrote may not fit the grammar.
        if resumes and (MARK in text or not self.hold(self._format.opening, text)):
            text = ""
            self.hold(self._format.opening, text)
        return text

    def _steer_reasoning(self) -> None:
        reasoning_format = self._format
        logits_processor = self._logits_processor
        logits_processor.in_place_of_stop = None
        if not (reasoning_format and self._scanner and self._scanner.inside):
            logits_processor.forced.clear()
            return
        self.let_go()
        if self._guided:  # an answer that ended here would not follow its grammar
            logits_processor.in_place_of_stop = logits_processor.own_stops, reasoning_format.closing_tokens
        if (
            reasoning_format.budget is not None
            and self.reasoning_tokens >= reasoning_format.budget
            and not logits_processor.forced
        ):
            logits_processor.forced.extend(reasoning_format.closing_tokens)

    @property
    def _may_stop(self) -> bool:
        return self._tokens_read > self._logits_processor.min_tokens

    def _before_stop(self, text: str) -> str:
        if not self._may_stop:
            return unmarked(text, self._marks.values())
        certain = self._stops.read(unmarked(text, set(self._marks.values()).difference(self._stops.marks.values())))
        self.stopped = self._stops.found
        return certain
