"""What a request may ask of an answer, from Python, the command line or HTTP. The names are those of OpenAI's API."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from dsa_edge.bundle.manifest import SamplingDefaults
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.runtime.errors import RequestError

DEFAULT_CALL_MODE = "dense"  # a call may move something
DEFAULT_MAX_TOKENS = 256
MAX_TOOLS = 64
MAX_TOP_LOGPROBS = 20
_MOST_PRIORITY = 2**31
_MAX_BIASES = 1024
_MAX_STOP_TOKENS = 1024
# The most tokens that a thought may have, by `reasoning_effort`.
THOUGHT_BUDGETS = {"none": 0, "minimal": 64, "low": 256, "medium": 1024, "high": 4096, "xhigh": 16384, "max": 65536}

Json = dict[str, Any]
Schema = Json | type[BaseModel]
Ignored = Annotated[Any, Field(description="Accepted and ignored.")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Priority = Annotated[int, Field(ge=-_MOST_PRIORITY, le=_MOST_PRIORITY)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Detail = Literal["auto", "low", "high", "original"]  # of an image. All but "low" are the checkpoint's own setting
Channels = Literal["RGB", "RGBA", "RGBX", "BGR", "BGRA", "BGRX"]  # X is padding


class StrictBody(BaseModel):
    """As in OpenAI's API, null means the default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """It also keeps no more unknown keys than the first, since pydantic would report every one."""
        if not isinstance(data, dict):
            return data
        known, given = _keys_of(cls), without_nulls(data)
        unknown = next((key for key in given if key not in known), None)
        return {key: value for key, value in given.items() if key in known or key == unknown}


@cache
def _keys_of(part: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in part.model_fields.items())


def without_nulls(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


class Function(StrictBody):
    name: Name
    description: str | None = None
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool | None = Field(default=None, exclude=True, description="Refuse a keyword that cannot be enforced.")


class Tool(StrictBody):
    type: Literal["function"]
    function: Function
    _sent: Json | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keeping_its_spelling(cls, data: Any, validate: Any) -> "Tool":
        tool: Tool = validate(data)
        if isinstance(data, dict) and isinstance(data["function"], dict):
            tool._sent = without_nulls(data) | {"function": without_nulls(data["function"])}
        return tool

    @property
    def as_sent(self) -> Json:
        """With its keys in the client's order, since a template may print it whole."""
        return self._sent or self.model_dump(exclude_none=True)


class FunctionName(StrictBody):
    name: str


class NamedTool(StrictBody):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(StrictBody):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(StrictBody):
    """The prompt tells of every tool, so that it stays cached, but only these can be called."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class JsonSchema(StrictBody):
    name: Ignored = None
    description: Ignored = None
    strict: bool | None = Field(default=None, description="The schema is always enforced.")
    schema_: Json = Field(alias="schema")


def schema_format(schema: Any) -> Json:
    """The `response_format` that holds an answer to a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class ResponseFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_llama_cpps_schema(cls, data: Any) -> Any:
        """llama.cpp takes a `schema` beside the type json_object."""
        if isinstance(data, dict) and data.keys() == {"type", "schema"} and data["type"] == "json_object":
            return schema_format(data["schema"]) if data["schema"] else {"type": "json_object"}
        return data

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema")
        return self


Sampled = TypeVar("Sampled", bound="SamplingOptions")


class SamplingOptions(StrictBody):
    temperature: float = Field(default=0, ge=0, description="By default the server's or the bundle's, or else 0.")
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, description="0 or -1 is no limit.")
    min_p: float = Field(default=0, ge=0, le=1, description="A share of the likeliest token's probability.")
    seed: int | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: float = Field(default=1, ge=0.1, le=10)
    repeat_last_n: int = Field(default=-1, ge=-1, description="The latest tokens that it looks at. -1 is all.")
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=_MAX_BIASES
    )
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field(default=[], max_length=_MAX_STOP_TOKENS, fail_fast=True)
    min_tokens: int = Field(default=0, ge=0, description="Nothing stops an answer that has fewer.")
    ignore_eos: bool = Field(default=False, description="Go on past the model's own stop tokens.")
    response_format: ResponseFormat | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_enough(cls, biases: Any) -> Any:
        """pydantic would check every entry before it counts them."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"it may have at most {_MAX_BIASES:,} entries")
        return biases

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def check_length(self, max_tokens: int) -> None:
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens:,}, and the answer may have {max_tokens:,} tokens. Lower it."
            raise RequestError(message, "min_tokens")

    def with_defaults(self: Sampled, defaults: SamplingDefaults | None, server: Json | None = None) -> Sampled:
        """Fills what the request leaves unsaid with the server's values, or else the bundle's."""
        usual = (defaults.model_dump(exclude_none=True) if defaults else {}) | (server or {})
        values = {key: value for key, value in usual.items() if key not in self.model_fields_set}
        return self.model_copy(update=values)


class ImageOptions(StrictBody):
    image_rate: float | None = Field(default=None, gt=0, le=1, description="The share of each image's tokens to keep.")
    image_bits: int | None = Field(default=None, ge=8, le=16, description="The depth of images stored in 16 bits.")
    image_tolerance: float = Field(
        default=0, ge=0, le=255, description="Levels by which a tile may differ from the last frame's, and be reused."
    )


class ChatOptions(StrictBody):
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = Field(default=False, description="Go on with the last message's text.")
    add_generation_prompt: bool | None = Field(default=None, description="By default, unless a message is continued.")

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        return tools


def _as_count(logprobs: Any) -> Any:
    """True asks for each token's own logprob and no others, and False for none."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class Options(SamplingOptions, ChatOptions, ImageOptions):
    """The keywords of `generate` and `stream`. Those that a request over HTTP has too have the same ranges there."""

    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=1)
    raw: bool = False  # the prompt is text to continue
    reuse_cache: bool = False  # skip the start that the prompt shares with a cached one
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(_as_count)] = None  # of the likeliest tokens, beside each
    priority: Priority = 0
    mode: str | None = None
    profile: str | None = None
    thought_mode: str | None = None
    call_mode: str = DEFAULT_CALL_MODE
    image_detail: Detail = "auto"  # of an image that does not give its own
    image_channels: Annotated[Channels, BeforeValidator(lambda given: str(given).upper())] = "RGB"  # of an array

    @classmethod
    def of_keywords(
        cls,
        temperature: float | None = None,
        schema: Schema | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        logit_bias: dict[int, float] | None = None,
        **others: Any,
    ) -> "Options":
        """Validates Python's keywords. It is greedy until it is given a temperature, whatever the bundle's is."""
        if unknown := others.keys() - cls.model_fields.keys():
            raise TypeError(f"There is no option {min(unknown)!r}.")
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        if schema is not None:
            others["response_format"] = schema_format(schema)
        if isinstance(tool_choice, str) and tool_choice not in ("none", "auto", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        others["temperature"] = temperature or 0
        others["tool_choice"] = tool_choice
        others["logit_bias"] = {str(token): bias for token, bias in (logit_bias or {}).items()}
        others["tools"] = [_as_tool(tool) for tool in tools or ()]
        try:
            return cls.model_validate(others, strict=False)
        except ValidationError as error:
            raise DsaEdgeError(f"An option is invalid: {explain(error)}.") from error


def _as_tool(tool: Any) -> Any:
    """A function alone stands for the tool that wraps it."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
