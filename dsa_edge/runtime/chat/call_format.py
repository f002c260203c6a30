"""How a model writes a call."""

import re
from dataclasses import dataclass
from typing import NamedTuple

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
