"""`eval --tasks`: the user's own prompts and expected answers, scored in each mode. It needs no torch."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, StringConstraints, field_validator, model_validator

from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.matching import gives, plain
from dsa_edge.files import read_jsonl
from dsa_edge.ops.step import Sparsity
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.errors import InvalidCallError
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.options import Json, Options
from dsa_edge.runtime.prompts import Prompt, Prompts
from dsa_edge.runtime.template import Message

_EXAMPLE = '{"prompt": "What is the capital of Italy?", "expected": "Rome"}'

_Answer = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class ExpectedCall(BaseModel, extra="forbid"):
    name: str
    arguments: Json = {}


class Task(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    id: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    expected: _Answer | Annotated[list[_Answer], Field(min_length=1)] | None = None  # any one of a list will do
    images: list[Path] = Field(default=[], validation_alias=AliasChoices("images", "image"))
    tools: list[Json] = []
    expected_calls: list[ExpectedCall] | None = None  # in any order. An empty list says that none is right
    match: Literal["contains", "exact"] = "contains"
    max_tokens: int = Field(default=64, ge=1)

    @field_validator("images", mode="before")
    @classmethod
    def _one_or_several(cls, images: Any) -> Any:
        return [images] if isinstance(images, str) else images

    @model_validator(mode="after")
    def _one_question(self) -> "Task":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.expected is None and self.expected_calls is None:
            raise ValueError("give expected, or expected_calls with tools")
        if self.expected_calls is not None and not self.tools:
            raise ValueError("expected_calls needs tools")
        unknown = {call.name for call in self.expected_calls or ()} - self._defaults().keys()
        if unknown:
            raise ValueError(f"expected_calls names {min(unknown)}, which is not among the tools")
        return self

    @property
    def question(self) -> Prompt:
        text = [message.model_dump() for message in self.messages] if self.messages else self.prompt or ""
        return with_images(text, self.images) if self.images else text

    def accepts_calls(self, calls: Sequence[Json]) -> bool:
        """Says whether these are the calls expected. An argument that is left out counts as its default."""
        defaults = self._defaults()

        def whole(name: str, arguments: Json) -> Any:
            return name, _comparable(defaults.get(name, {}) | arguments)

        made = [whole(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        wanted = [whole(call.name, call.arguments) for call in self.expected_calls or ()]
        return all(made.count(call) == wanted.count(call) for call in made + wanted)

    def _defaults(self) -> dict[str, Json]:
        """Returns the defaults of each tool's arguments."""
        try:
            tools = Options.of_keywords(tools=self.tools).tools
        except DsaEdgeError as error:
            raise ValueError(str(error).rstrip(".")) from error
        defaults = {}
        for tool in tools:
            properties = tool.function.parameters.get("properties")
            pairs = properties.items() if isinstance(properties, dict) else ()
            own = {key: part["default"] for key, part in pairs if isinstance(part, dict) and "default" in part}
            defaults[tool.function.name] = own
        return defaults

    def accepts(self, answer: str) -> bool:
        """Says whether the answer's text is right. Case and spacing do not count."""
        if self.expected is None:
            return True
        expected = [self.expected] if isinstance(self.expected, str) else self.expected
        if self.match == "exact":
            return any(plain(text) in (plain(answer), plain(answer).removesuffix(".")) for text in expected)
        return gives(answer, expected, self.prompt or " ".join(message.content for message in self.messages or ()))


@dataclass(frozen=True)
class Miss:
    line: int
    id: str | None
    expected: str | list[str] | None
    answer: str
    expected_calls: list[Json] | None
    calls: list[Json] | None


@dataclass(frozen=True)
class TaskScore:
    correct: int
    total: int
    accuracy: float
    activation_rate: float | None
    bits_per_weight: float | None
    tokens_per_s: float | None
    misses: list[Miss]
    first_token_s: float  # the median
    answer_s: float  # the median, from the request to its last token
    slowest_answer_s: float


def _comparable(value: Any) -> Any:
    """Returns JSON in which text compares as an answer does, and a boolean equals no number."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, str):
        return plain(value)
    return (value,) if isinstance(value, bool) else value


def read_tasks(path: Path, prompts: Prompts, **options: Any) -> dict[int, Task]:
    """Reads tasks by line, and checks each prompt against the context, with these options of `generate`."""
    tasks = dict(read_jsonl(path, Task, _EXAMPLE))
    for line, task in tasks.items():
        task.images = [path.parent / image.expanduser() for image in task.images]
        try:
            prompts.prepare(task.question, Options.of_keywords(tools=task.tools, max_tokens=task.max_tokens, **options))
        except DsaEdgeError as error:
            raise DsaEdgeError(f"{path}, line {line}: {error}") from error
    return tasks


def score_tasks(
    model: Model, tasks: dict[int, Task], sparsity: Sparsity, label: str, progress: Progress = SILENT, **options: Any
) -> TaskScore:
    """Runs the tasks. A start that they share stays cached, as it does in the daemon."""
    model.sparsity = sparsity
    misses = []
    usages = []
    seconds = []
    for line, task in progress.track(list(tasks.items()), label):
        began = time.perf_counter()
        stream = model.stream(task.question, max_tokens=task.max_tokens, tools=task.tools, reuse_cache=True, **options)
        withheld = ""
        try:
            list(stream)
        except InvalidCallError as error:
            withheld = str(error)
        answer = stream.answer
        seconds.append(time.perf_counter() - began)
        usages.append(answer.usage)
        if withheld or not (task.accepts(answer) and task.accepts_calls(answer.tool_calls)):
            wanted = [call.model_dump() for call in task.expected_calls or ()] if task.tools else None
            made = [call["function"] for call in answer.tool_calls] if task.tools else None
            misses.append(Miss(line, task.id, task.expected, withheld or str(answer), wanted, made))
    correct = len(tasks) - len(misses)
    rates = [rate for usage in usages for rate in usage.rates]
    together = Usage(
        rates=rates, decode_s=sum(u.decode_s for u in usages), stored_bits=model.manifest.architecture.bits
    )
    return TaskScore(
        correct,
        len(tasks),
        correct / len(tasks),
        together.activation_rate,
        together.bits_per_weight,
        together.tokens_per_s,
        misses,
        median(usage.first_token_s for usage in usages),
        median(seconds),
        max(seconds),
    )
