"""Python's keyword arguments, as the options that an HTTP request has."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.runtime.answer import Schema
from dsa_edge.runtime.images.framing import Detail
from dsa_edge.runtime.images.parts import Channels
from dsa_edge.runtime.options import ChatOptions, ImageOptions, Json, SamplingOptions, schema_format, without_nulls
from dsa_edge.runtime.sampling import Sampler

_CHOICES = ("none", "auto", "required")


class Options(SamplingOptions, ChatOptions, ImageOptions):
    image_detail: Detail = "auto"  # of an image that does not give its own
    image_channels: Annotated[Channels, BeforeValidator(lambda given: str(given).upper())] = "RGB"  # of an array

    @classmethod
    def of_keywords(
        cls,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        schema: Schema | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        logit_bias: dict[int, float] | None = None,
        **others: Any,
    ) -> "Options":
        """The first four may go past the limits of OpenAI's API."""
        if unknown := others.keys() - cls.model_fields.keys():
            raise TypeError(f"There is no option {min(unknown)!r}.")
        Sampler(temperature, top_k or 0, 1.0 if top_p is None else top_p, seed)
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        if schema is not None:
            others["response_format"] = schema_format(schema)
        if isinstance(tool_choice, str) and tool_choice not in _CHOICES:
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        others |= {"tool_choice": tool_choice, "logit_bias": {str(key): b for key, b in (logit_bias or {}).items()}}
        others["tools"] = [_as_tool(tool) for tool in tools or ()]
        try:
            options = cls.model_validate(others, strict=False)
        except ValidationError as error:
            raise DsaEdgeError(f"An option is invalid: {explain(error)}.") from error
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return options.model_copy(update=without_nulls(sampling))


def _as_tool(tool: Any) -> Any:
    """A function alone stands for the tool that wraps it."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
