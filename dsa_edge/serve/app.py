"""The routes."""

import asyncio
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from dsa_edge.errors import DsaEdgeError
from dsa_edge.serve.allowance import Allowances
from dsa_edge.serve.delivery import Delivery
from dsa_edge.serve.engine import Engine
from dsa_edge.serve.errors import ApiError, of_validation
from dsa_edge.serve.guard import Guard
from dsa_edge.serve.intake import Intake
from dsa_edge.serve.job import Job
from dsa_edge.serve.metrics import Metrics, live_readings
from dsa_edge.serve.replies import ChatReply, CompletionReply, Reply
from dsa_edge.serve.schema import ChatRequest, CompletionRequest, SparsityWish, TokenizeChat, TokenizeText
from dsa_edge.serve.tools import Json

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}

Body = TypeVar("Body", ChatRequest, CompletionRequest)


async def _wish_in_headers(
    x_dsa_mode: Annotated[str | None, Header()] = None,
    x_dsa_rate: Annotated[float | None, Header(allow_inf_nan=False)] = None,
    x_dsa_attention_budget: Annotated[int | None, Header()] = None,
    x_dsa_profile: Annotated[str | None, Header()] = None,
) -> SparsityWish:
    budget = x_dsa_attention_budget
    return SparsityWish(mode=x_dsa_mode, rate=x_dsa_rate, attention_budget=budget, profile=x_dsa_profile)


InHeaders = Annotated[SparsityWish, Depends(_wish_in_headers)]


def make_app(
    name: str, intake: Intake, engine: Engine, metrics: Metrics, api_key: str | None, hosts: Collection[str]
) -> Guard:
    app = FastAPI(title="dsa-edge", version="v1", docs_url=None, redoc_url=None)
    _add_api(app, name, intake, engine)
    _add_operations(app, name, engine, metrics, intake.allowances)
    for kind in (DsaEdgeError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, api_key, hosts, metrics.count)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return of_validation(error.errors()).response()
    if isinstance(error, HTTPException):
        body = ApiError(f"{error.detail}. /openapi.json lists the routes.", status=error.status_code).body()
        return JSONResponse(body, error.status_code, error.headers)
    return (error if isinstance(error, ApiError) else ApiError(str(error))).response()


def _add_api(app: FastAPI, name: str, intake: Intake, engine: Engine) -> None:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dsa-edge"}
    card["max_model_len"] = intake.prompts.context

    async def beside(work: Callable[[Any], Any], request: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(intake.worker, work, request)

    async def answer(request: Body, wish: SparsityWish, make: Callable[[Body], Job], kind: type[Reply]) -> Response:
        fallbacks = {key: value for key, value in wish if getattr(request, key) is None}
        with engine.admission():
            job = await beside(make, request.model_copy(update=fallbacks))
            return Delivery(engine, kind(request, job, name, lambda token: intake.vocabulary.bytes_of(token)))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest, wish: InHeaders) -> Response:
        return await answer(request, wish, intake.chat, ChatReply)

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest, wish: InHeaders) -> Response:
        return await answer(request, wish, intake.completion, CompletionReply)

    @app.post("/tokenize")
    async def tokenize(request: TokenizeText | TokenizeChat) -> Json:
        """The tokens that a prompt, or a conversation, would be run as."""
        with engine.admission():
            if isinstance(request, TokenizeText):
                tokens = await beside(intake.text_tokens, request.prompt)
            else:
                tokens = await beside(intake.chat_tokens, request)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": intake.prompts.context}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Json:
        if model != name:
            raise ApiError(f"The one model here is {name}.", "model", "model_not_found", 404)
        return card


def _add_operations(app: FastAPI, name: str, engine: Engine, metrics: Metrics, allowances: Allowances) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 once it takes requests, and 503 before and after."""
        return JSONResponse({"alive": True, "ready": engine.ready}, 200 if engine.ready else 503)

    @app.get("/health/live")
    async def alive() -> Json:
        return {"alive": True, "ready": engine.ready}

    @app.get("/metrics")
    def prometheus() -> Response:
        return Response(metrics.text(live_readings(engine), allowances.drifts), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    def status() -> Json:
        """The readings of this moment, which the page plots."""
        backend = f"{engine.model.backend.name} on {engine.model.backend.device}" if engine.model else None
        return {"model": name, "backend": backend, "ready": engine.ready, **live_readings(engine)}

    async def page(request: Request) -> Response:
        file, kind = _PAGE[request.scope["path"]]
        return Response((Path(__file__).parent / "page" / file).read_bytes(), 200, _PAGE_HEADERS, kind)

    for path in _PAGE:
        app.add_api_route(path, page, include_in_schema=False)
