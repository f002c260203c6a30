"""The text to tune on: what the model writes, mixed with the user's, and some of each kind held out."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import BUILT_IN_TEXT, UserText, windows_in
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.calibration import MIN_WINDOWS
from dsa_edge.export.tuning.writer import ChatFrame, Continuation, Conversation, write
from dsa_edge.files import RECIPES, read_text
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

TRAINING, DRAFTING, USERS, CHATS = "training", "drafting", "your text", "chats"
OPENINGS = RECIPES / "openings.json"
SHARES = {CHATS: 0.4, "prose": 0.5, "code": 0.1}  # of what the model writes
USERS_SHARE, USERS_PASSES = 0.25, 4  # the user's text fills at most this share, and is read at most so many times
_SAMPLES = 2  # in a window: many short samples come faster than a few long ones
_PASSAGE_SHARE = 8  # of a window, for a passage that the model continues
_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 200, 32  # windows of each kind


def read_tuning_text(path: Path, tokenizer: Tokenizer, window: int, count: int) -> UserText:
    """Reads as much of the user's text as a run of `count` windows can use."""
    return UserText.read(path, tokenizer, window, int(USERS_SHARE * count) + _MOST_HELD_OUT)


class Corpus:
    """Refuses a short text when it is made, which is before any weight is loaded."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[int], text: UserText | None, window: int, seed: int
    ) -> None:
        self._tokenizer, self._stops, self._window, self._seed = tokenizer, frozenset(stops), window, seed
        self._random, self._frame = np.random.default_rng(seed), ChatFrame.of(tokenizer)
        openings = json.loads(read_text(OPENINGS))
        self._openings = {kind: list(map(tokenizer.encode_plain, openings[kind])) for kind in SHARES}
        self._has_text, self._body = text is not None, window - len(tokenizer.opening)
        self._tokens = (text or UserText.read(BUILT_IN_TEXT, tokenizer, window, 1)).tokens
        if text and windows_in(self._tokens, window, tokenizer.opening) < MIN_WINDOWS:
            raise DsaEdgeError(
                f"{text.name} is too short to tune on: {len(self._tokens):,} tokens, where {MIN_WINDOWS * window:,} "
                "are needed. Give a longer text, or none."
            )

    def windows(self, teacher: Network, count: int, progress: Progress, more: int = 0) -> Tensors:
        """`count` windows under TRAINING, in random order, and by the name of each kind of text those held out.

        DRAFTING has `more` windows for the draft layer alone. They are chats, if the model can write those.
        """
        held = int(np.clip(count * _HELD_OUT_SHARE, 1, _MOST_HELD_OUT))
        result, training, rest = Tensors(), [], self._tokens
        if self._has_text:
            result[USERS], rest = self._hold_out(held)
            real = min(int(USERS_SHARE * count), USERS_PASSES * len(rest) // self._body)
            starts = np.linspace(0, len(rest) - self._body, real).astype(int)
            training.append(self._opened([rest[start : start + self._body] for start in starts]))
            count -= real
        makers: dict[str, Callable[[], Continuation]] = {
            **({CHATS: self.conversation} if self._frame else {}),
            "prose": partial(self._continuation, partial(self._prose, rest)),
            "code": partial(self._continuation, partial(self._opening, "code")),
        }
        total = sum(SHARES[kind] for kind in makers)
        sizes = {kind: held + int(np.ceil(count * SHARES[kind] / total)) for kind in makers} | {DRAFTING: more}
        makers[DRAFTING] = makers.get(CHATS, makers["prose"])
        samples = [make() for kind, make in makers.items() for _ in range(_SAMPLES * sizes[kind])]
        tokens = write(teacher, samples, ceil_div(self._window, _SAMPLES), self._seed, progress).numpy()
        written = tokens.reshape(sum(sizes.values()), -1)[:, : self._window]
        kinds = dict(zip(sizes, np.split(written, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        result[DRAFTING] = kinds.pop(DRAFTING).copy()
        own = self._random.permutation(np.concatenate([windows[held:] for windows in kinds.values()]))
        training.append(own[:count])
        result |= {kind: windows[:held].copy() for kind, windows in kinds.items()}
        return result | {TRAINING: self._random.permutation(np.concatenate(training))}

    @property
    def users_tokens(self) -> Array:
        return self._tokens if self._has_text else self._tokens[:0]

    def conversation(self) -> Conversation:
        if self._frame is None:
            raise DsaEdgeError("This model has no chat template, so it cannot write chats.")
        return Conversation(self._frame, self._opening(CHATS), self._stops)

    def _hold_out(self, most: int) -> tuple[Array, Array]:
        """Windows from all over the user's text, and the tokens that are left."""
        available = len(self._tokens) // self._body
        pieces, count = self._tokens[: available * self._body].reshape(available, -1), min(most, max(1, available // 8))
        chosen = ((np.arange(count) + 0.5) * available / count).astype(int)
        return self._opened(list(pieces[chosen])), np.delete(pieces, chosen, axis=0).ravel()

    def _opened(self, bodies: list[Array]) -> Array:
        return np.array([[*self._tokenizer.opening, *body] for body in bodies], np.int64).reshape(-1, self._window)

    def _continuation(self, opening: Callable[[], list[int]]) -> Continuation:
        return Continuation(opening, self._stops, self._tokenizer.opening)

    def _opening(self, kind: str) -> list[int]:
        return self._openings[kind][self._random.integers(len(self._openings[kind]))]

    def _prose(self, text: Array) -> list[int]:
        """Mostly a passage, if the user gave enough text, and otherwise mostly a few opening words."""
        length = self._window // _PASSAGE_SHARE
        if self._random.random() > np.clip(len(text) / (100 * self._window), 0.25, 0.85):
            return self._opening("prose")
        start = self._random.integers(len(text) - length)
        return list(map(int, text[start : start + length]))
