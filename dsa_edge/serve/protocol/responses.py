"""The body of /v1/responses, as the chat that it stands for, and the responses that it may go on from."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from dsa_edge.runtime.options import (
    MAX_TOOLS,
    Detail,
    Effort,
    Function,
    Ignored,
    Json,
    JsonSchema,
    Overflow,
    StrictBody,
    TopLogprobs,
    schema_format,
    without_nulls,
)
from dsa_edge.runtime.recent import Recent
from dsa_edge.serve.protocol.errors import ApiError, unsupported
from dsa_edge.serve.protocol.requests import (
    MAX_MESSAGES,
    Arguments,
    ChatRequest,
    LenientBody,
    RequestOptions,
    Verbosity,
    holding_the_image,
)

MAX_STORED_BYTES = 32 << 20
_ENTRY_BYTES = 512  # that Python's own objects add to each stored response
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "text", "tool_choice", "tools"}
_ECHOED |= {"max_tool_calls", "previous_response_id", "store"}
_OVERFLOWS = {"auto": "drop-oldest", "disabled": "error", None: None}  # by `truncation`
_Summary = Annotated[Literal["auto", "concise", "detailed"] | None, Field(description="Accepted and ignored.")]


class Part(LenientBody):
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = Field(default="", validate_default=True)
    detail: Detail = "auto"

    @model_validator(mode="before")
    @classmethod
    def _of_an_object(cls, data: Any) -> Any:
        """Takes the URL as a chat's part has it too, as some clients give it."""
        holder = data.get("image_url") if isinstance(data, dict) else None
        if not isinstance(holder, dict):
            return data
        detail = holder.get("detail", data.get("detail"))
        return without_nulls(data | {"image_url": holder.get("url"), "detail": detail})

    @field_validator("image_url")
    @classmethod
    def _of_an_image(cls, url: str, info: ValidationInfo) -> str:
        return holding_the_image(url) if info.data.get("type") == "input_image" else url

    def in_chat(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}
        return {"type": "text", "text": self.text or self.refusal}


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def _content(content: Parts | str) -> list[Json] | str:
    """Returns the content as a chat's message has it."""
    if isinstance(content, str):
        return content
    parts = [part.in_chat() for part in content]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


class Item(LenientBody):
    """One of an earlier response's output, a message, or a tool's result. Each type has some of these keys."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | str = ""
    summary: Parts | str = ""
    call_id: str = ""
    name: str = ""
    arguments: Arguments = ""
    output: Parts | str = ""


_ITEMS = TypeAdapter(list[Item])


class _OfAFunction(StrictBody):
    type: Literal["function"]


class FunctionTool(Function, _OfAFunction):
    """A tool whose type is checked first, so that a hosted tool is refused for what it is."""

    # These matter only to hosted tools: the search for tools, and calls from code.
    allowed_callers: Ignored = Field(default=None, exclude=True)
    defer_loading: Ignored = Field(default=None, exclude=True)
    output_schema: Ignored = Field(default=None, exclude=True)


class ChosenTool(_OfAFunction):
    name: str

    def in_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class ChosenTools(StrictBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS)

    def in_chat(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [tool.in_chat() for tool in self.tools]}}


class PlainFormat(StrictBody):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None


class TextOptions(StrictBody):
    format: PlainFormat | SchemaFormat = Field(default=PlainFormat(type="text"), discriminator="type")
    verbosity: Verbosity = None


class ReasoningOptions(StrictBody):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(
        default=None, description="current_turn drops earlier turns' reasoning. Otherwise the template decides."
    )
    mode: str | None = Field(default=None, description="Accepted and ignored.")
    summary: _Summary = None
    generate_summary: _Summary = None


class StoredResponse(NamedTuple):
    previous_id: str | None
    input: bytes  # a JSON list of the items that come after that one's
    output: bytes = b"[]"
    socket: object = None  # the WebSocket that it lasts as long as, if its request said `store: false`


class ResponseStore(Recent[StoredResponse]):
    """Keeps the recent responses by their ids, in memory alone, for `previous_response_id`.

    Nothing lists or returns them, and an id cannot be guessed, so only the client that got one can go on from it.
    """

    def __init__(self) -> None:
        super().__init__(MAX_STORED_BYTES, lambda response: len(response.input) + len(response.output) + _ENTRY_BYTES)

    def forget(self, socket: object) -> None:
        """Forgets the responses that were kept only while that WebSocket was open."""
        self.drop(lambda response: response.socket is socket)

    def history(self, response_id: str | None) -> list[bytes] | None:
        """Returns the conversation up to that response's end, as JSON lists of items. None if any is forgotten."""
        latest_first = []
        while response_id is not None:
            response = self.get(response_id)
            if response is None:
                return None
            latest_first += [response.output, response.input]
            response_id = response.previous_id
        return latest_first[::-1]


