"""Answers /v1/embeddings. One worker process does all of it, a text at a time, at a lower priority than chats."""

import asyncio
import base64
import json
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.errors import AbortedError, RequestError
from dsa_edge.runtime.sentence_encoder import WORK_BYTES, Embedder, find_graph
from dsa_edge.serve.protocol.errors import ApiError, unsupported
from dsa_edge.serve.protocol.parser import parse_body
from dsa_edge.serve.protocol.requests import EmbeddingRequest
from dsa_edge.serve.workers.pool import Deadline, Worker, WorkerPool, WorkLimitError

_CALL_S = 60.0  # for a body's tokens, or one text's embedding. Half of it may be the processor's time
_NICER = 10

Result = TypeVar("Result")


class _Texts(NamedTuple):
    tokens: list[bytes]  # each text's, as INT32, since the daemon would stall to unpickle so many numbers
    in_base64: bool


class Embeddings:
    """Owns the embedder's worker. Requests take turns at each text, so a query does not wait for a whole manual."""

    def __init__(self, folder: Path, queue: int) -> None:
        find_graph(folder)
        self._name = folder.absolute().name
        self._queue = queue
        self._requests = 0
        self._pool = WorkerPool(partial(_load, folder.absolute()), WORK_BYTES)
        self._thread = ThreadPoolExecutor(1, "embeddings")
        self._worker: Worker | None = None

    def start(self) -> None:
        self._pool.check()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    async def answer(self, body: bytes, has_left: Callable[[], bool]) -> bytes:
        """Returns the body of the reply."""
        if self._requests > self._queue:
            message = f"The queue for embeddings is full, at {self._queue} requests. Try again shortly."
            raise ApiError(message, code="queue_full", status=429, retry_s=1)
        self._requests += 1
        try:
            texts = await self._in_worker(has_left, _tokenize, body)
            items = [
                await self._in_worker(has_left, _item, index, tokens, texts.in_base64)
                for index, tokens in enumerate(texts.tokens)
            ]
        finally:
            self._requests -= 1
        count = sum(len(np.frombuffer(tokens, np.int32)) for tokens in texts.tokens)
        rest = {"object": "list", "model": self._name, "usage": {"prompt_tokens": count, "total_tokens": count}}
        return b'{"data": [%s], %s' % (b",".join(items), json.dumps(rest).encode().removeprefix(b"{"))

    def _in_worker(
        self, has_left: Callable[[], bool], function: Callable[..., Result], *arguments: Any
    ) -> Awaitable[Result]:
        if has_left():
            raise AbortedError("The request was abandoned.")
        return asyncio.wrap_future(self._thread.submit(self._call, function, *arguments))

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Keeps one worker for as long as it lives, since the pool would replace it after each long text."""
        if self._worker and not self._worker.look():
            self._pool.release(self._worker)
            self._worker = None
        self._worker = self._worker or self._pool.lease()
        try:
            return self._worker.call(Deadline.after(_CALL_S), function, *arguments)
        except WorkLimitError as error:
            raise ApiError(f"Embedding the input {error}. Shorten its texts.", "input", error.code) from None


def _load(folder: Path) -> Embedder:
    try:
        embedder = Embedder(folder)
    except DsaEdgeError as error:
        raise RequestError(str(error)) from None  # the kind that the fork server passes on as it is
    os.nice(_NICER)
    return embedder


def _tokenize(embedder: Embedder, body: bytes) -> _Texts:
    request = parse_body(EmbeddingRequest, body)
    if request.dimensions not in (None, embedder.dimensions):
        raise unsupported("dimensions", f"this embedder gives {embedder.dimensions}, so leave it out")
    texts = []
    for index, text in enumerate([request.input] if isinstance(request.input, str) else request.input):
        param = "input" if isinstance(request.input, str) else f"input[{index}]"
        try:
            tokens = embedder.tokenize(text)
        except DsaEdgeError as error:
            raise ApiError(f"{param} {error}", param, "context_length_exceeded") from None
        if not (text and tokens):
            raise ApiError(f"{param} is empty. Give some text.", param)
        texts.append(np.array(tokens, np.int32).tobytes())
    return _Texts(texts, request.encoding_format == "base64")


def _item(embedder: Embedder, index: int, tokens: bytes, in_base64: bool) -> bytes:
    vector = embedder.embed(np.frombuffer(tokens, np.int32).tolist())
    embedding = base64.b64encode(vector.tobytes()).decode() if in_base64 else [float(str(value)) for value in vector]
    item = {"object": "embedding", "index": index, "embedding": embedding}
    return json.dumps(item, allow_nan=False, separators=(",", ":")).encode()
