"""What Python's `generate` and `stream` return."""

import asyncio
import json
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from pydantic import ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.runtime.engine.request_state import Request, TokenOutput, Usage
from dsa_edge.runtime.engine.thread import Engine
from dsa_edge.runtime.options import Json, Schema
from dsa_edge.runtime.sampling import Logprob

READ_AHEAD = 8  # tokens that are written for a stream before it waits for its reader


class Answer(str):
    """An answer's text, which also carries the rest of it."""

    reasoning: str  # if the model wrote any
    tool_calls: list[Json]  # in OpenAI's form
    logprobs: list[Logprob]  # of every token, if they were asked for
    usage: Usage
    _schema: Schema | None

    @property
    def parsed(self) -> Any:
        """The JSON that `schema` asked for, as an instance if that was a pydantic model."""
        if self._schema is None or self.usage.finish_reason != "stop" or self.tool_calls:
            raise DsaEdgeError("This answer is not whole JSON. Give a schema, and enough max_tokens to finish in.")
        try:
            return json.loads(self) if isinstance(self._schema, dict) else self._schema.model_validate_json(str(self))
        except ValidationError as error:  # a validator may ask more than its JSON schema says
            raise DsaEdgeError(f"The answer follows the schema, but not its validators: {explain(error)}.") from error

    @property
    def message(self) -> Json:
        """The answer as a message, to append to the conversation."""
        extra = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": str(self), **{key: value for key, value in extra.items() if value}}


class _Doorbell:
    """Lets the engine's thread wake a stream's reader, which is a thread or a task. It takes no lock."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rings = SimpleQueue[None]()
        self._wake_task: Callable[[], object] | None = None
        self.for_each_output = True

    def ring(self) -> None:
        if not (self.for_each_output or self._request.finished):
            return
        if self._rings.empty():
            self._rings.put(None)
        if wake_task := self._wake_task:
            with suppress(RuntimeError):  # its loop has closed
                wake_task()

    def wait(self, ready: Callable[[], object]) -> None:
        while not ready():
            self._rings.get()
        if self._request.finished:
            self._rings.put(None)  # for another thread that waits, or for the wait that a signal handler interrupted

    async def wait_async(self, ready: Callable[[], object]) -> None:
        rung = asyncio.Event()
        self._wake_task = partial(asyncio.get_running_loop().call_soon_threadsafe, rung.set)
        try:
            while not ready():
                await rung.wait()
                rung.clear()
        finally:
            self._wake_task = None


class Stream(Iterator[str], AsyncIterator[str]):
    """Yields an answer's text in pieces of whole characters, to `for` or to `async for`, in any thread."""

    def __init__(self, request: Request, engine: Engine, schema: Schema | None, model: object) -> None:
        """Submits the request. `model` is kept for as long as the stream is, since its engine ends with it."""
        self.usage = request.usage
        self._request = request
        self._engine = engine
        self._schema = schema
        self._model = model
        self._read: list[TokenOutput] = []
        self._doorbell = _Doorbell(request)
        request.read_ahead = READ_AHEAD
        request.wake = self._doorbell.ring
        self._cancel = weakref.finalize(self, _cancel, request, engine)
        engine.submit(request)

    def __next__(self) -> str:
        while output := self._next_output():
            if output.text:
                return output.text
        raise StopIteration

    async def __anext__(self) -> str:
        self._engine.check_usable()
        while True:
            await self._doorbell.wait_async(self._has_news)
            output = self._take()
            if output is None:
                raise StopAsyncIteration
            if output.text:
                return output.text

    def outputs(self) -> Iterator[TokenOutput]:
        """Yields each token's `text`, `reasoning` and `logprob`, in the place of the text alone."""
        return iter(self._next_output, None)

    def finish(self) -> Answer:
        """Waits for the rest of the answer, and returns the whole of it."""
        self._doorbell.for_each_output = False
        self._request.read_ahead = None
        self._engine.wake()
        self._wait(lambda: self._request.finished)
        while self._take():
            pass
        return self.answer

    @property
    def answer(self) -> Answer:
        """The answer, as far as it has been read."""
        answer = Answer("".join(output.text for output in self._read))
        answer.reasoning = "".join(output.reasoning for output in self._read)
        answer.logprobs = [output.logprob for output in self._read if output.logprob]
        answer.tool_calls = list(self._request.tool_calls)
        answer.usage = self.usage
        answer._schema = self._schema
        return answer

    def cancel(self) -> None:
        """Ends the answer within a token, or a chunk of prefill. Any thread may call it."""
        self._cancel()

    def close(self) -> None:
        """Ends the answer, waits until its `usage` is final, and drops what has not been read."""
        self._cancel()
        if not self._engine.forked:
            self._doorbell.wait(lambda: self._request.finished)
        self._request.outputs.clear()

    def _next_output(self) -> TokenOutput | None:
        if not self._request.outputs:
            self._wait(self._has_news)
        return self._take()

    def _has_news(self) -> bool:
        return bool(self._request.outputs) or self._request.finished

    def _wait(self, ready: Callable[[], object]) -> None:
        self._engine.check_usable()
        try:
            self._doorbell.wait(ready)
        except BaseException:  # as from Ctrl-C
            self._cancel()
            raise

    def _take(self) -> TokenOutput | None:
        """Returns the next output, once there is one or the answer is done. After the last, it raises any error."""
        request = self._request
        if not request.outputs:
            if request.error:
                raise request.error
            return None
        self._read.append(request.outputs.popleft())
        if len(request.outputs) >= READ_AHEAD - 1:  # it may have paused
            self._engine.wake()
        return self._read[-1]


def _cancel(request: Request, engine: Engine) -> None:
    request.cancelled = True
    engine.wake()
