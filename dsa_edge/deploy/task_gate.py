"""A fleet's own tasks, which a version on trial must pass. The daemon answers them, with the board's settings."""

import logging
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.tasks import Task, parse_tasks
from dsa_edge.runtime.client import CHAT, DaemonClient, RefusedError, image_part
from dsa_edge.runtime.images.parts import read_image_file, with_images
from dsa_edge.runtime.options import Json, Options

_NAMED_MISSES = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskGate:
    path: Path
    tasks: dict[int, tuple[Task, Json]]  # by line, each with its request's body
    min_accuracy: float

    @classmethod
    def read(cls, path: Path, min_accuracy: float) -> "TaskGate":
        """Reads the tasks and their images, so that a fault in them is found while the old version still serves."""
        tasks = {}
        for line, task in parse_tasks(path).items():
            try:
                tasks[line] = task, _body(task)
            except DsaEdgeError as error:
                raise DsaEdgeError(f"{path}, line {line}: {error}") from error
        return cls(path, tasks, min_accuracy)

    def check(self, client: DaemonClient, timeout_s: float) -> float:
        """Returns the accuracy, if it passes. It stops as soon as it no longer can."""
        logger.info("Asking the %d tasks of %s.", len(self.tasks), self.path)
        missed = []
        accuracy = 1.0
        for line, (task, body) in self.tasks.items():
            try:
                if _passes(client, task, body, timeout_s):
                    continue
            except DsaEdgeError as error:
                raise DsaEdgeError(f"{self.path}, line {line}: {error}") from error
            missed.append(line)
            accuracy = (len(self.tasks) - len(missed)) / len(self.tasks)
            if accuracy < self.min_accuracy:
                lines = ", ".join(map(str, missed[:_NAMED_MISSES])) + ", ..." * (len(missed) > _NAMED_MISSES)
                raise DsaEdgeError(
                    f"It missed {len(missed)} of the {len(self.tasks)} tasks, which is too many for --min-accuracy "
                    f"{self.min_accuracy:g}. Their lines in {self.path}: {lines}."
                )
        return accuracy


def _body(task: Task) -> Json:
    options = Options.of_keywords(**task.options)
    messages = list(map(dict, with_images(task.question, [])))
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = list(map(_with_its_bytes, message["content"]))
    body: Json = {"messages": messages, "temperature": 0, "max_tokens": options.max_tokens}
    body["tools"] = [tool.as_sent for tool in options.tools]
    body["response_format"] = options.response_format and options.response_format.model_dump(by_alias=True)
    return body


def _with_its_bytes(part: Json) -> Json:
    return image_part(read_image_file(part["image"])) if part["type"] == "image" else part


def _passes(client: DaemonClient, task: Task, body: Json, timeout_s: float) -> bool:
    try:
        [choice] = client.request(CHAT, body, timeout_s)["choices"]
    except RefusedError as error:
        if error.code == "invalid_tool_call":
            return False
        raise
    message = choice["message"]
    return task.accepts(message["content"] or "") and task.accepts_calls(message.get("tool_calls") or [])
