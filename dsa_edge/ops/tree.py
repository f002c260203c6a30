"""Trees of draft tokens. A tree is given by each row's parent, which comes before it. Row 0 is the root."""

from collections.abc import Sequence
from typing import TypeAlias

Parents: TypeAlias = tuple[int, ...]

NO_PARENT = -1


def chain(rows: int) -> Parents:
    """Returns the tree in which each row follows the one before."""
    return tuple(range(NO_PARENT, rows - 1))


def is_tree(parents: Parents) -> bool:
    return parents[:1] == (NO_PARENT,) and all(0 <= parent < row for row, parent in enumerate(parents[1:], 1))


def has_branches(parents: Parents) -> bool:
    return parents != chain(len(parents))


def depths(parents: Parents) -> list[int]:
    """Returns how many ancestors each row has."""
    found = [0]
    for parent in parents[1:]:
        found.append(found[parent] + 1)
    return found


def ancestry(parents: Parents) -> list[int]:
    """Returns a mask for each row, whose bit j is set if the row that lies j before it is itself or an ancestor."""
    masks = [1]
    for row, parent in enumerate(parents[1:], 1):
        masks.append(masks[parent] << (row - parent) | 1)
    return masks


def is_path(parents: Parents, rows: Sequence[int]) -> bool:
    """Whether these rows lead down from the root, each to a child of its own."""
    steps = zip((NO_PARENT, *rows), rows, strict=False)
    return all(0 <= row < len(parents) and parents[row] == parent for parent, row in steps)


def child_with(parents: Parents, tokens: Sequence[int], row: int, token: int) -> int | None:
    """Returns the first child of a row that has this token, if it has one."""
    return next((at for at in range(row + 1, len(parents)) if parents[at] == row and tokens[at] == token), None)
