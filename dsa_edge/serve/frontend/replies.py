"""A job's results as OpenAI's objects, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from dsa_edge.runtime.engine.request_state import Request, TokenOutput
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.sampling import Logprob
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.requests import ChatRequest, CompletionRequest


class Reply(ABC):
    prefix: str
    objects: tuple[str, str]  # of the whole, and of a chunk
    terminator = b"data: [DONE]\n\n"

    def __init__(
        self,
        request: ChatRequest | CompletionRequest,
        job: Request,
        model: str,
        bytes_of: Callable[[int], bytes],
        fingerprint: str | None = None,
    ) -> None:
        self.job, self.streams, self._bytes_of = job, request.stream, bytes_of
        self._with_usage = request.stream_options.include_usage
        self._with_logprobs = request.logprobs is not None and request.logprobs is not False
        self._echo = str(request.prompt) if isinstance(request, CompletionRequest) and request.echo else ""
        self._offset = len(request.prompt) if isinstance(request, CompletionRequest) else 0
        self._head = {"id": f"{self.prefix}-{job.id}", "created": int(time.time()), "model": model}
        self._head["system_fingerprint"] = fingerprint

    def whole(self, pieces: Sequence[TokenOutput]) -> Json:
        choice = self._choice(self._whole(_text(pieces)), pieces, self.job.finish_reason)
        _add_reasoning(choice, "message", pieces)
        return {**self._head, "object": self.objects[0], "choices": [choice], "usage": self._usage(), **self._ours()}

    def opening(self) -> Iterator[Json]:
        return (self._chunk([self._choice(part)]) for part in self._opening())

    def chunks(self, pieces: Sequence[TokenOutput]) -> Iterator[Json]:
        if any(piece.text or piece.logprob or piece.reasoning for piece in pieces):
            choice = self._choice(self._part(_text(pieces)), pieces)
            _add_reasoning(choice, "delta", pieces)
            yield self._chunk([choice])

    def failure(self, error: ApiError) -> Iterator[Json]:
        """How a stream ends when its job fails."""
        yield error.body()

    def frame(self, event: Json, encoded: str) -> str:
        return f"data: {encoded}\n\n"

    def closing(self) -> Iterator[Json]:
        for index, call in enumerate(self.job.tool_calls):
            yield self._chunk([self._choice({"delta": {"tool_calls": [{"index": index, **call}]}})])
        yield self._chunk([self._choice(self._part(""), (), self.job.finish_reason)]) | self._ours()
        if self._with_usage:
            yield self._chunk([]) | {"usage": self._usage()} | self._ours()

    @abstractmethod
    def _whole(self, text: str) -> Json: ...

    @abstractmethod
    def _opening(self) -> list[Json]: ...

    @abstractmethod
    def _part(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[Logprob]) -> Json: ...

    def _choice(self, content: Json, pieces: Sequence[TokenOutput] = (), finish_reason: str | None = None) -> Json:
        entries = [piece.logprob for piece in pieces if piece.logprob]
        logprobs = self._logprobs(entries) if self._with_logprobs and pieces else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._with_usage else {}
        return {**self._head, "object": self.objects[1], "choices": choices, **usage}

    def _usage(self) -> Json:
        usage, thought = self.job.usage, self.job.output_processor.reasoning_tokens if self.job.output_processor else 0
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": len(usage.tokens),
            "total_tokens": usage.prompt_tokens + len(usage.tokens),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def _ours(self) -> Json:
        names = ["activation_rate", "tokens_per_s", "tokens_per_step", "bytes_per_token", "first_token_s"]
        names += "joules", "joules_per_token", "preemptions"
        names += ["image_tokens", "encoded_frames"] if self.job.images else []
        figures = {name: getattr(self.job.usage, name) for name in names} | {"queue_s": self.job.waited_s}
        selection = self.job.selection
        sparsity = selection.sparsity
        settings = {
            "rate": self.job.rate,
            "attention_budget": sparsity.attention_budget,
            "profile": sparsity.profile.name if sparsity.profile else None,
            "rule": selection.rule,
            "cooldown": selection.cooldown,
            "drift": selection.stepped_up,
            "priority": self.job.priority,
            **({"image_rate": self.job.images.rate} if self.job.images else {}),
        }
        return {"dsa_edge": figures | settings}

    def _spelled(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


class ChatReply(Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _whole(self, text: str) -> Json:
        calls = self.job.tool_calls
        content = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        return {"message": {"role": "assistant", "refusal": None, **content}}

    def _opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _part(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._spelled(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [entry(e.token, e.logprob) | {"top_logprobs": [entry(*other) for other in e.top]} for e in entries]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _whole(self, text: str) -> Json:
        return {"text": self._echo + text}

    def _opening(self) -> list[Json]:
        return [{"text": self._echo}] if self._echo else []

    def _part(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(entry.token))  # characters begun
        return {
            "tokens": [self._spelled(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._spelled(t): p for t, p in (*e.top, (e.token, e.logprob))} for e in entries],
            "text_offset": offsets,
        }


def _add_reasoning(choice: Json, key: str, pieces: Sequence[TokenOutput]) -> None:
    if thought := "".join(piece.reasoning for piece in pieces):
        choice[key]["reasoning_content"] = thought


def _text(pieces: Sequence[TokenOutput]) -> str:
    return "".join(piece.text for piece in pieces)
