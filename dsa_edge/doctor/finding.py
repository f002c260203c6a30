"""One line of the doctor's report, which may set measured figures beside `plan`'s estimates."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

TOLERANCE = 0.25  # of the estimate, past which it is worth a warning
_FIX = "If the board was cool and otherwise idle, the estimate is wrong. Send the report, so that it can be corrected."


@dataclass(frozen=True)
class Finding:
    """A check's result. A fault stops something from working, and a warning only limits it. Both come with a fix."""

    check: str
    status: Literal["ok", "skipped", "warning", "fault"]
    detail: str
    fix: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_error(cls, check: str, error: Exception, fix: str) -> "Finding":
        trace = "".join(traceback.format_exception(error))
        return cls(check, "fault", str(error) or type(error).__name__, fix, {"traceback": trace})


class Figure(NamedTuple):
    key: str
    unit: str
    measured: float | None
    planned: float | None

    def __str__(self) -> str:
        planned = f" (plan: {_short(self.planned)})" if self.planned else ""
        return f"{_short(self.measured or 0)} {self.unit}{planned}"

    @property
    def is_far(self) -> bool:
        return bool(self.planned and self.measured is not None and abs(self.measured / self.planned - 1) > TOLERANCE)


def beside_plan(check: str, figures: Sequence[Figure], setting: str, **details: Any) -> Finding:
    """Compare figures with their estimates. `setting` ends the sentence, and `details` go into the report alone."""
    detail = f"{', '.join(str(figure) for figure in figures if figure.measured is not None)} {setting}"
    values = {figure.key: {"measured": figure.measured, "planned": figure.planned} for figure in figures} | details
    if any(figure.is_far for figure in figures):
        return Finding(check, "warning", detail, _FIX, values)
    return Finding(check, "ok", detail, None, values)


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
