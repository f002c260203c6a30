"""Asks a question of frames, through a model in this process or through a daemon."""

import io
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.client import CHAT, DaemonClient, NoAnswerError, RefusedError, image_part
from dsa_edge.runtime.images.prompt import largest_change
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.options import MAX_TOP_LOGPROBS, Json, schema_format
from dsa_edge.watch.sources import Frame

_TIMEOUT_S = 600.0
_RETRY_S = 1.0
_PASSING = (429, 500, 503)  # statuses that a daemon recovers from

logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    text: str
    finished: bool
    tokens: Sequence[tuple[str, float]] = ()  # each one's text and logprob before any grammar, if they were asked for
    openings: Mapping[str, float] = {}  # the same of the likeliest first tokens


# It takes a frame, a question and options: `response_format`, `guided_choice`, `max_tokens` and `top_logprobs`.
Ask: TypeAlias = Callable[[Array, str, Json], Reply]


class DaemonAwayError(DsaEdgeError):
    """The daemon is restarting or is full."""


def ask_model(model: Model, usual: Json) -> Ask:
    """`usual` are keywords of `generate`."""

    def spelled(token: int) -> str:
        return model.prompts.vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def ask(pixels: Array, question: str, options: Json) -> Reply:
        keywords = usual | options
        top = keywords.pop("top_logprobs", None)
        answer = model.generate(question, images=pixels, logprobs=top, reuse_cache=True, **keywords)
        tokens = [(spelled(entry.token), entry.logprob) for entry in answer.logprobs]
        openings = {spelled(token): logprob for entry in answer.logprobs[:1] for token, logprob in entry.top}
        return Reply(str(answer), answer.usage.finish_reason == "stop", tokens, openings)

    return ask


def ask_daemon(client: DaemonClient, usual: Json) -> Ask:
    """`usual` are keys of a request, and `image_detail`."""
    settings: Json = usual | {"temperature": 0}
    detail = settings.pop("image_detail", "auto")

    def ask(pixels: Array, question: str, options: Json) -> Reply:
        content = [image_part(_as_file(pixels), detail), {"type": "text", "text": question}]
        body = settings | options | {"messages": [{"role": "user", "content": content}]}
        body["logprobs"] = "top_logprobs" in options
        try:
            [choice] = client.request(CHAT, body, _TIMEOUT_S)["choices"]
        except (NoAnswerError, RefusedError) as error:
            passing = isinstance(error, NoAnswerError) or error.status in _PASSING
            raise (DaemonAwayError if passing else DsaEdgeError)(f"The daemon failed. {error}") from error
        entries = choice["logprobs"]["content"] if choice["logprobs"] else []
        tokens = [(entry["token"], entry["logprob"]) for entry in entries]
        openings = {top["token"]: top["logprob"] for entry in entries[:1] for top in entry["top_logprobs"]}
        return Reply(choice["message"]["content"] or "", choice["finish_reason"] == "stop", tokens, openings)

    return ask


def _as_file(pixels: Array) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


@dataclass(frozen=True)
class Question:
    """What is asked after each frame. Before the frame it would stay cached, but small models then overlook it."""

    text: str
    choices: Sequence[str] = ()
    schema: Json | None = None

    def judge(self, ask: Ask, pixels: Array) -> Json:
        """Returns the answer, and any probabilities."""
        if self.schema is not None:
            reply = ask(pixels, self.text, {"response_format": schema_format(self.schema)})
            return {"answer": json.loads(_whole(reply).text)}
        if not self.choices:
            return {"answer": ask(pixels, self.text, {}).text.strip()}
        question = f"{self.text} Answer {', '.join(self.choices[:-1])} or {self.choices[-1]}."
        probabilities = choice_probabilities(partial(ask, pixels, question), self.choices)
        return {"answer": max(self.choices, key=probabilities.__getitem__), "probabilities": probabilities}


def choice_probabilities(ask: Callable[[Json], Reply], choices: Sequence[str]) -> dict[str, float]:
    """Returns the probability that the answer begins with each choice and no longer one, scaled to a sum of 1.

    A choice counts as the model would write it: perhaps capitalized, and after a space if its answers begin with one.
    One that is among the likeliest first tokens needs no request of its own.
    """
    openings = ask({"max_tokens": 1, "top_logprobs": MAX_TOP_LOGPROBS}).openings
    space = " " * max(openings, key=openings.__getitem__, default="").startswith(" ")
    paths: list[tuple[str, list[str], float]] = []  # a choice, the tokens that spell it, and their logprob
    for choice in choices:
        found = [(choice, [token], openings[token]) for token in openings if token.strip().lower() == choice.lower()]
        for spelling in () if found else dict.fromkeys([choice, choice[0].upper() + choice[1:]]):
            tokens = _whole(ask({"guided_choice": [space + spelling], "top_logprobs": 0})).tokens
            found.append((choice, [text for text, _ in tokens], sum(logprob for _, logprob in tokens)))
        paths += found
    peak = max(logprob for *_, logprob in paths)
    masses = dict.fromkeys(choices, 0.0)
    longer: list[tuple[list[str], float]] = []
    for choice, spelled, logprob in sorted(paths, key=lambda path: -len(path[1])):
        continued = sum(mass for other, mass in longer if other[: len(spelled)] == spelled)
        mass = max(math.exp(logprob - peak) - continued, 0)
        longer.append((spelled, mass))
        masses[choice] += mass
    total = sum(masses.values())
    return {choice: mass / total for choice, mass in masses.items()}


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
