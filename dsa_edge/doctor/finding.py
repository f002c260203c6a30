"""One line of the doctor's report."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """A fault stops something from working; a warning only limits it. Both come with a fix."""

    check: str
    status: Literal["ok", "skipped", "warning", "fault"]
    detail: str
    fix: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
