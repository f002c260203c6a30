"""Sends a job's reply as it comes, and cancels the job when its client leaves."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from dsa_edge.serve.engine import Engine
from dsa_edge.serve.replies import Reply
from dsa_edge.serve.tools import Json

SEND_TIMEOUT_S = 30.0  # for a client that has stopped reading
_GATHER_S = 0.015  # tokens that come faster share a chunk, since each wake-up takes the interpreter from the engine
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Delivery(Response):
    def __init__(self, engine: Engine, reply: Reply) -> None:
        """Submits the job."""
        super().__init__()
        self._engine, self._reply, self._job = engine, reply, reply.job
        self._news, self._hungry = asyncio.Event(), False
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if self._hungry or reply.job.done:
                self._hungry = False
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._news.set)

        self._job.wake = wake
        engine.submit(self._job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(
            self._stream(send) if self._reply.streams else self._whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(asyncio.TimeoutError, OSError):
                    sending.result()
        finally:
            self._engine.cancel(self._job)
            self._job.wake = lambda: None  # or the two would keep each other, and a grammar, alive
            self._news.set()  # before Python 3.12, wait_for can swallow the cancellation
            sending.cancel()
            leaving.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        error = self._job.error
        await (error.response() if error else JSONResponse(self._reply.whole(self._job.pieces)))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        job, reply = self._job, self._reply

        async def events(chunks: Iterable[Json], last: str = "") -> None:
            text = "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks) + last
            message = {"type": "http.response.body", "body": text.encode(), "more_body": not last}
            await asyncio.wait_for(send(message), SEND_TIMEOUT_S)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await events(reply.opening())
        while not job.cancelled:
            self._news.clear()
            self._hungry = True
            if not (job.pieces or job.done):
                await self._news.wait()
            self._hungry, done = False, job.done
            await events(reply.chunks([job.pieces.popleft() for _ in range(len(job.pieces))]))
            if done:
                return await events([job.error.body()] if job.error else reply.closing(), "data: [DONE]\n\n")
            self._news.clear()
            with suppress(asyncio.TimeoutError):  # only the job's end wakes it sooner
                await asyncio.wait_for(self._news.wait(), 0 if job.done else _GATHER_S)
