"""What every request must pass before a route sees it: who sent it, and how large it is."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Callable, Collection
from contextlib import suppress

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dsa_edge.serve.errors import ApiError

MAX_BODY_BYTES = 1 << 20
MAX_NESTING = 48
BODY_TIMEOUT_S = 10.0
_OPEN = {"/", "/page.js", "/page.css", "/health", "/health/live", "/openapi.json"}  # they need no key


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Collection[str], count: Callable[[int], None]) -> None:
        """`count` is told the status of each answer to a POST."""
        self._app, self._api_key, self._count = app, api_key, count
        own = socket.gethostname()
        self._hosts = {name.lower() for name in ("localhost", own, f"{own}.local", *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, posted, first = Headers(scope=scope), scope["method"] == "POST", list[Message]()

        async def counting(message: Message) -> None:
            if posted and message["type"] == "http.response.start":
                self._count(message["status"])
            await send(message)

        async def replaying() -> Message:
            return first.pop() if first else await receive()

        try:
            self._check_sender(headers, scope["path"])
            if posted:
                first.append({"type": "http.request", "body": await _json_body(headers, receive)})
        except ApiError as error:
            await error.response()(scope, receive, counting)
        else:
            await self._app(scope, replaying, counting)

    def _check_sender(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "localhost").lower()
        if (origin := headers.get("origin")) and origin.lower().partition("://")[2] != host:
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


async def _json_body(headers: Headers, receive: Receive) -> bytes:
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("The body must be JSON. Send `Content-Type: application/json`.", status=415)
    try:
        body = await asyncio.wait_for(_read(int(headers.get("content-length", 0)), receive), BODY_TIMEOUT_S)
    except asyncio.TimeoutError as error:
        raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_S:g} s.", status=408) from error
    too_deep = ApiError(f"The body nests deeper than the limit of {MAX_NESTING} levels.")
    try:
        level = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else ApiError(f"The body is not valid JSON: {error}.") from error
    for _ in range(MAX_NESTING + 1):
        if not (holders := [item for item in level if type(item) in (dict, list)]):
            return body
        level = [item for holder in holders for item in (holder.values() if type(holder) is dict else holder)]
    raise too_deep


async def _read(declared: int, receive: Receive) -> bytes:
    body = bytearray()
    while max(declared, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return bytes(body).removeprefix(b"\xef\xbb\xbf")
    raise ApiError(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Shorten it.", status=413)
