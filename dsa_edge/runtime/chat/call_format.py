"""How a template writes a tool call, and the spellings that count as one."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dsa_edge.runtime.chat.markup import ANY_ID, MARK, Cursor, marks_of
from dsa_edge.runtime.tokenizer import Tokenizer

PROBE_ID = "a1b2c3d4e"  # where a format has it, the model writes an id of its own
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class XmlTags(NamedTuple):
    """The tags of one XML argument, which reads: start KEY between VALUE end."""

    start: str
    between: str
    end: str
    cdata: bool  # a value may be wrapped in <![CDATA[ and ]]>


@dataclass(frozen=True)
class ToolCallFormat:
    """The text of a template's calls. Two read: opening NAME middle ARGUMENTS joint NAME middle ARGUMENTS closing.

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
    other_tag: str | None = None  # with which its models also open a list of calls

    @property
    def first_closer(self) -> str:
        """The tag that follows a call's arguments, or nothing."""
        match = re.match(rf"\s*({TAG})", self.closing)
        return match[1] if match else ""


Words = tuple[str, ...]

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may open a call with it, though its template does not
SPARE_BRACE = "}"  # a small model may close one object more than it opened
_OTHER_KEYS = ("type", "id")


class CallHead(NamedTuple):
    """A call, up to where its arguments begin."""

    name: str
    arguments: str | None = None  # as JSON, if they came before the name or the call has none
    depth: int = 0  # the JSON objects that are still open around the arguments


@dataclass(frozen=True)
class CallSyntax:
    """The spellings that count as a call of a format: any spacing, keys in any order, and with or without a list.

    Where the name is not in a JSON object, a call reads: opening NAME middle ARGUMENTS.
    """

    openings: list[Words]  # the template's own comes first. An empty one holds only at the answer's start
    joint: Words  # which opens a call that follows another
    closers: Words
    middle: Words = ()
    name_keys: Words = ()  # none, if the name is not in a JSON object
    argument_keys: Words = ()
    marks: dict[int, str] = field(default_factory=dict)
    handover: Words = ()  # closers after which the model expects a result, and would otherwise invent one
    pythonic: bool = False

    @classmethod
    def of(cls, form: ToolCallFormat, tokenizer: Tokenizer) -> "CallSyntax":
        fixed_text = [form.opening, form.middle, form.joint, form.closing, form.quote, _PYTHON_TAG]
        if form.xml:
            fixed_text += form.xml[:3]
        special = tokenizer.special_in(" ".join(filter(None, fixed_text)))
        marks = marks_of(special)
        whole_words = "|".join([*map(re.escape, special), TAG, PROBE_ID])
        as_read = {spelling: MARK + spelling for spelling in special} | {PROBE_ID: ANY_ID}

        def words(text: str, without: Words = ()) -> Words:
            found = [word for piece in re.split(f"({whole_words})", text) for word in piece.split()]
            found = [as_read.get(word, word) for word in found]
            return tuple(word for word in found if word not in without)

        joint = form.joint or ""
        if form.pythonic:
            openings = [words(form.opening.removesuffix("["))]
            closers = words(form.closing.removeprefix(")"))
            return cls(openings, words(joint.strip("),[ "), closers), closers, ("(",), marks=marks, pythonic=True)
        json_start = re.search(r'(\[\s*)?\{\s*"', form.opening)
        if not json_start:
            opening = words(form.opening)
            openings = [opening]
            if form.xml and len(opening) > 1 and opening[1].lstrip(MARK).startswith("<"):
                openings.append(opening[1:])  # Qwen3-Coder may leave out its first tag
            closers = words(form.closing)
            handover = closers[1:] if form.quote else ()
            return cls(openings, words(joint, closers), closers, words(form.middle), marks=marks, handover=handover)
        openings = [words(form.opening[: json_start.start()])]
        if _PYTHON_TAG in special and not openings[0]:
            openings.append(words(_PYTHON_TAG))
        if form.other_tag:
            openings.append(words(form.other_tag))
        closers = ("]", SPARE_BRACE, *words(form.closing.rpartition("}")[2]))
        between = re.search(r"\}([^{}]*)\{", joint)
        head = f"{form.opening}\0{form.middle}\0"
        return cls(
            openings,
            words(between[1], closers) if between else (),
            closers,
            name_keys=(*re.findall(r'"(\w+)"\s*:\s*"\0', head), "name", "function"),
            argument_keys=(*re.findall(r'"(\w+)"\s*:\s*\0', head), "arguments", "parameters", "args"),
            marks=marks,
        )

    @property
    def special(self) -> list[str]:
        """The spellings of the special tokens in a call."""
        return [mark.removeprefix(MARK) for mark in self.marks.values()]

    @property
    def bare(self) -> bool:
        """Whether nothing but its keys tells a call from an answer in JSON."""
        return not self.openings[0]

    @property
    def listed(self) -> bool:
        """Whether calls may stand in a list, which has one opening for them all."""
        return self.pythonic or bool(self.name_keys)

    def head(self, cursor: Cursor, names: Collection[str]) -> CallHead:
        """Reads a call's head, from after its opening. It raises unless the whole of one of `names` matches."""
        if self.listed:
            cursor.takes("[")
        if self.name_keys:
            return self._object(cursor, names, 1)
        name = cursor.word(names)
        middle = self.middle
        if ANY_ID in middle and not cursor.sees(middle[0]):  # the model left its id out
            middle = middle[middle.index(ANY_ID) + 1 :]
        cursor.need(*middle)
        return CallHead(name)

    @property
    def spelled_opening(self) -> str:
        return "".join(self.openings[0]).replace(MARK, "")

    def spelled_head(self, name: str) -> str:
        """Spells a call's opening and head in one way."""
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
