"""Sends a request's reply as it comes, and cancels the request when its client leaves."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from dsa_edge.runtime.engine.request_state import Request, TokenOutput
from dsa_edge.runtime.options import Json
from dsa_edge.serve.frontend.replies import Reply
from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.monitoring.log import record_of
from dsa_edge.serve.protocol.errors import ApiError, as_api_error

SEND_TIMEOUT_S = 30.0  # for a client that has stopped reading
_GATHER_S = 0.015  # tokens that come faster share a chunk, since each wake-up takes the interpreter from the engine
_CHUNK_OUTPUTS = 256  # at most, for a reader that has fallen behind
_FEW_LOGPROBS = 256  # more are spelled out off the event loop
_JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    def __init__(self, manager: ModelManager, reply: Reply) -> None:
        """Submits the request."""
        super().__init__()
        self._manager = manager
        self._reply = reply
        self._request = reply.request
        self._news = asyncio.Event()
        self._hungry = False
        self._left = False
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if self._hungry or reply.request.finished:
                self._hungry = False
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._news.set)

        self._request.wake = wake
        manager.submit(self._request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.request = self._request
        replying = self._stream(send) if self._reply.parsed.stream else self._whole(scope, receive, send)
        sending = asyncio.ensure_future(replying)
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(asyncio.TimeoutError, OSError):
                    sending.result()
        finally:
            record.error = _refusal(self._request)
            self._left = True
            self._manager.cancel(self._request)
            self._request.wake = lambda: None  # or the two would keep each other, and a grammar, alive
            self._news.set()  # before Python 3.12, wait_for can swallow the cancellation
            sending.cancel()
            leaving.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        outputs = self._request.outputs
        error = _refusal(self._request)
        body = None if error else await self._encoded(outputs, lambda: [self._reply.whole(outputs)])
        response = error.response() if error else Response(body, media_type="application/json")
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        request = self._request
        reply = self._reply

        async def events(
            outputs: Sequence[TokenOutput], chunks: Callable[[], Iterable[Json]], last: bool = False
        ) -> None:
            body = await self._encoded(outputs, chunks, reply.frame)
            if last:
                body += reply.terminator
            message = {"type": "http.response.body", "body": body, "more_body": not last}
            await asyncio.wait_for(send(message), SEND_TIMEOUT_S)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await events([], reply.opening)
        while not self._left:
            self._news.clear()
            self._hungry = True
            if not (request.outputs or request.finished):
                await self._news.wait()
            self._hungry = False
            done = request.finished and len(request.outputs) <= _CHUNK_OUTPUTS
            outputs = [request.outputs.popleft() for _ in range(min(len(request.outputs), _CHUNK_OUTPUTS))]
            try:
                await events(outputs, partial(reply.chunks, outputs))
            except (asyncio.TimeoutError, OSError):
                raise
            except Exception as error:  # the status has gone, so the stream itself must say it
                request.error = as_api_error(error)
                done = True
            if done:
                refusal = _refusal(request)
                return await events([], partial(reply.failure, refusal) if refusal else reply.closing, True)
            self._news.clear()
            gather_s = 0 if request.finished or len(outputs) == _CHUNK_OUTPUTS else _GATHER_S
            with suppress(asyncio.TimeoutError):  # only the request's end wakes it sooner
                await asyncio.wait_for(self._news.wait(), gather_s)

    async def _encoded(
        self,
        outputs: Sequence[TokenOutput],
        objects: Callable[[], Iterable[Json]],
        frame: Callable[[Json, str], str] = lambda _, encoded: encoded,
    ) -> bytes:
        """Encodes the objects that tell of `outputs` as JSON."""

        def encode(dumps: Callable[[Json], str]) -> bytes:
            return "".join(frame(one, dumps(one)) for one in objects()).encode()

        def bit_by_bit(one: Json) -> str:
            """Encodes in parts, since one call would hold the interpreter's lock throughout."""
            return "".join(takewhile(lambda _: not self._left, _JSON.iterencode(one)))

        if sum(1 + len(output.logprob.top) for output in outputs if output.logprob) <= _FEW_LOGPROBS:
            return encode(_JSON.encode)
        return await asyncio.to_thread(encode, bit_by_bit)


def _refusal(request: Request) -> ApiError | None:
    """Returns its error as a client gets it."""
    return as_api_error(request.error) if request.error else None
