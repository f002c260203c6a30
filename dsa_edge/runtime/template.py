"""A checkpoint's chat template, rendered in Jinja's sandbox as transformers renders it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NoReturn, TypeAlias

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, Field

from dsa_edge.errors import DsaEdgeError

Messages: TypeAlias = Sequence[Mapping[str, Any]]

CONTINUE = "continue_final_message"  # a variable, with which the text ends where the last message's does

_PROBE = "CONTENTOFATURN"
CHAT_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]}'


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str


class Chat(BaseModel):
    """A conversation in a user's file."""

    messages: list[Message] = Field(min_length=1)

    def as_messages(self) -> Messages:
        return [message.model_dump() for message in self.messages]


class TemplateRefusedError(DsaEdgeError):
    """The template raised an error on these messages."""


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training, and adds nothing to it."""

    tags = {"generation"}  # noqa: RUF012  (as Jinja declares it)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        names = {**tokens, "raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise DsaEdgeError(
                f"The chat template does not parse, at line {error.lineno}: {error.message} "
                "Correct it in the checkpoint."
            ) from error
        self._wants_parts = False
        self._wants_parts = not self._shows(_PROBE) and self._shows([{"type": "text", "text": _PROBE}])

    def _shows(self, content: Any) -> bool:
        """Whether the template shows such content. Some vision models' take it only as a list of parts."""
        with suppress(TemplateRefusedError):
            return _PROBE in self.render([{"role": "user", "content": content}], True)
        return False

    def render(self, messages: Messages, answer_follows: bool, variables: Mapping[str, Any] | None = None) -> str:
        """Renders a conversation. `variables` are the template's other inputs, such as `tools`."""
        if not (variables and variables.get(CONTINUE)):
            return self._render(messages, answer_follows, variables)
        end = secrets.token_hex(8)
        last = dict(messages[-1])
        content = last.get("content")
        if isinstance(content, list):
            last["content"] = [*content, {"type": "text", "text": f"{end} "}]
        else:
            last["content"] = f"{content or ''}{end} "
        text, found, rest = self._render([*messages[:-1], last], False, variables).rpartition(end)
        if not found:
            raise TemplateRefusedError("The model's chat template drops the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()  # as a template that trims the message would

    def _render(self, messages: Messages, answer_follows: bool, variables: Mapping[str, Any] | None) -> str:
        try:
            messages = [in_parts(message) for message in messages] if self._wants_parts else messages
            fixed = {"messages": messages, "add_generation_prompt": answer_follows}
            return self._template.render({"tools": None, "documents": None, **(variables or {}), **fixed})
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusedError(
                f"The model's chat template refused these messages: {str(error).rstrip('.'):.500}. "
                "Change them, or send a raw prompt."
            ) from error


def in_parts(message: Mapping[str, Any], image: str | None = None) -> Mapping[str, Any]:
    """Turns a message's content into a list of parts. `image` is the text that stands for an image in it."""
    content = message.get("content")
    if not isinstance(content, str):
        return message
    texts = content.split(image) if image else [content]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return {**message, "content": [part for part in parts if part.get("text") != ""] or parts}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own filter, which escapes HTML in a way that no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
