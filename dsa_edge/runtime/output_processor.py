"""From an answer's tokens to what its caller gets: a thought, text up to a stop string, and tool calls."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from dsa_edge.runtime.chat.call_scanner import CallScanner
from dsa_edge.runtime.chat.markup import MARK, overlap, unmarked
from dsa_edge.runtime.chat.thinking import Thinking, ThoughtScanner
from dsa_edge.runtime.chat.tool_parser import ToolParser
from dsa_edge.runtime.logits_processors import LogitsProcessor, TokenConstraint
from dsa_edge.runtime.options import Json

Segment = Literal["thought", "answer", "call"]


class OutputProcessor:
    """Text that may yet turn out to begin a thought, a call or a stop string is held back.

    It also tells `chooser` when its grammar holds: never inside a thought, and not between calls.
    """

    def __init__(
        self,
        decode: Callable[[int], str],
        chooser: LogitsProcessor,
        stops: Sequence[str],
        calls: ToolParser | None = None,
        after_trigger: TokenConstraint | None = None,
        thinking: Thinking | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        """`after_trigger` is the grammar of a call that an unconstrained answer begins."""
        self._decode, self._chooser, self._stops = decode, chooser, stops
        self._guided, self._matcher = chooser.constraint is not None, chooser.constraint or after_trigger
        self._thinking, self._stop_tokens = thinking, stop_tokens
        self._thought = ThoughtScanner(thinking) if thinking else None
        self._calls = CallScanner(calls, self, self._guided) if calls else None
        self._marks = dict(calls.syntax.marks if calls else ()) | (thinking.marks if thinking else {})
        self._held, self._unread, self._reasoning = "", "", ""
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
        self._unread += self._marks.get(token) or self._decode(token)
        if self._matcher and not self._chooser.constraint and getattr(self._decode, "pending", False):
            return ""  # a grammar cannot take over inside a character
        return self._scan(last=False)

    def finish(self) -> str:
        """What was still held."""
        text = "" if self.stopped else self._scan(last=True)
        text, self._held = text + self._held, ""
        return text

    def take_reasoning(self) -> str:
        """The thought's text that has become certain since this was last called."""
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def hold(self, head: str, text: str) -> bool:
        self._chooser.constraint = self._matcher
        return self._matcher is None or self._matcher.take_text(text, head)

    def let_go(self) -> None:
        self._chooser.constraint = None

    def _scan(self, last: bool) -> str:
        text, self._unread, certain = self._after_thought(self._unread, last), "", ""
        for found in self._calls.read(text, last) if self._calls else [text]:
            if isinstance(found, str):
                certain += self._before_stop(unmarked(found, self._marks.values()))
            else:
                self.tool_calls.append(found)
            if self.stopped:
                break
        self.stopped = self.stopped or bool(self._calls and self._calls.ended and not last)
        return certain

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
        thinking, chooser = self._thinking, self._chooser
        chooser.in_place_of_stop = None
        if not (thinking and self._thought and self._thought.inside):
            chooser.forced.clear()
            return
        self.let_go()
        if self._guided:  # an answer that ended here would not follow its grammar
            chooser.in_place_of_stop = self._stop_tokens, thinking.closing_tokens
        if thinking.budget is not None and self.reasoning_tokens >= thinking.budget and not chooser.forced:
            chooser.forced.extend(thinking.closing_tokens)

    def _before_stop(self, text: str) -> str:
        if self._tokens_read <= self._chooser.min_tokens:
            return text
        held = self._held + text
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self.stopped, self._held = True, ""
            return held[: min(found)]
        certain = len(held) - max((overlap(held, stop) for stop in self._stops), default=0)
        self._held = held[certain:]
        return held[:certain]
