"""`eval --tasks`: the user's own prompts and expected answers, scored in each mode. It needs no torch."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    StrictBool,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.matching import gives, plain
from dsa_edge.evaluate.mode_choice import Interval, wilson_interval
from dsa_edge.evaluate.planning import MeanAnswer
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
_Expected = _Answer | StrictBool | Json  # any but text is a JSON answer's value


class ExpectedCall(BaseModel, extra="forbid"):
    name: str
    arguments: Json = {}


class Task(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    id: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    # Any one of a list will do.
    expected: _Expected | Annotated[list[_Expected | list[Any]], Field(min_length=1)] | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    images: list[Path] = Field(default=[], validation_alias=AliasChoices("images", "image"))
    tools: list[Json] = []
    expected_calls: list[ExpectedCall] | None = None  # in any order. An empty list says that none is right
    match: Literal["contains", "exact"] = "contains"
    max_tokens: int = Field(default=64, ge=1)

    @field_validator("images", mode="before")
    @classmethod
    def _one_or_several(cls, images: Any) -> Any:
        return [images] if isinstance(images, str) else images

    @field_validator("expected", mode="wrap")
    @classmethod
    def _one_complaint(cls, expected: Any, validate: Any) -> Any:
        """Replaces pydantic's complaints, of which there is one for each type that `expected` may have."""
        try:
            return validate(expected)
        except ValidationError:
            raise ValueError("give a text of at least 1 character, a JSON value, or a list of those") from None

    @model_validator(mode="after")
    def _one_question(self) -> "Task":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.expected is None and self.expected_calls is None:
            raise ValueError("give expected, or expected_calls with tools")
        if self.expected_calls is not None and not self.tools:
            raise ValueError("expected_calls needs tools")
        if self.json_schema is None and not all(isinstance(one, str) for one in self._alternatives):
            raise ValueError("expected is not text, so it needs a schema")
        is_array = (self.json_schema or {}).get("type") == "array"
        if is_array and not all(isinstance(one, list) for one in self._alternatives):
            raise ValueError("expected lists the right answers, so write an array inside it, as in [[1, 2]]")
        unknown = {call.name for call in self.expected_calls or ()} - self._defaults().keys()
        if unknown:
            raise ValueError(f"expected_calls names {min(unknown)}, which is not among the tools")
        return self

    @property
    def question(self) -> Prompt:
        text = [message.model_dump() for message in self.messages] if self.messages else self.prompt or ""
        return with_images(text, self.images) if self.images else text

    @property
    def options(self) -> dict[str, Any]:
        """Its keywords for `generate`."""
        return {"tools": self.tools, "max_tokens": self.max_tokens, "schema": self.json_schema}

    @property
    def _alternatives(self) -> list[Any]:
        if self.expected is None:
            return []
        return self.expected if isinstance(self.expected, list) else [self.expected]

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
        if self.json_schema is None:
            return self._accepts_text(answer, self._alternatives)
        try:
            value = json.loads(answer)
        except ValueError:  # it was cut short
            return False
        if any(self._accepts_value(value, one) for one in self._alternatives if not isinstance(one, str)):
            return True
        texts = [one for one in self._alternatives if isinstance(one, str)]
        return bool(texts) and self._accepts_text(_as_text(value), texts)

    def _accepts_value(self, value: Any, expected: Any) -> bool:
        """Compares JSON values. Unless the match is exact, an object may have more keys than were expected."""
        if isinstance(expected, dict) and isinstance(value, dict):
            keys = expected.keys() == value.keys() if self.match == "exact" else expected.keys() <= value.keys()
            return keys and all(self._accepts_value(value[key], part) for key, part in expected.items())
        if isinstance(expected, list) and isinstance(value, list):
            return len(value) == len(expected) and all(map(self._accepts_value, value, expected))
        return bool(_comparable(value) == _comparable(expected))

    def _accepts_text(self, answer: str, expected: list[str]) -> bool:
        if self.match == "exact":
            return any(plain(text) in (plain(answer), plain(answer).removesuffix(".")) for text in expected)
        return gives(answer, expected, self.prompt or " ".join(message.content for message in self.messages or ()))


@dataclass(frozen=True)
class Miss:
    line: int
    id: str | None
    expected: Any
    answer: str
    expected_calls: list[Json] | None
    calls: list[Json] | None


@dataclass(frozen=True)
class TaskScore:
    correct: int
    total: int
    accuracy: float
    interval: Interval  # of the accuracy
    activation_rate: float | None
    bits_per_weight: float | None
    tokens_per_s: float | None
    tokens_per_step: float | None
    bytes_per_token: int | None
    mean_answer: MeanAnswer
    misses: list[Miss]
    first_token_s: float  # the median
    answer_s: float  # the median, from the request to its last token
    slowest_answer_s: float


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _comparable(value: Any) -> Any:
    """Returns JSON in which text compares as an answer does, and a boolean equals no number."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, str):
        return plain(value)
    return (value,) if isinstance(value, bool) else value


def parse_tasks(path: Path) -> dict[int, Task]:
    """Reads tasks by line. Their images' paths start from the file's folder."""
    tasks = dict(read_jsonl(path, Task, _EXAMPLE))
    for task in tasks.values():
        task.images = [path.parent / image.expanduser() for image in task.images]
    return tasks


def read_tasks(path: Path, prompts: Prompts, **options: Any) -> dict[int, Task]:
    """Reads tasks by line, and checks each prompt against the context, with these options of `generate`."""
    tasks = parse_tasks(path)
    for line, task in tasks.items():
        try:
            prompts.prepare(task.question, Options.of_keywords(**task.options, **options))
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
        stream = model.stream(task.question, reuse_cache=True, **task.options, **options)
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
    together = Usage(
        rates=[rate for usage in usages for rate in usage.rates],
        decode_s=sum(usage.decode_s for usage in usages),
        steps=sum(usage.steps for usage in usages),
        bytes_read=sum(usage.bytes_read for usage in usages),
        stored_bits=model.manifest.architecture.bits,
    )
    mean_answer = MeanAnswer(
        prompt_tokens=fmean(usage.prompt_tokens for usage in usages),
        prefilled_tokens=fmean(usage.prompt_tokens - usage.cached_tokens for usage in usages),
        decoded_tokens=len(together.rates) / len(tasks),
        steps=together.steps / len(tasks),
        bytes_read=together.bytes_read / len(tasks),
    )
    return TaskScore(
        correct=correct,
        total=len(tasks),
        accuracy=correct / len(tasks),
        interval=wilson_interval(correct, len(tasks)),
        activation_rate=together.activation_rate,
        bits_per_weight=together.bits_per_weight,
        tokens_per_s=together.tokens_per_s,
        tokens_per_step=together.tokens_per_step,
        bytes_per_token=together.bytes_per_token,
        mean_answer=mean_answer,
        misses=misses,
        first_token_s=median(usage.first_token_s for usage in usages),
        answer_s=median(seconds),
        slowest_answer_s=max(seconds),
    )
