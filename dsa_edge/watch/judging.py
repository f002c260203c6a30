"""Asks a question of frames, through a model in this process or through a daemon."""

import io
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.client import CHAT, DaemonClient, NoAnswerError, RefusedError, image_part
from dsa_edge.runtime.images.prompt import largest_change
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.options import Json, schema_format
from dsa_edge.watch.sources import Frame

_TIMEOUT_S = 600.0
_RETRY_S = 1.0
_PASSING = (429, 500, 503)  # statuses that a daemon recovers from

logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    text: str
    logprob: float  # of all its tokens, before any grammar. 0 unless it was asked for
    finished: bool


# It takes a message's parts, of which one is an array of pixels, a schema, and whether to give the logprob.
Ask: TypeAlias = Callable[[Sequence[Any], Json | None, bool], Reply]


class DaemonAwayError(DsaEdgeError):
    """The daemon is restarting or is full."""


def ask_model(model: Model, options: Json) -> Ask:
    """`options` are keywords of `generate`."""

    def ask(parts: Sequence[Any], schema: Json | None, scored: bool) -> Reply:
        content = [_text(part) if isinstance(part, str) else {"type": "image", "image": part} for part in parts]
        messages = [{"role": "user", "content": content}]
        answer = model.generate(messages, schema=schema, logprobs=scored, reuse_cache=True, **options)
        return Reply(str(answer), sum(one.logprob for one in answer.logprobs), answer.usage.finish_reason == "stop")

    return ask


def ask_daemon(client: DaemonClient, options: Json) -> Ask:
    """`options` are keys of a request, and `image_detail`."""
    settings: Json = options | {"temperature": 0}
    detail = settings.pop("image_detail", "auto")

    def ask(parts: Sequence[Any], schema: Json | None, scored: bool) -> Reply:
        content = [_text(part) if isinstance(part, str) else image_part(_as_file(part), detail) for part in parts]
        body = settings | {"messages": [{"role": "user", "content": content}], "logprobs": scored}
        body["response_format"] = None if schema is None else schema_format(schema)
        try:
            [choice] = client.request(CHAT, body, _TIMEOUT_S)["choices"]
        except (NoAnswerError, RefusedError) as error:
            passing = isinstance(error, NoAnswerError) or error.status in _PASSING
            raise (DaemonAwayError if passing else DsaEdgeError)(f"The daemon failed. {error}") from error
        entries = choice["logprobs"]["content"] if scored else []
        logprob = sum(entry["logprob"] for entry in entries)
        return Reply(choice["message"]["content"] or "", logprob, choice["finish_reason"] == "stop")

    return ask


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _as_file(pixels: Array) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


@dataclass(frozen=True)
class Question:
    text: str
    choices: Sequence[str] = ()
    schema: Json | None = None

    def parts(self, pixels: Array) -> list[Any]:
        """Puts the question before the frame, so that it stays cached wherever the template keeps that order."""
        listed = f" Answer with one of: {', '.join(map(_quoted, self.choices))}." if self.choices else ""
        return [self.text + listed, pixels]

    def judge(self, ask: Ask, pixels: Array) -> Json:
        """Returns the answer, and any probabilities. Each choice is scored whole, as a JSON string."""
        parts = self.parts(pixels)
        if not self.choices:
            reply = ask(parts, self.schema, False)
            return {"answer": reply.text.strip() if self.schema is None else json.loads(_whole(reply).text)}
        logprobs = np.array([_whole(ask(parts, {"const": choice}, True)).logprob for choice in self.choices])
        weights = np.exp(logprobs - logprobs.max())
        probabilities = dict(zip(self.choices, (weights / weights.sum()).tolist(), strict=True))
        return {"answer": self.choices[weights.argmax()], "probabilities": probabilities}


def _quoted(choice: str) -> str:
    return json.dumps(choice, ensure_ascii=False)


def _whole(reply: Reply) -> Reply:
    if not reply.finished:
        raise DsaEdgeError("An answer was cut short. Raise --max-tokens, or bound the schema's strings and arrays.")
    return reply


def _has_changed(before: Array | None, after: Array, least: float) -> bool:
    return before is None or before.shape != after.shape or largest_change(before, after) >= least


def watch(frames: Iterable[Frame], question: Question, ask: Ask, min_change: float) -> Iterator[Json]:
    """Yields a line for each frame that it judges.

    A live frame is skipped unless it differs from the last judged one by `min_change`, so a slow change adds up. It is
    also skipped while a daemon that has answered before is away.
    """
    judged: Array | None = None
    away = False
    for pixels, time_s, arrived in frames:
        if arrived is not None and not _has_changed(judged, pixels, min_change):
            continue
        try:
            line = {"time_s": round(time_s, 3), **question.judge(ask, pixels)}
        except DaemonAwayError as error:
            if arrived is None or judged is None:
                raise
            if not away:
                logger.warning("%s Trying again.", error)
            away = True
            time.sleep(_RETRY_S)
            continue
        away = False
        judged = pixels
        yield line if arrived is None else line | {"lag_s": round(time.monotonic() - arrived, 3)}
