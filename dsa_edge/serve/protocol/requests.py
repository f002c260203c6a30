"""The requests' bodies. A key that is not listed is refused, since it might have changed the answer."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from dsa_edge.runtime.options import (
    MAX_TOOLS,
    ChatOptions,
    Detail,
    Ignored,
    ImageOptions,
    Json,
    Priority,
    SamplingOptions,
    StrictBody,
    TopLogprobs,
    without_nulls,
)
from dsa_edge.serve.protocol.dialects import translated

MAX_MESSAGES = 1024
MAX_IMAGES = 512
MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES = 1 << 20, 16 << 20
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


def _not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("it must be 1 or more, or -1 for no limit")
    return limit


TokenLimit = Annotated[int, Field(ge=-1, description="-1 is no limit but the context."), AfterValidator(_not_zero)]
Verbosity = Annotated[Literal["low", "medium", "high"] | None, Field(description="Accepted and ignored.")]


class LenientBody(StrictBody):
    """Clients send an answer back whole, with keys of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientBody):
    type: Literal["text"]
    text: str


class RefusalPart(LenientBody):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def holding_the_image(url: str) -> str:
    if url[:5].lower() != "data:":
        raise ValueError("the server fetches no address and opens no path, so send the image as a data: URL")
    return url


class ImageUrl(LenientBody):
    url: Annotated[str, AfterValidator(holding_the_image)] = Field(description="A data: URL, in base64.")
    detail: Detail = "auto"


class ImagePart(LenientBody):
    type: Literal["image_url"]
    image_url: ImageUrl

    @model_validator(mode="before")
    @classmethod
    def _of_a_string(cls, data: Any) -> Any:
        """Many clients give the URL alone, with any detail beside it."""
        if isinstance(data, dict) and isinstance(data.get("image_url"), str):
            return data | {"image_url": {"url": data["image_url"], "detail": data.get("detail")}}
        return data


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


def _as_text(arguments: Any) -> Any:
    """Some clients send a call back with the arguments that they parsed."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


Arguments = Annotated[str, BeforeValidator(_as_text)]


class FunctionCall(LenientBody):
    name: str
    arguments: Arguments = ""


class ToolCall(LenientBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatCompletionMessage(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], Field(max_length=MAX_MESSAGES, fail_fast=True)] | str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Any = Field(default=None, description="Another name for reasoning_content.")
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_TOOLS)
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _strings_as_parts(cls, content: Any) -> Any:
        """Frigate puts its text behind its images as a bare string."""
        if not isinstance(content, list) or len(content) > MAX_MESSAGES:
            return content
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content or self.refusal
        return "\n".join(part.text for part in self.content if not isinstance(part, ImagePart)) or self.refusal

    @property
    def images(self) -> int:
        return 0 if isinstance(self.content, str) else sum(isinstance(part, ImagePart) for part in self.content)

    def as_turn(self) -> Json:
        """As the runtime takes it."""
        others = self.model_dump(include={"name", "tool_calls", "tool_call_id"})
        others["reasoning_content"] = self.reasoning_content or (isinstance(self.reasoning, str) and self.reasoning)
        content = self.model_dump(include={"content"})["content"] if self.images else self.text
        return {"role": self.role, "content": content, **{key: value for key, value in others.items() if value}}


class StreamOptions(StrictBody):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class SparsityParams(StrictBody):
    """Each also has a header: X-DSA-Mode, X-DSA-Rate and so on."""

    mode: str | None = None
    rate: float | None = None
    attention_budget: int | None = None
    profile: str | None = Field(default=None, description="Empty is the bundle's own calibration.")


class RequestOptions(SparsityParams, SamplingOptions, ImageOptions):
    """What every route that generates takes."""

    model: str = Field("", description="Any name means the model that is served.")
    priority: Priority | None = Field(default=None, description="Lower goes first. It is 0 unless a rule says.")
    cache_prompt: bool = Field(default=True, description="Start from a cached prompt. The answer is the same.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    @model_validator(mode="before")
    @classmethod
    def _in_our_terms(cls, data: Any) -> Any:
        return translated(without_nulls(data)) if isinstance(data, dict) else data


class GenerationRequest(RequestOptions):
    max_tokens: TokenLimit | None = None
    n_predict: int | None = Field(default=None, ge=-2, description="As in llama.cpp. 0 only caches the prompt.")
    n: Literal[1] = 1

    @property
    @abstractmethod
    def _token_limit(self) -> int:
        """The limit by OpenAI's parameters, or their default."""

    def most_tokens(self, context: int) -> int:
        """The longest that the answer may be. As in llama.cpp, `n_predict` wins."""
        limit = self._token_limit if self.n_predict is None else self.n_predict
        return context if limit < 0 else limit


class Conversation(ChatOptions):
    messages: list[ChatCompletionMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    prediction: Ignored = None
    verbosity: Verbosity = None

    @property
    def _token_limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens or -1


class CompletionRequest(GenerationRequest):
    prompt: str | Annotated[list[int], Field(fail_fast=True)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def _token_limit(self) -> int:
        return self.max_tokens or max(_COMPLETION_TOKENS, self.min_tokens)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported")
        return prompt[0]


class TokenizeText(StrictBody):
    model: Ignored = None
    prompt: str


class TokenizeChat(Conversation):
    model: Ignored = None
