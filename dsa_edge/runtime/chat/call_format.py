"""How a model writes a call."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from dsa_edge.runtime.chat.markup import ANY_ID, MARK, Cursor, marks_of
from dsa_edge.runtime.tokenizer import Tokenizer

PROBE_ID = "a1b2c3d4e"  # where a format has it, the model writes an id of its own
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class XmlTags(NamedTuple):
    """One argument reads: start KEY between VALUE end."""

    start: str
    between: str
    end: str
    cdata: bool  # a value may be wrapped in <![CDATA[ and ]]>


@dataclass(frozen=True)
class ToolCallFormat:
    """Two calls read: opening NAME middle ARGUMENTS joint NAME middle ARGUMENTS closing.

    The arguments are a JSON object, unless `xml`, `quote` or `pythonic` is given.
    """

    opening: str
    middle: str
    joint: str | None  # None where a turn of the history holds one call only
    closing: str
    example: str = '{"PARAMETER": "VALUE"}'  # of the arguments
    xml: XmlTags | None = None
    quote: str | None = None  # the tag on both sides of a string, in arguments whose keys are bare
    pythonic: bool = False  # the arguments are key=value, and their parentheses belong to the text around them

    @property
    def markup(self) -> str:
        """All its fixed text."""
        parts = [self.opening, self.middle, self.joint, self.closing, self.quote, *(self.xml[:3] if self.xml else ())]
        return " ".join(filter(None, parts))

    @property
    def first_closer(self) -> str:
        """The tag that follows a call's arguments, or nothing."""
        match = re.match(rf"\s*({TAG})", self.closing)
        return match[1] if match else ""


Words = tuple[str, ...]

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may open a call with it, though its template does not
_OTHER_KEYS = ("type", "id")


class CallHead(NamedTuple):
    """A call, up to where its arguments begin."""

    name: str
    arguments: str | None = None  # as JSON, if they came before the name or the call has none
    depth: int = 0  # the JSON objects that are still open around the arguments


@dataclass(frozen=True)
class CallSyntax:
    """Where the name is not in a JSON object, a call reads: opening NAME middle ARGUMENTS."""

    openings: tuple[Words, ...]  # the template's own comes first. An empty one holds only at the answer's start
    joint: Words  # which opens a call that follows another
    closers: Words
    middle: Words = ()
    name_keys: Words = ()  # none, if the name is not in a JSON object
    argument_keys: Words = ()
    marks: tuple[tuple[int, str], ...] = ()
    handover: Words = ()  # closers after which the model expects a result, and would otherwise invent one
    pythonic: bool = False

    @classmethod
    def of(cls, form: ToolCallFormat, tokenizer: Tokenizer) -> "CallSyntax":
        special = tokenizer.special_in(f"{form.markup} {_PYTHON_TAG}")
        marks, whole = tuple(marks_of(special).items()), "|".join([*map(re.escape, special), TAG, PROBE_ID])

        def words(text: str) -> Words:
            found = [word for piece in re.split(f"({whole})", text) for word in piece.split()]
            return tuple(ANY_ID if word == PROBE_ID else MARK * (word in special) + word for word in found)

        def after_a_call(joint: str, closers: Words) -> Words:
            return tuple(word for word in words(joint) if word not in closers)

        if form.pythonic:
            opening = words(form.opening.removesuffix("["))
            closers = words(form.closing.removeprefix(")"))
            joint = after_a_call(form.joint.strip("),[ ") if form.joint else "", closers)
            return cls((opening,), joint, closers, ("(",), marks=marks, pythonic=True)
        if not (start := re.search(r'(\[\s*)?\{\s*"', form.opening)):
            opening, closers = words(form.opening), words(form.closing)
            openings: tuple[Words, ...] = (opening,)
            if form.xml and len(opening) > 1 and opening[1].lstrip(MARK).startswith("<"):
                openings += (opening[1:],)  # Qwen3-Coder may leave out its first tag
            joint = after_a_call(form.joint or "", closers)
            return cls(
                openings, joint, closers, words(form.middle), marks=marks, handover=closers[1:] if form.quote else ()
            )
        opening, closers = words(form.opening[: start.start()]), ("]", *words(form.closing.rpartition("}")[2]))
        between = re.search(r"\}([^{}]*)\{", form.joint or "")
        around = f"{form.opening}\0{form.middle}\0"
        names, arguments = re.findall(r'"(\w+)"\s*:\s*"\0', around), re.findall(r'"(\w+)"\s*:\s*\0', around)
        return cls(
            (opening, (MARK + _PYTHON_TAG,)) if _PYTHON_TAG in special and not opening else (opening,),
            after_a_call(between[1], closers) if between else (),
            closers,
            name_keys=(*names, "name", "function"),
            argument_keys=(*arguments, "arguments", "parameters", "args"),
            marks=marks,
        )

    @property
    def special(self) -> list[str]:
        """The spellings of the special tokens in a call."""
        return [mark.removeprefix(MARK) for _, mark in self.marks]

    @property
    def bare(self) -> bool:
        """Nothing but its own keys tells such a call from an answer in JSON."""
        return not self.openings[0]

    @property
    def listed(self) -> bool:
        """Whether calls may stand in a list, which has one opening for them all."""
        return self.pythonic or bool(self.name_keys)

    def head(self, cursor: Cursor, names: Collection[str]) -> CallHead:
        """Reads from after the opening. It raises unless the whole of one of these names has matched."""
        if self.listed:
            cursor.takes("[")
        if self.name_keys:
            return self._object(cursor, names, 1)
        name = cursor.word(names)
        without_id = ANY_ID in self.middle and not cursor.sees(self.middle[0])
        cursor.need(*self.middle[self.middle.index(ANY_ID) + 1 if without_id else 0 :])
        return CallHead(name)

    @property
    def spelled_opening(self) -> str:
        return "".join(self.openings[0]).replace(MARK, "")

    def spelled_head(self, name: str) -> str:
        """One spelling of what `head` reads, with its opening."""
        opening = self.spelled_opening
        if self.name_keys:
            return f'{opening}{{"{self.name_keys[0]}":"{name}","{self.argument_keys[0]}"'
        return f"{opening}{name}{''.join(self.middle)}".replace(ANY_ID, PROBE_ID).replace(MARK, "")

    def _object(self, cursor: Cursor, names: Collection[str], depth: int) -> CallHead:
        name = arguments = None
        cursor.need("{")
        while True:
            key = cursor.quoted((*self.name_keys, *self.argument_keys, *_OTHER_KEYS))
            if name and key in self.argument_keys:
                return CallHead(name, None, depth)
            cursor.need(":")
            if key == "function" and depth == 1 and cursor.sees("{"):
                return self._object(cursor, names, 2)
            if key in self.name_keys:
                name = cursor.quoted(names)
            elif key in self.argument_keys:
                arguments = json.dumps(cursor.json(), ensure_ascii=False)
            else:
                cursor.json()
            if name and (arguments or (not self.bare and cursor.sees("}"))):
                return CallHead(name, arguments or "{}", depth)
            cursor.need(",")
