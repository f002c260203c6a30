"""A request's results as the objects and events of /v1/responses."""

import json
import secrets
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

from dsa_edge.runtime.engine.request_state import TokenOutput
from dsa_edge.runtime.options import Json
from dsa_edge.serve.frontend.replies import ChatReply
from dsa_edge.serve.frontend.sockets import SocketState
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.responses import ResponseStore

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesReply(ChatReply):
    """The events of a response. A whole reply is the last one's response, so the two cannot differ."""

    prefix = "resp"
    terminator = b""

    def __init__(self, store: ResponseStore, socket: SocketState | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._store = store
        self._socket = socket
        self._numbers = count()
        self._output: list[Json] = []
        self._open: Json | None = None  # the item that is being written
        self._texts = list[str]()
        self._entries = list[Json]()
        self._id = f"resp_{secrets.token_hex(12)}"

    def whole(self, outputs: Sequence[TokenOutput]) -> Json:
        *_, last = chain(self.chunks(outputs), self.closing())
        response: Json = last["response"]
        return response

    def frame(self, event: Json, encoded: str) -> str:
        return f"event: {event['type']}\n{super().frame(event, encoded)}"

    def opening(self) -> Iterator[Json]:
        return (self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress"))

    def chunks(self, outputs: Sequence[TokenOutput]) -> Iterator[Json]:
        if reasoning := "".join(output.reasoning for output in outputs):
            yield from self._write("reasoning", reasoning)
        entries = self._logprobs([output.logprob for output in outputs if output.logprob])["content"]
        self._entries += entries
        if text := "".join(output.text for output in outputs):
            yield from self._write("message", text, logprobs=entries)

    def closing(self) -> Iterator[Json]:
        is_cut = self.request.finish_reason == "length"
        status = "incomplete" if is_cut and self.request.max_tokens else "completed"
        if not (self.request.tool_calls or (self._open and self._open["type"] == "message") or is_cut):
            yield from self._write("message", "", logprobs=[])
        yield from self._close(status)
        for call in self.request.tool_calls:
            item = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]}
            place = {"item_id": item["id"], "output_index": len(self._output)}
            yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, **call["function"])
            yield self._item_event("done", item | {"status": "completed"})
        self._keep()
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        final = {"incomplete_details": details, "usage": self._usage(), **self._ours()}
        yield self._event(status, response=self._response(status) | final)

    def failure(self, error: ApiError) -> Iterator[Json]:
        body = error.body()["error"]
        failure = body | {"code": _failure_code(error)}
        yield self._event("failed", response=self._response("failed") | {"error": failure})
        yield {**body, "type": "error", "sequence_number": next(self._numbers), "error": body}

    def _keep(self) -> None:
        """Stores the response. One with `store: false` is kept only on a WebSocket, until that closes."""
        assert self.parsed.to_store
        response = self.parsed.to_store._replace(output=json.dumps(self._output).encode())
        if self.parsed.settings["store"]:
            self._store.put(self._id, response)
        elif self._socket:
            self._store.put(self._id, response._replace(socket=self._socket))
            self._socket.on_close = self._store.forget

    def _write(self, kind: str, text: str, **extra: object) -> Iterator[Json]:
        if not (self._open and self._open["type"] == kind):
            yield from self._close("completed")
            if kind == "reasoning":
                self._open = {"type": kind, "id": f"rs_{secrets.token_hex(12)}", "summary": []}
            else:
                self._open = {"type": kind, "id": f"msg_{secrets.token_hex(12)}", "role": "assistant"}
            yield self._item_event("added", self._open | {"content": [], "status": "in_progress"})
            yield self._event("content_part.added", **self._place(), part=self._content(kind, "", []))
        self._texts.append(text)
        yield self._event(f"{_PARTS[kind]}.delta", **self._place(), delta=text, **extra)

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            part = self._content(item["type"], "".join(self._texts), self._entries)
            said = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._event(f"{part['type']}.done", **self._place(), **said)
            yield self._event("content_part.done", **self._place(), part=part)
            yield self._item_event("done", item | {"content": [part], "status": status})
            self._open = None
            self._texts = []

    def _content(self, kind: str, text: str, entries: list[Json]) -> Json:
        extra = {"annotations": [], "logprobs": entries} if kind == "message" else {}
        return {"type": _PARTS[kind], "text": text, **extra}

    def _place(self) -> Json:
        return {"item_id": self._open and self._open["id"], "output_index": len(self._output), "content_index": 0}

    def _item_event(self, stage: str, item: Json) -> Json:
        event = self._event(f"output_item.{stage}", output_index=len(self._output), item=item)
        if stage == "done":
            self._output.append(item)
        return event

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        head = {key: value for key, value in self._head.items() if key != "created"}
        head |= {"id": self._id, "object": "response", "created_at": self._head["created"], "status": status}
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        sampling = self.parsed.options.model_dump(include={"temperature", "top_p"})
        return {**head, "output": list(self._output), **unset, **self.parsed.settings, **sampling, "metadata": {}}

    def _usage(self) -> Json:
        usage = super()._usage()
        computed = usage["prompt_tokens"] - self.request.usage.cached_tokens
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": computed},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }


def _failure_code(error: ApiError) -> str:
    """Returns the nearest of the few codes that a response may have. The `error` event after it has our own."""
    if error.status >= 500:
        return "server_error"
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_image" if error.code == "invalid_image" else "invalid_prompt"
