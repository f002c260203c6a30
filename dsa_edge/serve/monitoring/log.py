"""A line for each request. It holds numbers and our own words, and never a client's text."""

import json
import logging
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPStatus

from starlette.types import Scope

from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.options import Json
from dsa_edge.serve.page import PAGE_FILES
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.requests import ChatRequest, CompletionRequest
from dsa_edge.serve.protocol.responses import ResponsesRequest

CLIENT_LEFT = 499  # as in nginx
_ANSWERS = 1000, 20.0  # lines at once, and then lines a second
_OTHERS = 100, 1.0
_SUMMARY_S = 10.0
_POLLED = {"/health", "/health/live", "/metrics", "/status"}  # logged only when they fail
_PATHS = {*_POLLED, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/tokenize"}
_PATHS |= {"/v1/embeddings", "/openapi.json", *PAGE_FILES}
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_PARAMS = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *ResponsesRequest.model_fields}

logger = logging.getLogger(__name__)


@dataclass
class RequestRecord:
    """What became of an HTTP request. Each layer that it passes fills in a part."""

    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    request: Request | None = None
    error: ApiError | None = None

    @property
    def outcome(self) -> int:
        """The status, or for a stream that failed after its 200, the error's."""
        return self.error.status if self.error and self.status != CLIENT_LEFT else self.status


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.setdefault("dsa_edge.record", RequestRecord())
    return record


class RequestLog:
    """Writes the log, from one thread. Each kind of line has its own rate limit, so no flood hides another kind."""

    def __init__(self) -> None:
        self._buckets = dict[str, tuple[float, float]]()
        self._dropped = Counter[str]()
        self._summarized = time.monotonic()

    def request(self, scope: Scope) -> None:
        record = record_of(scope)
        path = scope["path"]
        method = scope["method"]
        status = record.outcome
        request = record.request
        if status == 200 and path in _POLLED:
            return
        client = re.sub(r"[^0-9a-f.:]", "", (scope.get("client") or ["?"])[0].partition("%")[0])[:45]
        fields = {"client": client or None, "status": status, "time_s": time.monotonic() - record.began}
        if request:
            fields |= _figures(request)
        if status >= 400:
            fields |= _cause(status, record.error)
        words = [method if method in _METHODS else "other", path if path in _PATHS else "other"]
        words += [f"{k}={v:.3f}" if isinstance(v, float) else f"{k}={v}" for k, v in fields.items() if v is not None]
        level = {4: logging.WARNING, 5: logging.ERROR}.get(status // 100, logging.INFO)
        self.write("answers" if request and status == 200 else f"status {status}", " ".join(words), level)

    def write(self, kind: str, line: str, level: int = logging.WARNING) -> None:
        now = time.monotonic()
        burst, rate = _ANSWERS if kind == "answers" else _OTHERS
        credit, then = self._buckets.get(kind, (burst, now))
        credit = min(credit + (now - then) * rate, burst)
        if credit >= 1:
            credit -= 1
            logger.log(level, "%s %s", _now(), line)
        else:
            self._dropped[kind] += 1
        self._buckets[kind] = credit, now

    def summarize(self, at_once: bool = False) -> None:
        """Reports now and then how many lines were left out. Call it often."""
        if self._dropped and (at_once or time.monotonic() - self._summarized > _SUMMARY_S):
            counts = ", ".join(f"{count} of {kind}" for kind, count in sorted(self._dropped.items()))
            logger.warning("%s Lines came too fast, and some were left out: %s.", _now(), counts)
            self._dropped.clear()
            self._summarized = time.monotonic()


def _figures(request: Request) -> Json:
    usage = request.usage
    return {
        "prompt_tokens": len(request.prompt),
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": len(usage.tokens),
        "queue_s": request.waited_s,
        "first_token_s": usage.first_token_s or None,
        "rule": json.dumps(request.selection.rule) if request.selection.rule else "none",
        "rate": request.rate,
        "activation_rate": usage.activation_rate,
        "bits_per_weight": usage.bits_per_weight,
        "priority": request.priority or None,
        "preemptions": usage.preemptions or None,
        "tokens_per_step": usage.tokens_per_step if len(usage.rates) > usage.steps else None,
    }


def _cause(status: int, error: ApiError | None) -> dict[str, str | None]:
    """Returns a failure's fields, without a refusal's message or an unknown key, which hold the client's text."""
    if status == CLIENT_LEFT:
        return {"error": "client_left"}
    param = re.split(r"\W", error.param)[0] if error and error.param else None
    return {
        "error": (error and error.code) or HTTPStatus(status).name.lower(),
        "param": param if param in _PARAMS else None,
        "message": json.dumps(str(error)[:400]) if error and status >= 500 else None,
    }


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")
