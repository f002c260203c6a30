"""Parses a request's body, and preprocesses its prompt. The client controls the cost, so a worker does it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic_core import from_json

from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.options import Body, Json, Options, Overflow
from dsa_edge.runtime.prompts import Preprocessed, Preprocessor
from dsa_edge.serve.protocol.errors import ApiError, of_validation, too_large, unsupported
from dsa_edge.serve.protocol.requests import (
    MAX_BODY_BYTES,
    MAX_IMAGES,
    MAX_MESSAGES,
    ChatRequest,
    CompletionRequest,
    Conversation,
    SparsityParams,
    TokenizeChat,
    TokenizeText,
)
from dsa_edge.serve.protocol.responses import ResponsesRequest, StoredResponse
from dsa_edge.serve.request_policy.policy import turns_of
from dsa_edge.serve.workers.fork_server import ask_owner

MAX_NESTING = 48

# The plan stands for these. They may be a megabyte of small objects, which the daemon would stall to unpickle.
_PLANNED: Json = {"tools": [], "chat_template_kwargs": {}, "response_format": None}
_IMAGE_URL = re.compile(rb'url"\s{0,99}:\s{0,99}"data:[^"]*')

ImageTokens: TypeAlias = Mapping[int, int] | None  # as `Preprocessor.preprocess` takes them


@dataclass
class ParsedRequest:
    """What the daemon needs of a body, to make its request and to reply."""

    preprocessed: Preprocessed
    options: Options
    sparsity: SparsityParams
    stream: bool
    include_usage: bool
    model: str
    turns: list[list[str]] = field(default_factory=list)  # for the policy
    echo: str = ""  # that a completion's text begins with
    text_offset: int = 0  # of a completion's first token
    settings: Json = field(default_factory=dict)  # that a reply of /v1/responses repeats
    to_store: StoredResponse | None = None  # what there is to keep of that, but for its output


class RequestParser(Preprocessor):
    """The workers' state, with a method for each route."""

    def __init__(self, on_overflow: Overflow, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_overflow = on_overflow  # for a request that does not say
        self.encoder = ChatEncoder(self.tokenizer)  # now, so that the workers share it

    def chat(self, body: bytes, image_tokens: ImageTokens) -> ParsedRequest:
        return self._chat(parse_body(ChatRequest, body), image_tokens)

    def responses(self, body: bytes, image_tokens: ImageTokens, kind: type[ResponsesRequest]) -> ParsedRequest:
        with _validating():
            request = kind.model_validate(_from_json(body))
            items = request.conversation_items(ask_owner)
            chat = request.as_chat(items)
        parsed = self._chat(chat, image_tokens)
        parsed.settings = request.settings(parsed.options.on_overflow)
        parsed.to_store = request.to_store(items, parsed.preprocessed.dropped)
        return parsed

    def completion(self, body: bytes, _: ImageTokens) -> ParsedRequest:
        request = parse_body(CompletionRequest, body)
        prompt = request.prompt
        if request.echo and (request.logprobs is not None or not isinstance(prompt, str)):
            raise unsupported("echo", "it works with a prompt of text, and without logprobs")
        parsed = self._parsed(request, request.as_options(self.context), prompt)
        text = prompt if isinstance(prompt, str) else "".join(self.tokenizer.decode_stream(prompt))
        parsed.turns = [[text]]
        parsed.echo = text if request.echo else ""
        parsed.text_offset = len(prompt)
        return parsed

    def token_count(self, body: bytes) -> bytes:
        """Returns the body of the reply of /tokenize."""
        data = _from_json(body)
        is_chat = isinstance(data, dict) and data.get("messages") is not None  # so a refusal is about what was sent
        with _validating():
            request = TokenizeChat.model_validate(data) if is_chat else TokenizeText.model_validate(data)
        if isinstance(request, TokenizeText):
            options = Options(raw=True)
            tokens = self.tokenize(request.prompt, options)
        elif any(message.images for message in request.messages):
            raise unsupported("image_url", "an image's tokens are chosen as it is encoded, so count them in a reply")
        else:
            options = Options.shared_with(request)
            tokens = self.tokenize(self._messages(request), options)
        if tokens is None:
            raise self._too_long(options)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": self.context}
        return json.dumps(reply, separators=(",", ":")).encode()

    def token_bytes(self) -> list[bytes]:
        return list(map(self.vocabulary.bytes_of, range(self.vocabulary.size)))

    def _chat(self, request: ChatRequest, image_tokens: ImageTokens) -> ParsedRequest:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = request.as_options(self.context)
        options.on_overflow = request.on_overflow or self._on_overflow
        parsed = self._parsed(request, options, self._messages(request), image_tokens)
        parsed.turns = turns_of([(message.role, message.text) for message in request.messages])
        return parsed

    def _messages(self, request: Conversation) -> list[Json]:
        if not self.tokenizer.has_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        count = sum(message.images for message in request.messages)
        if count > MAX_IMAGES and self.architecture.vision:
            refusal = f"The request has {count:,} images, and the limit is {MAX_IMAGES}. Send fewer."
            raise ApiError(refusal, "messages", "too_many_images")
        return [message.as_turn() for message in request.messages]

    def _parsed(
        self, request: ChatRequest | CompletionRequest, options: Options, prompt: Any, image_tokens: ImageTokens = None
    ) -> ParsedRequest:
        return ParsedRequest(
            self.preprocess(prompt, options, self.context, image_tokens),
            options.model_copy(update=_PLANNED),
            SparsityParams.shared_with(request),
            request.stream,
            request.stream_options.include_usage,
            request.model,
        )


def parse_body(kind: type[Body], body: bytes) -> Body:
    with _validating():
        return kind.model_validate(_from_json(body))


@contextmanager
def _validating() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        findings = error.errors(include_url=False, include_input=False)
        raise of_validation([{**finding, "loc": ("body", *finding["loc"])} for finding in findings]) from None


def _from_json(body: bytes) -> Any:
    images = islice(_IMAGE_URL.finditer(body), MAX_MESSAGES)
    if len(body) > MAX_BODY_BYTES and len(body) - sum(url.end() - url.start() for url in images) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES, "That leaves out its images' data: URLs. Shorten it")
    too_deep = ApiError(f"The body nests deeper than the limit of {MAX_NESTING} levels.", code="invalid_json")
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        invalid = ApiError(f"The body is not valid JSON: {error}.", code="invalid_json")
        raise too_deep if "recursion" in str(error) else invalid from error
    level = [data]
    for _ in range(MAX_NESTING + 1):
        holders = [item for item in level if type(item) in (dict, list)]
        if not holders:
            return data
        level = [item for holder in holders for item in (holder.values() if type(holder) is dict else holder)]
    raise too_deep
