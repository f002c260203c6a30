"""The Responses API over a WebSocket. Each message is run as a POST, so it meets the same guard, limits and log."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
