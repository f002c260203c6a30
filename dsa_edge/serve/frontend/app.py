"""The routes."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import cache, partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.options import Json
from dsa_edge.serve.embeddings import Embeddings
from dsa_edge.serve.frontend.middleware import GuardMiddleware
from dsa_edge.serve.frontend.replies import ChatReply, CompletionReply, Reply, ResponsesReply
from dsa_edge.serve.frontend.streaming import GenerationResponse
from dsa_edge.serve.intake import Intake, Parse
from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.monitoring.health import live_readings, queue_of, stalled_threads
from dsa_edge.serve.monitoring.log import RequestLog, record_of
from dsa_edge.serve.monitoring.metrics import Metrics
from dsa_edge.serve.page import PAGE_FILES
from dsa_edge.serve.protocol.errors import ApiError, as_api_error, of_validation, unavailable
from dsa_edge.serve.protocol.parser import RequestParser
from dsa_edge.serve.protocol.requests import (
    MAX_BODY_BYTES,
    MAX_BYTES_WITH_IMAGES,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    SparsityParams,
    TokenizeChat,
    TokenizeText,
)
from dsa_edge.serve.protocol.responses import ResponseCreateEvent, ResponsesRequest

_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}

_BODIES: dict[str, Any] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/tokenize": TokenizeText | TokenizeChat,
}


async def _wish_in_headers(
    x_dsa_mode: Annotated[str | None, Header()] = None,
    x_dsa_rate: Annotated[float | None, Header(allow_inf_nan=False)] = None,
    x_dsa_attention_budget: Annotated[int | None, Header()] = None,
    x_dsa_profile: Annotated[str | None, Header()] = None,
    x_dsa_adapter: Annotated[str | None, Header()] = None,
) -> SparsityParams:
    budget = x_dsa_attention_budget
    return SparsityParams(
        mode=x_dsa_mode, rate=x_dsa_rate, attention_budget=budget, profile=x_dsa_profile, adapter=x_dsa_adapter
    )


InHeaders = Annotated[SparsityParams, Depends(_wish_in_headers)]


def make_app(
    name: str,
    intake: Intake,
    manager: ModelManager,
    metrics: Metrics,
    api_key: str | None,
    hosts: Collection[str],
    log: RequestLog,
    cap_watts: float | None,
    embeddings: Embeddings | None,
) -> GuardMiddleware:
    app = FastAPI(title="dsa-edge", version="v1", docs_url=None, redoc_url=None)
    _add_api(app, name, intake, manager, metrics.build.fingerprint)
    _add_embeddings(app, embeddings, manager)
    _add_operations(app, name, manager, metrics, intake, cap_watts)
    _describe_bodies(app.openapi())
    for kind in (DsaEdgeError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _refuse)
    return GuardMiddleware(app, api_key, hosts, _BODIES, metrics.count, log, bool(intake.image_pool))


@cache
def _body_schemas() -> tuple[dict[Any, Json], Json]:
    inputs: Any = [(path, "validation", TypeAdapter(body)) for path, body in _BODIES.items()]
    return TypeAdapter.json_schemas(inputs, ref_template="#/components/schemas/{model}")


def _describe_bodies(openapi: Json) -> None:
    """Adds the bodies' schemas. The routes take bytes, since FastAPI would validate on the event loop."""
    schemas, shared = _body_schemas()
    openapi["components"]["schemas"] |= shared["$defs"]
    for (path, _), schema in schemas.items():
        content = {"application/json": {"schema": schema}}
        openapi["paths"][path]["post"]["requestBody"] = {"content": content, "required": True}


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        body = ApiError(f"{error.detail}. /openapi.json lists the routes.", status=error.status_code).body()
        return JSONResponse(body, error.status_code, error.headers)
    refusal = of_validation(error.errors()) if isinstance(error, RequestValidationError) else as_api_error(error)
    record_of(http.scope).error = ApiError(str(refusal), refusal.param, refusal.code, refusal.status)  # no frames
    return refusal.response()


