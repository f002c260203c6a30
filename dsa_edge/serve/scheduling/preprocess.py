"""From a request's body to its tokens and its grammar's text. The client controls the cost, so a worker does it."""

import json
import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from dsa_edge.bundle.store import TextAssets
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.answer_plan import AnswerPlan, GrammarSource
from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.fork_server import ask_owner
from dsa_edge.runtime.grammar import GrammarMatcher, Vocabulary
from dsa_edge.runtime.images.parts import ImageInput, question_of, take_images
from dsa_edge.runtime.images.reader import NO_IMAGES, Shown
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.tokenizer import Tokenizer, TooManyTokensError
from dsa_edge.serve.protocol.errors import ApiError, of_validation, too_large, unsupported
from dsa_edge.serve.protocol.requests import (
    MAX_BODY_BYTES,
    MAX_IMAGES,
    MAX_MESSAGES,
    ChatRequest,
    CompletionRequest,
    Conversation,
    TokenizeChat,
    TokenizeText,
)
from dsa_edge.serve.protocol.responses import ResponseCreateEvent, ResponsesRequest
from dsa_edge.serve.request_policy.policy import turns_of

MAX_NESTING = 48

_NOT_READ_LATER = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_NOT_READ_LATER |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "response_format"}
_NOT_READ_LATER |= set(Conversation.model_fields)
_IMAGE_URL = re.compile(rb'url"\s{0,99}:\s{0,99}"data:[^"]*')

Parsed = TypeVar("Parsed")


class VocabularyNeededError(RequestError):
    """The vocabulary is to be loaded where every worker will share it, and the call made again."""


class Preprocessed(NamedTuple):
    request: ChatRequest | CompletionRequest  # with only what sampling and the reply read
    tokens: list[int]
    turns: list[list[str]]  # for the policy
    grammar: GrammarSource | None
    plan: AnswerPlan
    shown: Shown | None = None  # `tokens` then have one for each image


