"""A request's results as OpenAI's chat completions, completions and responses, whole or in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

from dsa_edge.runtime.engine.request_state import Request, TokenOutput
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.sampling import Logprob
from dsa_edge.serve.frontend.middleware import SocketState
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.parser import ParsedRequest
from dsa_edge.serve.protocol.responses import ResponseStore

_FIGURES = ["activation_rate", "bits_per_weight", "tokens_per_s", "tokens_per_step", "bytes_per_token", "first_token_s"]
_FIGURES += ["joules", "joules_per_token", "preemptions", "dropped_messages"]
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class Reply(ABC):
    prefix: str
    objects: tuple[str, str]  # of the whole, and of a chunk
    terminator = b"data: [DONE]\n\n"

    def __init__(self, parsed: ParsedRequest, request: Request, head: Json, token_bytes: Sequence[bytes]) -> None:
        """`head` names the model, in every object."""
        self.parsed = parsed
        self.request = request
        self._token_bytes = token_bytes
        self._offset = parsed.text_offset
        self._head = {"id": f"{self.prefix}-{request.id}", "created": int(time.time()), **head}
        if request.adapter:
            self._head["model"] = request.adapter.name

    def whole(self, outputs: Sequence[TokenOutput]) -> Json:
        choice = self._choice(self._whole(outputs), outputs, self.request.finish_reason)
        return {**self._head, "object": self.objects[0], "choices": [choice], "usage": self._usage(), **self._ours()}

    def opening(self) -> Iterator[Json]:
        return (self._chunk([self._choice(part)]) for part in self._opening())

    def chunks(self, outputs: Sequence[TokenOutput]) -> Iterator[Json]:
        if any(output.text or output.logprob or output.reasoning for output in outputs):
            yield self._chunk([self._choice(self._part(outputs), outputs)])

    def failure(self, error: ApiError) -> Iterator[Json]:
        """Yields how a stream ends when its request fails."""
        yield error.body()

    def frame(self, event: Json, encoded: str) -> str:
        return f"data: {encoded}\n\n"

    def closing(self) -> Iterator[Json]:
        for index, call in enumerate(self.request.tool_calls):
            yield self._chunk([self._choice({"delta": {"tool_calls": [{"index": index, **call}]}})])
        yield self._chunk([self._choice(self._part(()), (), self.request.finish_reason)]) | self._ours()
        if self.parsed.include_usage:
            yield self._chunk([]) | {"usage": self._usage()} | self._ours()

    @abstractmethod
    def _whole(self, outputs: Sequence[TokenOutput]) -> Json: ...

    @abstractmethod
    def _opening(self) -> list[Json]: ...

    @abstractmethod
    def _part(self, outputs: Sequence[TokenOutput]) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[Logprob]) -> Json: ...

    def _choice(self, content: Json, outputs: Sequence[TokenOutput] = (), finish_reason: str | None = None) -> Json:
        entries = [output.logprob for output in outputs if output.logprob]
        logprobs = self._logprobs(entries) if self.parsed.options.logprobs is not None and outputs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.parsed.include_usage else {}
        return {**self._head, "object": self.objects[1], "choices": choices, **usage}

    def _usage(self) -> Json:
        usage = self.request.usage
        reasoning = self.request.output_processor.reasoning_tokens if self.request.output_processor else 0
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": len(usage.tokens),
            "total_tokens": usage.prompt_tokens + len(usage.tokens),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _ours(self) -> Json:
        request = self.request
        selection = request.selection
        profile = selection.sparsity.profile
        ours = {name: getattr(request.usage, name) for name in _FIGURES} | {
            "queue_s": request.waited_s,
            "rate": request.rate,
            "attention_budget": selection.sparsity.attention_budget,
            "profile": profile.name if profile else None,
            "adapter": request.adapter.name if request.adapter else None,
            "rule": selection.rule,
            "cooldown": selection.cooldown,
            "drift": selection.stepped_up,
            "priority": request.priority,
        }
        if request.images:
            ours["image_tokens"] = request.usage.image_tokens
            ours["encoded_frames"] = request.usage.encoded_frames
            ours["image_rate"] = request.images.rate
        return {"dsa_edge": ours}

    def _spelled(self, token: int) -> str:
        return self._token_bytes[token].decode(errors="backslashreplace")


class ChatReply(Reply):
    prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def _whole(self, outputs: Sequence[TokenOutput]) -> Json:
        text = _text(outputs)
        calls = self.request.tool_calls
        content: Json = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        if reasoning := _reasoning(outputs):
            content["reasoning_content"] = reasoning
        return {"message": {"role": "assistant", "refusal": None, **content}}

    def _opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _part(self, outputs: Sequence[TokenOutput]) -> Json:
        delta = {"content": _text(outputs), "reasoning_content": _reasoning(outputs)}
        return {"delta": {key: text for key, text in delta.items() if text}}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._spelled(token), "logprob": logprob, "bytes": list(self._token_bytes[token])}

        content = [entry(e.token, e.logprob) | {"top_logprobs": [entry(*other) for other in e.top]} for e in entries]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def _whole(self, outputs: Sequence[TokenOutput]) -> Json:
        return {"text": self.parsed.echo + _text(outputs)}

    def _opening(self) -> list[Json]:
        return [{"text": self.parsed.echo}] if self.parsed.echo else []

    def _part(self, outputs: Sequence[TokenOutput]) -> Json:
        return {"text": _text(outputs)}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes[entry.token])  # characters begun
        return {
            "tokens": [self._spelled(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._spelled(t): p for t, p in (*e.top, (e.token, e.logprob))} for e in entries],
            "text_offset": offsets,
        }


def _reasoning(outputs: Sequence[TokenOutput]) -> str:
    return "".join(output.reasoning for output in outputs)


def _text(outputs: Sequence[TokenOutput]) -> str:
    return "".join(output.text for output in outputs)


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
        if reasoning := _reasoning(outputs):
            yield from self._write("reasoning", reasoning)
        entries = self._logprobs([output.logprob for output in outputs if output.logprob])["content"]
        self._entries += entries
        if text := _text(outputs):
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