def _add_api(app: FastAPI, name: str, intake: Intake, manager: ModelManager, fingerprint: str) -> None:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dsa-edge"}
    card["max_model_len"] = intake.prompts.context
    head = {"model": name, "system_fingerprint": fingerprint}

    async def beside(http: Request, work: Callable[[bytes, Callable[[], bool]], Any]) -> Any:
        """Runs `work` on a thread, with the body and a way to ask whether the client has left."""
        body = await http.body()
        left = threading.Event()
        leaving = asyncio.ensure_future(http.receive())  # the body has been read, so only a disconnect can come
        leaving.add_done_callback(lambda _: left.set())
        try:
            return await asyncio.wrap_future(intake.submit(work, body, lambda: left.is_set() or not manager.ready))
        finally:
            leaving.cancel()

    async def answer(http: Request, wish: SparsityParams, parse: Parse, kind: Callable[..., Reply]) -> Response:
        with manager.admission(intake.selector.sets_priorities or b'"priority"' in await http.body()) as placed:
            parsed, request = await beside(http, partial(intake.prepare, parse, wish))
            if not placed:
                manager.make_room(request)
            return GenerationResponse(manager, kind(parsed, request, head, intake.token_bytes))

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request, wish: InHeaders) -> Response:
        return await answer(http, wish, RequestParser.chat, ChatReply)

    @app.post("/v1/completions")
    async def completions(http: Request, wish: InHeaders) -> Response:
        return await answer(http, wish, RequestParser.completion, CompletionReply)

    @app.post("/v1/responses")
    async def responses(http: Request, wish: InHeaders) -> Response:
        """A WebSocket may connect here too, and send each body as a message with the type `response.create`."""
        socket = http.scope["state"].get("socket")
        parse = partial(RequestParser.responses, kind=ResponseCreateEvent if socket else ResponsesRequest)
        return await answer(http, wish, parse, partial(ResponsesReply, intake.responses, socket))

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        """The tokens that a prompt, or a conversation, would be run as."""
        with manager.admission():
            return Response(await beside(http, intake.tokenize), media_type="application/json")

    def cards() -> dict[str, Json]:
        return {name: card} | {one: card | {"id": one, "parent": name} for one in intake.selector.adapters}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(cards().values())}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Json:
        known = cards()
        if model not in known:
            raise ApiError(
                f"There is no such model. This server has: {', '.join(known)}.", "model", "model_not_found", 404
            )
        return known[model]


def _add_embeddings(app: FastAPI, embeddings: Embeddings | None, manager: ModelManager) -> None:
    @app.post("/v1/embeddings")
    async def embed(http: Request) -> Response:
        if embeddings is None:
            raise ApiError("This server has no embedder. Start it with --embedder FOLDER.", code="no_embedder")
        if not manager.ready:
            raise unavailable("is not ready")
        body = await http.body()
        leaving = asyncio.ensure_future(http.receive())
        try:
            reply = await embeddings.answer(body, lambda: leaving.done() or not manager.ready)
        finally:
            leaving.cancel()
        return Response(reply, media_type="application/json")


def _add_operations(
    app: FastAPI, name: str, manager: ModelManager, metrics: Metrics, intake: Intake, cap_watts: float | None
) -> None:
    def ready() -> bool:
        return manager.ready and not stalled_threads(manager, intake)

    @app.get("/health")
    async def health() -> Response:
        """200 while it can answer requests. It is 503 before and after, and while a thread that they need is stuck."""
        threads = stalled_threads(manager, intake)
        stalled = {"stalled": threads} if threads else {}
        return JSONResponse({"alive": True, "ready": ready(), **stalled}, 200 if ready() else 503)

    @app.get("/health/live")
    async def alive() -> Json:
        return {"alive": True, "ready": ready()}

    @app.get("/metrics")
    def prometheus() -> Response:
        return Response(metrics.text(live_readings(manager), intake.selector), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    def status() -> Json:
        """The readings of this moment, which the page plots."""
        backend = f"{manager.model.backend.name} on {manager.model.backend.device}" if manager.model else None
        return {
            "model": name,
            **asdict(metrics.build),
            "backend": backend,
            "reads_images": bool(intake.image_pool),
            "context": intake.prompts.context,
            "max_body_bytes": MAX_BYTES_WITH_IMAGES if intake.image_pool else MAX_BODY_BYTES,
            "cap_watts": cap_watts,
            "ready": ready(),
            **live_readings(manager),
            "requests": queue_of(manager),
        }

    async def page(http: Request) -> Response:
        file, kind = PAGE_FILES[http.scope["path"]]
        return Response((files("dsa_edge.serve") / "page" / file).read_bytes(), 200, _PAGE_HEADERS, kind)

    for path in PAGE_FILES:
        app.add_api_route(path, page, include_in_schema=False)
