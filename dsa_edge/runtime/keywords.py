"""Python's keyword arguments, as the options that an HTTP request has."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.runtime.answer import Schema
from dsa_edge.runtime.images.framing import Detail
from dsa_edge.runtime.images.parts import Channels
from dsa_edge.runtime.options import (
    DEFAULT_CALL_MODE,
    ChatOptions,
    ImageOptions,
    Json,
    Priority,
    SamplingOptions,
    TopLogprobs,
    schema_format,
)

DEFAULT_MAX_TOKENS = 256
_CHOICES = ("none", "auto", "required")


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
        if isinstance(tool_choice, str) and tool_choice not in _CHOICES:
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
