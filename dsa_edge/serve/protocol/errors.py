"""A refusal, in the shape that OpenAI's clients expect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.errors import AbortedError, InternalError, RequestError, UnavailableError

# How pydantic names one side of a union.
_BRANCH = re.compile(r"\[|^((constrained-)?str|(Named|Allowed|Chosen)Tools?)$")
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(RequestError):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400, retry_s: int = 0
    ) -> None:
        super().__init__(message, param, code)
        self.status = status
        self.retry_s = retry_s

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(self.retry_s)} if self.retry_s else {}
        return JSONResponse(self.body(), self.status, {"WWW-Authenticate": "Bearer"} if self.status == 401 else headers)


def unavailable(why: str) -> ApiError:
    return ApiError(f"The server {why}. Try again shortly.", code="unavailable", status=503, retry_s=5)


def as_api_error(error: BaseException) -> ApiError:
    """Returns the refusal that answers a request which ended in `error`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, AbortedError):
        return unavailable("is stopping")  # a client that left does not see it
    if isinstance(error, UnavailableError):
        return ApiError(str(error), code=error.code, status=503, retry_s=1)
    if isinstance(error, RequestError):
        return ApiError(str(error), error.param, error.code, 500 if isinstance(error, InternalError) else 400)
    return ApiError(str(error)) if isinstance(error, DsaEdgeError) else as_api_error(InternalError.of(error))


def unsupported(param: str, fix: str) -> ApiError:
    return ApiError(f"{param} is not supported: {fix}.", param, "unsupported_parameter")


def too_large(most: int, advice: str) -> ApiError:
    return ApiError(f"The body is over the limit of {most >> 20} MiB. {advice}.", status=413)


def of_validation(findings: Sequence[Mapping[str, Any]]) -> ApiError:
    """Makes a refusal of the finding that got furthest into the body. It quotes no value, such as a prompt."""
    finding = max(findings, key=lambda found: (found["loc"][:2] == findings[0]["loc"][:2], len(found["loc"])))
    steps = [step for step in finding["loc"][1:] if isinstance(step, int) or not _BRANCH.search(step)]
    if "content" in steps[:-3]:
        del steps[steps.index("content") + 2]  # the type of a message's part, which pydantic names before the key
    message = finding["msg"].removeprefix("Value error, ")
    if finding["type"].startswith("union_tag"):  # pydantic blames the whole part, and quotes its type
        steps = [*steps, "type"]
        message = f"it must be one of {finding['ctx'].get('expected_tags', 'the known types')}"
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in steps).lstrip(".")
    if finding["type"] == "extra_forbidden":
        return unsupported(param or "A key", "leave it out")
    return ApiError(f"{param or 'The body'}: {message}.", param or None)
