"""How long loops report progress without knowing where it is shown."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """A reporter of progress that shows nothing. The command line overrides both methods."""

    def track(self, items: Sequence[Item], label: str) -> Iterable[Item]:
        """Yield the items of one stage."""
        return items

    def note(self, message: str) -> None:
        """Tell the user of a choice made for them."""


SILENT = Progress()
