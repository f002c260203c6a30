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

DEFAULT_MAX_TOKENS = 256
MAX_TOOLS = 64
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
_MOST_PRIORITY = 2**31
_MAX_BIASES = 1024
_MAX_STOP_TOKENS = 1024
# The most tokens that the reasoning may have, by `reasoning_effort`.
REASONING_BUDGETS = {"none": 0, "minimal": 64, "low": 256, "medium": 1024, "high": 4096, "xhigh": 16384, "max": 65536}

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
Overflow = Literal["error", "drop-oldest"]  # what becomes of a conversation that outgrows the context
Channels = Literal["RGB", "RGBA", "RGBX", "BGR", "BGRA", "BGRX"]  # X is padding
Body = TypeVar("Body", bound="StrictBody")


class StrictBody(BaseModel):
    """A JSON object that refuses unknown keys. As in OpenAI's API, null means the default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """Drops nulls, and all unknown keys but the first, since pydantic would report every one."""
        if not isinstance(data, dict):
            return data
        known = _keys_of(cls)
        given = without_nulls(data)
        unknown = next((key for key in given if key not in known), None)
        return {key: value for key, value in given.items() if key in known or key == unknown}

    @classmethod
    def shared_with(cls: type[Body], other: "StrictBody", **values: Any) -> Body:
        """Makes one from the fields of the same name that `other` was given, and `values`. It validates nothing."""
        shared = {name: getattr(other, name) for name in other.model_fields_set & cls.model_fields.keys()}
        return cls.model_construct(**shared | values)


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
        """The tool with its keys in the client's order, since a template may print it whole."""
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
    """The tools that may be called. The prompt still tells of all, so that it stays cached."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class JsonSchema(StrictBody):
    name: Ignored = None
    description: Ignored = None
    strict: bool | None = Field(default=None, description="The schema is always enforced.")
    schema_: Json = Field(alias="schema")


def schema_format(schema: Any) -> Json:
    """Returns the `response_format` that holds an answer to a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class ResponseFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_llama_cpps_schema(cls, data: Any) -> Any:
        """Takes a `schema` beside the type json_object, as llama.cpp does."""
        if isinstance(data, dict) and data.keys() == {"type", "schema"} and data["type"] == "json_object":
            return schema_format(data["schema"]) if data["schema"] else {"type": "json_object"}
        return data

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema")
        return self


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
        default={}, max_length=_MAX_BIASES
    )
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field(default=[], max_length=_MAX_STOP_TOKENS, fail_fast=True)
    min_tokens: int = Field(default=0, ge=0, description="Nothing stops an answer that has fewer.")
    ignore_eos: bool = Field(default=False, description="Go on past the model's own stop tokens.")
    response_format: ResponseFormat | None = None
    guided_choice: list[Stop] = Field(default=[], max_length=MAX_CHOICES, description="The answer is one of these.")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_enough(cls, biases: Any) -> Any:
        """Counts the entries first, since pydantic would check every one before it does."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"it may have at most {_MAX_BIASES:,} entries")
        return biases

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def with_defaults(self: Body, defaults: SamplingDefaults | None, server: Json | None = None) -> Body:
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
    """Takes True for each token's own logprob and no others, and False for none."""
    if isinstance(logprobs, bool):
        return 0 if logprobs else None
    return logprobs


class Options(SamplingOptions, ChatOptions, ImageOptions):
    """What a request is prepared from. These are Python's keywords, and an HTTP body is turned into them."""

    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=1)
    raw: bool = False  # the prompt is text to continue
    reuse_cache: bool = False  # skip the start that the prompt shares with a cached one
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(_as_count)] = None  # of the likeliest tokens, beside each
    priority: Priority | None = None  # lower goes first. It is 0 unless a policy's rule says
    on_overflow: Overflow = "error"
    mode: str | None = None
    profile: str | None = None
    adapter: str | None = None
    thought_mode: str | None = None
    call_mode: str | None = None
    image_detail: Detail = "auto"  # of an image that does not give its own
    image_channels: Annotated[Channels, BeforeValidator(lambda given: str(given).upper())] = "RGB"  # of an array

    def check_length(self) -> None:
        if self.min_tokens > self.max_tokens:
            lengths = f"min_tokens is {self.min_tokens:,}, and the answer may have {self.max_tokens:,} tokens"
            raise RequestError(f"{lengths}. Lower it.", "min_tokens")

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
    """Wraps a bare function as a tool."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
