"""A request's results as OpenAI's objects, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from dsa_edge.runtime.engine.request_state import Request, TokenOutput
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.sampling import Logprob
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.parser import ParsedRequest

_FIGURES = ["activation_rate", "tokens_per_s", "tokens_per_step", "bytes_per_token", "first_token_s"]
_FIGURES += ["joules", "joules_per_token", "preemptions"]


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

    def whole(self, outputs: Sequence[TokenOutput]) -> Json:
        choice = self._choice(self._whole(_text(outputs)), outputs, self.request.finish_reason)
        _add_reasoning(choice, "message", outputs)
        return {**self._head, "object": self.objects[0], "choices": [choice], "usage": self._usage(), **self._ours()}

    def opening(self) -> Iterator[Json]:
        return (self._chunk([self._choice(part)]) for part in self._opening())

    def chunks(self, outputs: Sequence[TokenOutput]) -> Iterator[Json]:
        if any(output.text or output.logprob or output.reasoning for output in outputs):
            choice = self._choice(self._part(_text(outputs)), outputs)
            _add_reasoning(choice, "delta", outputs)
            yield self._chunk([choice])

    def failure(self, error: ApiError) -> Iterator[Json]:
        """Yields how a stream ends when its request fails."""
        yield error.body()

    def frame(self, event: Json, encoded: str) -> str:
        return f"data: {encoded}\n\n"

    def closing(self) -> Iterator[Json]:
        for index, call in enumerate(self.request.tool_calls):
            yield self._chunk([self._choice({"delta": {"tool_calls": [{"index": index, **call}]}})])
        yield self._chunk([self._choice(self._part(""), (), self.request.finish_reason)]) | self._ours()
        if self.parsed.include_usage:
            yield self._chunk([]) | {"usage": self._usage()} | self._ours()

    @abstractmethod
    def _whole(self, text: str) -> Json: ...

    @abstractmethod
    def _opening(self) -> list[Json]: ...

    @abstractmethod
    def _part(self, text: str) -> Json: ...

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

    def _whole(self, text: str) -> Json:
        calls = self.request.tool_calls
        content = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        return {"message": {"role": "assistant", "refusal": None, **content}}

    def _opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _part(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._spelled(token), "logprob": logprob, "bytes": list(self._token_bytes[token])}

        content = [entry(e.token, e.logprob) | {"top_logprobs": [entry(*other) for other in e.top]} for e in entries]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def _whole(self, text: str) -> Json:
        return {"text": self.parsed.echo + text}

    def _opening(self) -> list[Json]:
        return [{"text": self.parsed.echo}] if self.parsed.echo else []

    def _part(self, text: str) -> Json:
        return {"text": text}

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


def _add_reasoning(choice: Json, key: str, outputs: Sequence[TokenOutput]) -> None:
    if reasoning := "".join(output.reasoning for output in outputs):
        choice[key]["reasoning_content"] = reasoning


def _text(outputs: Sequence[TokenOutput]) -> str:
    return "".join(output.text for output in outputs)