class Preprocessor:
    """The workers' state."""

    def __init__(
        self,
        text: TextAssets,
        template_tokens: dict[str, str],
        context: int,
        vocabulary: Vocabulary,
        reads_images: bool = False,
    ) -> None:
        self._reads_images = reads_images
        self._tokenizer, self._context, self.vocabulary = Tokenizer(text, template_tokens), context, vocabulary
        self._encoder = ChatEncoder(self._tokenizer)
        self.matcher: GrammarMatcher | None = None

    def chat(self, source: bytes | ChatRequest) -> Preprocessed:
        request = _validated(ChatRequest.model_validate, source) if isinstance(source, bytes) else source
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages, images = self._with_images_taken(request)
        tokens = self._fitting(self._encoded(messages, request, self._context), "messages")
        room = min(request.most_tokens(self._context), self._context - len(tokens))
        plan = AnswerPlan.of_text(request).in_chat(request, self._encoder, tokens, room)
        turns = turns_of([(message.role, message.text) for message in request.messages])
        return Preprocessed(
            _slimmed(request),
            tokens,
            turns,
            self._grammar(plan),
            plan,
            Shown(images, question_of(messages)) if images else None,
        )

    def responses(self, body: bytes) -> Preprocessed:
        return self.chat(_validated(lambda parsed: ResponsesRequest.model_validate(parsed).as_chat(ask_owner), body))

    def response_event(self, body: bytes) -> Preprocessed:
        return self.chat(_validated(lambda parsed: ResponseCreateEvent.model_validate(parsed).as_chat(ask_owner), body))

    def relaxed_grammar(self, plan: AnswerPlan) -> GrammarSource | None:
        return plan.relaxed_grammar(self.vocabulary)

    def completion(self, body: bytes) -> Preprocessed:
        request = _validated(CompletionRequest.model_validate, body)
        prompt, size = request.prompt, self.vocabulary.size
        if request.echo and (request.logprobs is not None or not isinstance(prompt, str)):
            raise unsupported("echo", "it works with a prompt of text, and without logprobs")
        tokens = self._fitting(self.text_tokens(prompt, self._context) if isinstance(prompt, str) else prompt, "prompt")
        if not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(f"The prompt has a token outside 0 to {size - 1}.", "prompt")
        text = prompt if isinstance(prompt, str) else "".join(self._tokenizer.decode_stream(tokens))
        plan = AnswerPlan.of_text(request)
        return Preprocessed(_slimmed(request), tokens, [[text]], self._grammar(plan), plan)

    def tokenize(self, body: bytes) -> bytes:
        """The body of the reply."""
        request = _validated(_tokenize_request, body)
        tokens = self.text_tokens(request.prompt) if isinstance(request, TokenizeText) else self.chat_tokens(request)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": self._context}
        return json.dumps(reply, separators=(",", ":")).encode()

    def chat_tokens(self, request: Conversation, limit: int | None = None) -> list[int]:
        if any(message.images for message in request.messages):
            raise unsupported("image_url", "an image's tokens are chosen as it is encoded, so count them in a reply")
        return self._encoded([message.as_turn() for message in request.messages], request, limit)

    def _with_images_taken(self, request: ChatRequest) -> tuple[list[Json], list[ImageInput]]:
        if (count := sum(message.images for message in request.messages)) and not self._reads_images:
            raise ApiError(NO_IMAGES, "messages", "unsupported_parameter")
        if count > MAX_IMAGES:
            refusal = f"The request has {count:,} images, and the limit is {MAX_IMAGES}. Send fewer."
            raise ApiError(refusal, "messages", "too_many_images")
        try:
            return take_images([message.as_turn() for message in request.messages], bits=request.image_bits)
        except DsaEdgeError as error:
            raise ApiError(str(error), "messages", "invalid_image") from error

    def _encoded(self, messages: list[Json], request: Conversation, limit: int | None) -> list[int]:
        if not self._tokenizer.has_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            return self._encoder.encode(messages, request, limit)
        except RequestError:
            raise
        except TooManyTokensError as error:
            raise self._too_long("far more", "messages") from error
        except (DsaEdgeError, RecursionError) as error:
            raise ApiError(str(error), "messages", "template_error") from error

    def text_tokens(self, prompt: str, limit: int | None = None) -> list[int]:
        try:
            self._check_characters(len(prompt))
            return self._tokenizer.encode_raw(prompt, limit)
        except TooManyTokensError as error:
            raise self._too_long("far more", "prompt") from error

    def token_bytes(self) -> list[bytes]:
        return list(map(self.vocabulary.bytes_of, range(self.vocabulary.size)))

    def _grammar(self, plan: AnswerPlan) -> GrammarSource | None:
        if (plan.guided or plan.may_call) and not self.vocabulary.loaded:
            raise VocabularyNeededError("The vocabulary is not loaded.")
        return plan.grammar(self.vocabulary)

    def _check_characters(self, count: int) -> None:
        if count > self._context * self._tokenizer.longest_token:
            raise TooManyTokensError

    def _fitting(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError("The prompt is empty. Give some text.", param)
        if len(tokens) > self._context:
            raise self._too_long(f"{len(tokens):,}", param)
        return tokens

    def _too_long(self, count: str, param: str) -> ApiError:
        message = f"The context holds {self._context:,} tokens, and the prompt has {count}. Shorten it."
        return ApiError(message, param, "context_length_exceeded")


def _validated(validate: Callable[[Any], Parsed], body: bytes) -> Parsed:
    try:
        return validate(_parsed(body))
    except ValidationError as error:
        findings = error.errors(include_url=False, include_input=False)
        raise of_validation([{**finding, "loc": ("body", *finding["loc"])} for finding in findings]) from None


def _tokenize_request(parsed: Any) -> TokenizeText | TokenizeChat:
    """Chooses the kind by its keys, so that a refusal is about what was sent."""
    is_chat = isinstance(parsed, dict) and parsed.get("messages") is not None
    return TokenizeChat.model_validate(parsed) if is_chat else TokenizeText.model_validate(parsed)


def _parsed(body: bytes) -> Any:
    images = islice(_IMAGE_URL.finditer(body), MAX_MESSAGES)
    if len(body) > MAX_BODY_BYTES and len(body) - sum(url.end() - url.start() for url in images) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES, "That leaves out its images' data: URLs. Shorten it")
    too_deep = ApiError(f"The body nests deeper than the limit of {MAX_NESTING} levels.", code="invalid_json")
    try:
        level = [parsed := from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        invalid = ApiError(f"The body is not valid JSON: {error}.", code="invalid_json")
        raise too_deep if "recursion" in str(error) else invalid from error
    for _ in range(MAX_NESTING + 1):
        if not (holders := [item for item in level if type(item) in (dict, list)]):
            return parsed
        level = [item for holder in holders for item in (holder.values() if type(holder) is dict else holder)]
    raise too_deep


def _slimmed(request: ChatRequest | CompletionRequest) -> ChatRequest | CompletionRequest:
    """The rest may be a megabyte of small objects, which the daemon would stall to unpickle."""
    return request.model_copy(update=dict.fromkeys(type(request).model_fields.keys() & _NOT_READ_LATER))
