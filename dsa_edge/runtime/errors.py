"""Errors that end one request, and say nothing against the model or its back end."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsa_edge.errors import DsaEdgeError

_FRAMES = 6


class RequestError(DsaEdgeError):
    """An error of one request. `param` is the part that is at fault, and `code` a fixed word for the cause."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class AbortedError(RequestError):
    """Nobody waits for the result any longer."""


class InvalidCallError(RequestError):
    """The model wrote a call that breaks a keyword which no grammar could enforce."""


class UnavailableError(RequestError):
    """The machine could not do the work now. The same request may succeed later."""


class InternalError(RequestError):
    """A defect of ours. Its message says where, and so is fit for a log."""

    @classmethod
    def of(cls, error: BaseException) -> "InternalError":
        """Wraps an error without its message, which may quote a prompt."""
        frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
        places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
        return cls(f"The request failed with {type(error).__name__}, at {places}.", code="internal_error")


@contextmanager
def blaming_the_request() -> Iterator[None]:
    """Turns any failure inside it into the request's, so that it is not taken for the back end's."""
    try:
        yield
    except (RequestError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        raise InternalError.of(error) from error
