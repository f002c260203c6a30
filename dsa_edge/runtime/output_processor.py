"""From an answer's tokens to what its caller gets: a thought, text up to a stop string, and tool calls."""

from collections.abc import Callable, Collection, Mapping
from itertools import groupby
from typing import Any, Literal

from dsa_edge.runtime.chat.markup import MARK, unmarked
from dsa_edge.runtime.chat.reasoning import ReasoningFormat, ReasoningScanner
from dsa_edge.runtime.chat.tool_parser import CallScanner, ToolParser
from dsa_edge.runtime.errors import InvalidCallError
from dsa_edge.runtime.grammar import Matcher
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.stop_strings import StopStrings

Segment = Literal["thought", "answer", "call"]


class OutputProcessor:
    """Text that may yet turn out to begin a thought, a call or a stop string is held back.

    It also tells `logits_processor` when its grammar holds: never inside a thought, and not between calls.
    """

    def __init__(
        self,
        decode: Callable[[int], str],
        logits_processor: LogitsProcessor,
        stops: StopStrings,
        calls: ToolParser | None = None,
        matcher: Matcher | None = None,
        thinking: ReasoningFormat | None = None,
        stop_tokens: Collection[int] = (),
        call_schemas: Mapping[str, str] | None = None,
    ) -> None:
        """Unless `logits_processor` has it from the start, `matcher` holds only in a call that the model begins."""
        self._decode, self._logits_processor, self._stops = decode, logits_processor, stops
        self._guided = logits_processor.constraint is not None
        self._matcher = matcher
        self._call_schemas = call_schemas or {}
        self._thinking, self._stop_tokens = thinking, stop_tokens
        self._thought = ReasoningScanner(thinking) if thinking else None
        self._calls = CallScanner(calls, self, self._guided) if calls else None
        self._marks = dict(calls.syntax.marks if calls else ()) | (thinking.marks if thinking else {}) | stops.marks
        self._unread = ""
        self._reasoning = ""
        self.stopped, self.reasoning_tokens = False, 0
        self._tokens_read = 0
        self.tool_calls: list[Json] = []
        self._steer_thought()

    @property
    def segment(self) -> Segment:
        """That the next token belongs to."""
        if self._thought and self._thought.inside:
            return "thought"
        return "call" if self._calls and self._calls.in_call else "answer"

    def read(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens_read += 1
        self.reasoning_tokens += self.segment == "thought"
        if token in self._stops.tokens and self._may_stop:  # as the model's own stop tokens do, in a thought too
            text = self.finish()
            self.stopped = True
            return text
        self._unread += self._marks.get(token) or self._decode(token)
        if self._matcher and not self._logits_processor.constraint and getattr(self._decode, "pending", False):
            return ""  # a grammar cannot take over inside a character
        return self._scan(last=False)

    def finish(self) -> str:
        """What was still held."""
        text = "" if self.stopped else self._scan(last=True)
        return text + self._stops.finish()

    def take_reasoning(self) -> str:
        """The thought's text that has become certain since this was last called."""
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def hold(self, head: str, text: str) -> bool:
        self._logits_processor.constraint = self._matcher
        return self._matcher is None or self._matcher.take_text(text, head)

    def let_go(self) -> None:
        self._logits_processor.constraint = None

    def _scan(self, last: bool) -> str:
        text = self._after_thought(self._unread, last)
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
        """The call, if it follows its tool's whole schema, of which the grammar may have held only a part."""
        assert self._matcher
        function = call["function"]
        name = function["name"]
        if reason := self._matcher.violation(self._call_schemas[name], function["arguments"]):
            message = f"The model's call of {name} was withheld, since {reason}. Ask again, or reword the request."
            raise InvalidCallError(message, "tools", "invalid_tool_call")
        return call

    def _after_thought(self, text: str, last: bool) -> str:
        if not (self._thought and self._thinking):
            return text
        was_closed = self._thought.closed
        reasoning, text = self._thought.read(text, last)
        self._reasoning += unmarked(reasoning, self._marks.values())
        self._steer_thought()
        resumes = self._guided and self._thought.closed and not was_closed
        # The token that closed the thought was free, so what else it wrote may not fit the grammar.
        if resumes and (MARK in text or not self.hold(self._thinking.opening, text)):
            self.hold(self._thinking.opening, text := "")
        return text

    def _steer_thought(self) -> None:
        thinking, logits_processor = self._thinking, self._logits_processor
        logits_processor.in_place_of_stop = None
        if not (thinking and self._thought and self._thought.inside):
            logits_processor.forced.clear()
            return
        self.let_go()
        if self._guided:  # an answer that ended here would not follow its grammar
            logits_processor.in_place_of_stop = self._stop_tokens, thinking.closing_tokens
        if thinking.budget is not None and self.reasoning_tokens >= thinking.budget and not logits_processor.forced:
            logits_processor.forced.extend(thinking.closing_tokens)

    @property
    def _may_stop(self) -> bool:
        return self._tokens_read > self._logits_processor.min_tokens

    def _before_stop(self, text: str) -> str:
        if not self._may_stop:
            return unmarked(text, self._marks.values())
        certain = self._stops.read(unmarked(text, set(self._marks.values()).difference(self._stops.marks.values())))
        self.stopped = self._stops.found
        return certain
