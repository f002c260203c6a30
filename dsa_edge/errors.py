"""The one exception that a user's mistake raises, and helpers that word it."""

from importlib.util import find_spec

from pydantic import ValidationError


class DsaEdgeError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def require(extra: str, purpose: str, *modules: str) -> None:
    """Name the extra to install when one of its top-level modules is absent."""
    for module in modules:
        if find_spec(module) is None:
            raise DsaEdgeError(
                f"{purpose} needs {module}, which is not installed. "
                f"Install dsa-edge's '{extra}' extra: pip install '.[{extra}]' in its source folder."
            )


def explain(error: ValidationError) -> str:
    """Put pydantic's findings on one line, each behind the key that it concerns."""
    keyed = ((".".join(map(str, finding["loc"])), finding["msg"]) for finding in error.errors())
    return "; ".join(f"{key}: {message}" if key else message for key, message in keyed)
