"""What every request must pass before a route sees it: who sent it, and how large it is.

Whatever then becomes of it, it gets an answer in OpenAI's form and a line in the log. A WebSocket's
message is run as a POST, so it meets the same guard, limits and log.
"""

import asyncio
import ipaddress
import json
import secrets
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dsa_edge.serve.monitoring.log import CLIENT_LEFT, RequestLog, record_of
from dsa_edge.serve.page import PAGE_FILES
from dsa_edge.serve.protocol.errors import ApiError, as_api_error, too_large
from dsa_edge.serve.protocol.requests import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES

MAX_HELD_BYTES = 32 << 20  # of all the bodies that are arriving
_SMALL_BYTES = 64 << 10  # such a body is always taken
BODY_TIMEOUT_S = 10.0
_OPEN = {*PAGE_FILES, "/health", "/health/live", "/openapi.json"}  # they need no key
RESPONSES = "/v1/responses"
SOCKET_PATHS = (RESPONSES, "/v1")  # LiveKit connects to its base URL as it is
_OF_THE_HANDSHAKE = (b"content-type", b"content-length")


@dataclass
class SocketState:
    """What a WebSocket's connection and its requests tell each other."""

    since: float = field(default_factory=time.monotonic)  # its start, or the end of its latest answer
    answering: bool = False
    held_bytes: int = 0  # that have arrived since a request last began
    draining: bool = False  # it closes once its answer has ended
    on_close: Callable[["SocketState"], None] | None = None


async def serve_socket(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Accepts a WebSocket whose handshake has been read, and answers its messages in order."""
    state: SocketState = scope["state"]["socket"]
    await send({"type": "websocket.accept"})
    following = asyncio.ensure_future(receive())
    try:
        while (message := await following)["type"] == "websocket.receive":
            state.answering = True
            state.held_bytes = 0
            following = asyncio.ensure_future(receive())
            exchange = _Exchange(message.get("bytes") or message.get("text", "").encode(), following, send)
            await app(_as_post(scope), exchange.receive, exchange.send)
            state.answering = False
            state.since = time.monotonic()
            if state.draining:
                with suppress(OSError):
                    await send({"type": "websocket.close", "code": 1012})  # which means a restart
                return
    finally:
        following.cancel()
        if state.on_close:
            state.on_close(state)


def _as_post(scope: Scope) -> Scope:
    headers = [header for header in scope["headers"] if header[0] not in _OF_THE_HANDSHAKE]
    headers.append((b"content-type", b"application/json"))
    post = {"type": "http", "scheme": "http", "method": "POST", "path": RESPONSES, "raw_path": RESPONSES.encode()}
    return {**scope, **post, "headers": headers}


class _Exchange:
    """One message's request and reply, in the terms of HTTP."""

    def __init__(self, body: bytes, following: "asyncio.Future[Message]", send: Send) -> None:
        self._body: bytes | None = body
        self._following = following
        self._send = send
        self._status = 0
        self._failed = False

    async def receive(self) -> Message:
        if self._body is not None:
            body = self._body
            self._body = None
            return {"type": "http.request", "body": body}
        if (await asyncio.shield(self._following))["type"] == "websocket.receive":
            await asyncio.Event().wait()  # that message waits for its turn
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
        elif self._status != 200:
            refusal = {"type": "error", "status": self._status, **json.loads(message["body"])}
            with suppress(OSError):  # the client has left
                await self._send({"type": "websocket.send", "text": json.dumps(refusal)})
        else:
            await self._send_events(message["body"].decode())

    async def _send_events(self, text: str) -> None:
        """Sends each server-sent event as a message. Nothing follows a failure, or it would begin the next reply."""
        for event in filter(None, text.split("\n\n")):
            kind, _, data = event.partition("\ndata: ")
            if not self._failed:
                await self._send({"type": "websocket.send", "text": data})
            self._failed = self._failed or kind == "event: response.failed"


class GuardMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        hosts: Collection[str],
        json_paths: Collection[str],
        count: Callable[[int], None],
        log: RequestLog,
        images: bool,
    ) -> None:
        """It reads the body of a POST to one of `json_paths`, which may be larger if the model reads `images`.

        `count` is told the outcome of each POST.
        """
        self._json_paths = json_paths
        self._most = MAX_BYTES_WITH_IMAGES if images else MAX_BODY_BYTES
        self._advice = "Send fewer or smaller images" if images else "Shorten it; this model reads no images"
        self._app = app
        self._api_key = api_key
        self._count = count
        self._log = log
        self._held = 0
        own = socket.gethostname()
        self._hosts = {name.lower() for name in ("localhost", own, f"{own}.local", *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handle = self._socket if scope["type"] == "websocket" else self._request
        await handle(scope, receive, send)

    async def _socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._check_sender(Headers(scope=scope), RESPONSES)
            if scope["path"].rstrip("/") not in SOCKET_PATHS:
                raise ApiError(f"Only {RESPONSES} takes a WebSocket.", status=404)
        except ApiError as refusal:
            refused = {**scope, "method": "GET"}
            record = record_of(refused)
            record.status = refusal.status
            record.error = refusal
            self._log.request(refused)
            await refusal.response()(scope, receive, send)
        else:
            await serve_socket(self._request, scope, receive, send)

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        posted = scope["method"] == "POST"
        first = list[Message]()
        record = record_of(scope)
        started = None
        left = False

        async def recording(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = message["status"]
            elif started and not (left or message.get("more_body")):
                record.status = started
            await send(message)

        async def replaying() -> Message:
            nonlocal left
            message = first.pop() if first else await receive()
            left = left or message["type"] == "http.disconnect"
            return message

        try:
            self._check_sender(headers, scope["path"])
            if posted and scope["path"] in self._json_paths:
                first.append({"type": "http.request", "body": await self._json_body(headers, replaying)})
            await self._app(scope, replaying, recording)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            record.error = as_api_error(error)
            if started is None:
                await record.error.response()(scope, receive, recording)
        finally:
            if posted:
                self._count(record.outcome)
            self._log.request(scope)

    async def _json_body(self, headers: Headers, receive: Receive) -> bytes:
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("The body must be JSON. Send `Content-Type: application/json`.", status=415)
        try:
            return await asyncio.wait_for(self._read(int(headers.get("content-length", 0)), receive), BODY_TIMEOUT_S)
        except asyncio.TimeoutError as error:
            raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_S:g} s.", status=408) from error

    async def _read(self, declared: int, receive: Receive) -> bytes:
        body = bytearray()
        try:
            while max(declared, len(body)) <= self._most:
                if len(body) > _SMALL_BYTES and self._held > MAX_HELD_BYTES:
                    raise ApiError("Too many large bodies are arriving. Try again shortly.", status=429, retry_s=1)
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ApiError("The client left.", status=CLIENT_LEFT)
                part = message.get("body", b"")
                body += part
                self._held += len(part)
                if not message.get("more_body") and len(body) <= self._most:
                    return bytes(body).removeprefix(b"\xef\xbb\xbf")
        finally:
            self._held -= len(body)
        raise too_large(self._most, self._advice)

    def _check_sender(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        if origin and origin.lower().partition("://")[2] != host:
            raise ApiError("A page from another origin may not use this server.", status=403)
        if self._api_key is None:
            # A page can point its own name at this machine, and would then be of the same origin.
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if name not in self._hosts and not _is_address(name):
                raise ApiError("This server does not go by that name. Start it with --allow-host NAME.", status=403)
        elif path not in _OPEN:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise ApiError(message, code="invalid_api_key", status=401)


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name) is not None
    return False
