"""The requests' bodies. A key that is not listed is refused, since it might have changed the answer."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from dsa_edge.runtime.options import (
    MAX_TOOLS,
    ChatOptions,
    Detail,
    Ignored,
    ImageOptions,
    Json,
    Options,
    Overflow,
    Priority,
    SamplingOptions,
    StrictBody,
    TopLogprobs,
    schema_format,
    without_nulls,
)
from dsa_edge.serve.protocol.errors import ApiError

MAX_MESSAGES = 1024
MAX_IMAGES = 512
MAX_TEXTS = 2048  # to embed
MAX_BODY_BYTES = 1 << 20
MAX_BYTES_WITH_IMAGES = 16 << 20
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_REPEAT_LAST_N = 64  # llama.cpp's default
# Parameters that we lack, each with the value at which it does nothing. Any other value is refused by name.
_NO_EFFECT: Json = {
    "bad_words": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "grammar": "",
    "id_slot": -1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "mirostat": 0,
    "n_keep": 0,
    "n_probs": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "tfs_z": 1,
    "timings_per_token": False,
    "top_n_sigma": -1,
    "typ_p": 1,
    "typical_p": 1,
    "use_beam_search": False,
    "xtc_probability": 0,
}
# Each of these tunes a sampler above, and so does nothing while that is off.
_TUNING = {
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "mirostat_eta",
    "mirostat_tau",
    "xtc_threshold",
}


def _translated(body: Json) -> Json:
    """Translates llama.cpp's and vLLM's own parameters into ours, so that their clients work unchanged."""
    body = {key: value for key, value in body.items() if key not in _TUNING and _NO_EFFECT.get(key) != value}
    if "repeat_penalty" in body:
        body.setdefault("repeat_last_n", _REPEAT_LAST_N)
        _replace(body, "repeat_penalty", "repetition_penalty", body["repeat_penalty"])
    for name in ("json_schema", "guided_json"):
        if name in body:
            _replace(body, name, "response_format", schema_format(body[name]))
    wanted = body.get("structured_outputs")
    if isinstance(wanted, dict) and wanted.keys() == {"json"}:
        _replace(body, "structured_outputs", "response_format", schema_format(wanted["json"]))
    if isinstance(wanted, dict) and wanted.keys() == {"choice"}:
        _replace(body, "structured_outputs", "guided_choice", wanted["choice"])
    return body


def _replace(body: Json, theirs: str, ours: str, value: Any) -> None:
    del body[theirs]
    if body.setdefault(ours, value) != value:
        raise ApiError(f"{theirs} and {ours} set the same thing differently. Give one of them.", theirs)


def _not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("it must be 1 or more, or -1 for no limit")
    return limit


TokenLimit = Annotated[int, Field(ge=-1, description="-1 is no limit but the context."), AfterValidator(_not_zero)]
Verbosity = Annotated[Literal["low", "medium", "high"] | None, Field(description="Accepted and ignored.")]


class LenientBody(StrictBody):
    """Ignores unknown keys, since clients send an answer back whole, with keys of their own."""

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
        """Takes the URL alone, with any detail beside it, as many clients give it."""
        if isinstance(data, dict) and isinstance(data.get("image_url"), str):
            return data | {"image_url": {"url": data["image_url"], "detail": data.get("detail")}}
        return data


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


def _as_text(arguments: Any) -> Any:
    """Takes parsed arguments too, which some clients send a call back with."""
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
        """Takes a bare string among the parts, as Frigate sends its text."""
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
        """Returns the message as the runtime takes it."""
        others = self.model_dump(include={"name", "tool_calls", "tool_call_id"})
        others["reasoning_content"] = self.reasoning_content or (isinstance(self.reasoning, str) and self.reasoning)
        content = self.model_dump(include={"content"})["content"] if self.images else self.text
        return {"role": self.role, "content": content, **{key: value for key, value in others.items() if value}}


class StreamOptions(StrictBody):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class SparsityParams(StrictBody):
    """A client's choice of sparsity and adapter. Each also has a header: X-DSA-Mode, X-DSA-Rate and so on."""

    mode: str | None = None
    rate: float | None = None
    attention_budget: int | None = None
    profile: str | None = Field(default=None, description="Empty is the bundle's own calibration.")
    adapter: str | None = Field(default=None, description="One that /v1/models lists. Empty is none.")


class RequestOptions(SparsityParams, SamplingOptions, ImageOptions):
    """What every route that generates takes."""

    model: str = Field("", description="An adapter's name chooses it. Any other means the model that is served.")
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
        return _translated(without_nulls(data)) if isinstance(data, dict) else data


class GenerationRequest(RequestOptions):
    max_tokens: TokenLimit | None = None
    n_predict: int | None = Field(default=None, ge=-2, description="As in llama.cpp. 0 only caches the prompt.")
    n: Literal[1] = 1

    def _options(self, context: int, limit: int, **values: Any) -> Options:
        """Returns the options, given the limit by OpenAI's parameters. As in llama.cpp, `n_predict` wins over that."""
        if self.n_predict is not None:
            limit = self.n_predict
        max_tokens = context if limit < 0 else limit
        return Options.shared_with(self, max_tokens=max_tokens, reuse_cache=self.cache_prompt, **values)


class Conversation(ChatOptions):
    messages: list[ChatCompletionMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: TokenLimit | None = None
    on_overflow: Overflow | None = Field(default=None, description="By default the server's --on-overflow.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    prediction: Ignored = None
    verbosity: Verbosity = None

    def as_options(self, context: int) -> Options:
        limit = self.max_completion_tokens or self.max_tokens or -1
        return self._options(context, limit, logprobs=self.top_logprobs if self.logprobs else None)


class CompletionRequest(GenerationRequest):
    prompt: str | Annotated[list[int], Field(fail_fast=True)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    def as_options(self, context: int) -> Options:
        return self._options(context, self.max_tokens or max(_COMPLETION_TOKENS, self.min_tokens), raw=True)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported")
        return prompt[0]


class EmbeddingRequest(StrictBody):
    model: Ignored = None
    input: Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)] | str
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, description="Only the embedder's own is taken.")
    user: Ignored = None

    @field_validator("input", mode="before")
    @classmethod
    def _not_tokens(cls, given: Any) -> Any:
        """Refuses tokens. Clients make them with OpenAI's tokenizer, so they would embed some other text."""
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send text and not tokens, which in LangChain is check_embedding_ctx_length=False")
        return given


class TokenizeText(StrictBody):
    model: Ignored = None
    prompt: str


class TokenizeChat(Conversation):
    model: Ignored = None
