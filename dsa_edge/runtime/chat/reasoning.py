"""Reasoning: the text between two tags at the start of an answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from dsa_edge.runtime.chat.markup import marked, marks_of, overlap
from dsa_edge.runtime.tokenizer import Tokenizer

_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thought>", "</thought>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<start_working_out>", "<end_working_out>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
)
# Some models put these around what follows the reasoning.
_ANSWER_TAGS = (
    ("<response>", "</response>"),
    ("<answer>", "</answer>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<SOLUTION>", "</SOLUTION>"),
)
_PROMPT_END = 32  # tokens, which are enough for a tag of single bytes and some whitespace


@dataclass(frozen=True)
class ReasoningFormat:
    """How one answer may reason."""

    opening: str
    closing: str
    marks: dict[int, str]  # for the special tokens in the tags
    closing_tokens: Sequence[int]
    opened: bool  # by the prompt
    expected: bool  # the model is known to think, so a grammar must leave it room to
    budget: int | None  # of tokens, after which the reasoning is closed for it
    answer_tags: tuple[str, str] | None = None
    continued: bool = False  # the prompt holds a part of the reasoning's text

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: Sequence[int], budget: int | None, continues: bool) -> "ReasoningFormat":
        """Finds a model's tags. With `continues`, the prompt ends in the model's message, perhaps in its reasoning."""
        known = [tags for tags in _TAGS if any(map(tokenizer.template_mentions, tags))]
        known += [tags for tags in _TAGS if tokenizer.has_token(tags[1])]
        opening, closing = (known or _TAGS)[0]
        end = tokenizer.spell(prompt[-_PROMPT_END:]).rstrip()
        opened = bool(known) and end.endswith(opening)
        continued = continues and not opened and _ends_in_reasoning(tokenizer, prompt, opening, closing)
        expected = opened or continued or (bool(known) and budget != 0 and not end.endswith(closing))
        answer_tags = next((tags for tags in _ANSWER_TAGS if all(map(tokenizer.template_mentions, tags))), None)
        marks = marks_of(tokenizer.special_in("".join([opening, closing, *(answer_tags or ())])))
        closing_tokens = tokenizer.encode_markup(closing)
        opened = opened or continued
        return cls(opening, closing, marks, closing_tokens, opened, expected, budget, answer_tags, continued)

    def as_read(self, tag: str) -> str:
        return marked(tag, [mark[1:] for mark in self.marks.values()])


def _ends_in_reasoning(tokenizer: Tokenizer, prompt: Sequence[int], opening: str, closing: str) -> bool:
    """Whether the last opening tag begins a line or follows another tag, and nothing has closed it since."""
    before, found, reasoning = tokenizer.spell(prompt).rpartition(opening)
    at_start = before.rstrip(" ").endswith(("\n", ">", "]"))
    return bool(found) and at_start and closing not in reasoning and not tokenizer.special_in(reasoning)


class ReasoningScanner:
    """Splits an answer's text into its reasoning and the rest. Whitespace around the reasoning is dropped."""

    def __init__(self, form: ReasoningFormat) -> None:
        self._opening = form.as_read(form.opening)
        self._closing = form.as_read(form.closing)
        self._answer_tags = [form.as_read(tag) for tag in form.answer_tags or ()]
        self._held = ""
        self._undecided = not form.opened
        self._trim = form.opened and not form.continued
        self._wrapped = False  # the answer has begun with its own tag
        self.inside = form.opened
        self.closed = False

    def read(self, text: str, last: bool = False) -> tuple[str, str]:
        """Returns what is now certain of the reasoning, and of what follows it."""
        held = self._held + text
        self._held = ""
        reasoning = ""
        if self._undecided:
            start = held.lstrip()
            if start.startswith(self._opening):
                held = start.removeprefix(self._opening)
                self.inside = self._trim = True
            elif self._opening.startswith(start) and not last:
                self._held = held
                return "", ""
            self._undecided = False
        if self.inside:
            reasoning, closing, held = held.partition(self._closing)
            if not closing:
                certain = reasoning[: len(reasoning) - (0 if last else overlap(reasoning, self._closing))].rstrip()
                self._held = reasoning[len(certain) :]
                return self._trimmed(certain), ""
            reasoning = self._trimmed(reasoning.rstrip())
            self.inside = False
            self.closed = self._trim = True
        if self.closed and self._answer_tags:
            held = self._unwrapped(held, last)
        return reasoning, self._trimmed(held)

    def _unwrapped(self, text: str, last: bool) -> str:
        """Removes the tags around the text that follows the reasoning."""
        opening, closing = self._answer_tags
        if not self._wrapped:
            if opening.startswith(text.lstrip()) and text.lstrip() != opening and not last:
                self._held = text
                return ""
            if not text.lstrip().startswith(opening):
                self._answer_tags = []
                return text
            text = text.lstrip().removeprefix(opening)
            self._wrapped = True
        if closing in text:
            self._answer_tags = []
            return text.replace(closing, "", 1)
        certain = len(text) - (0 if last else overlap(text, closing))
        self._held = text[certain:]
        return text[:certain]

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trim else text
        self._trim = self._trim and not text
        return text