class ResponsesRequest(RequestOptions):
    input: Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] | str = Field(default=[])
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = Field(default={})
    include: list[str] = Field(default=[], max_length=16)
    top_logprobs: TopLogprobs = 0
    background: Literal[False] = False
    store: bool = Field(default=True, description="Keep its items in memory, for previous_response_id.")
    previous_response_id: str | None = Field(default=None, max_length=128)
    conversation: Any = Field(default=None, description="Refused.")
    truncation: Literal["auto", "disabled"] | None = Field(default=None, description="auto drops the oldest messages.")
    max_tool_calls: int | None = Field(default=None, ge=0, description="It limits hosted tools, and there are none.")
    storage_routing: Ignored = None

    @property
    def _generates(self) -> bool:
        """Whether it wants an answer, and not only its prompt cached."""
        return not (isinstance(self.prompt_cache_options, dict) and self.prompt_cache_options.get("prewarm"))

    def conversation_items(self, history: Callable[[str], list[bytes] | None]) -> list[Item]:
        """Returns the stored items that it goes on from, and then its own. `history` is `ResponseStore.history`."""
        if self.conversation is not None:
            raise unsupported("conversation", "give previous_response_id, or send the earlier items in input")
        earlier = [] if self.previous_response_id is None else history(self.previous_response_id)
        if earlier is None:
            message = "That response is unknown, or has been forgotten. Send the earlier items in input."
            raise ApiError(message, "previous_response_id", "previous_response_not_found")
        if not (earlier or self._items or self.instructions):
            raise ApiError("The input is empty. Give some text, or a message.", "input")
        return [item for stored in earlier for item in _ITEMS.validate_json(stored)] + self._items

    def as_chat(self, items: list[Item]) -> ChatRequest:
        """Returns the chat that it stands for, given its `conversation_items`."""
        shared = {*RequestOptions.model_fields, "parallel_tool_calls", "chat_template_kwargs", "top_logprobs"}
        values = self.model_dump(include=shared, exclude_unset=True, by_alias=True)
        functions = [t.model_dump(exclude={"type"}, exclude_unset=True) | {"strict": t.strict} for t in self.tools]
        values |= {
            "messages": self._messages(items)[0],
            "on_overflow": _OVERFLOWS[self.truncation],
            "max_completion_tokens": self.max_output_tokens,
            "n_predict": None if self._generates else 0,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.in_chat(),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
        }
        form = self.text.format
        if isinstance(form, SchemaFormat):
            values["response_format"] = schema_format(form.schema_)
        elif form.type != "text":
            values["response_format"] = {"type": form.type}
        return ChatRequest.model_validate(values)

    def settings(self, on_overflow: Overflow) -> Json:
        """Returns the settings that a response repeats."""
        truncation = "auto" if on_overflow == "drop-oldest" else "disabled"
        return self.model_dump(include=_ECHOED, by_alias=True) | {"truncation": truncation}

    def to_store(self, items: list[Item], dropped: Collection[int]) -> StoredResponse:
        """Returns what to keep of it. If messages were dropped, it starts a new chain, so that none grows for ever."""
        if not dropped:
            return StoredResponse(self.previous_response_id, _ITEMS.dump_json(self._items, exclude_defaults=True))
        _, owners = self._messages(items)
        kept = [items[index] for index, message in owners.items() if message not in dropped]
        return StoredResponse(None, _ITEMS.dump_json(kept, exclude_defaults=True))

    @property
    def _items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _messages(self, items: list[Item]) -> tuple[list[Json], dict[int, int]]:
        """Returns items as messages, and the index of each item's message.

        Reasoning, the text after it and the calls after that are one message.
        """
        owners: dict[int, int] = {}
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn(*filled: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, filled)):
                messages.append({"role": "assistant"})
            return messages[-1]

        latest_question = max((index for index, item in enumerate(items) if item.role == "user"), default=0)
        for index, item in enumerate(items):
            if item.type == "reasoning":
                if index < latest_question and self.reasoning.context == "current_turn":
                    continue
                reasoning = _content(item.content or item.summary)
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
            elif item.type == "function_call":
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                turn().setdefault("tool_calls", []).append(call)
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            elif item.role == "assistant":
                turn("content")["content"] = _content(item.content)
            elif item.role:
                messages.append({"role": item.role, "content": _content(item.content)})
            else:
                param = f"input[{index - len(items) + len(self._items)}]"
                raise unsupported(param, "a message needs a role, and no item can be named by its id")
            owners[index] = len(messages) - 1
        return list(map(without_nulls, messages)), owners


class ResponseCreateEvent(ResponsesRequest):
    """The same request as a WebSocket's message, whose reply is always streamed."""

    type: Literal["response.create"]
    generate: bool = True

    @property
    def _generates(self) -> bool:
        return self.generate and super()._generates

    def as_chat(self, items: list[Item]) -> ChatRequest:
        return super().as_chat(items).model_copy(update={"stream": True})
