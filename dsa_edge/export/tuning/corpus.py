"""The text to tune on: what the source model writes, mixed with the user's, and some of each kind held out."""

import json
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import BUILT_IN_TEXT, UserText, windows_in
from dsa_edge.export.device import half_precision
from dsa_edge.export.model.network import Network, state_bytes
from dsa_edge.export.source.calibration import MIN_WINDOWS
from dsa_edge.files import RECIPES, read_text
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_GPU_SHARE = 0.7  # of the free memory, for the caches and logits of the samples written at once
_CPU_BYTES = 1e9
_MOST_SAMPLES = 4096
CHAT_TEMPERATURE = 0.8
_LONGEST_QUESTION = 96  # tokens
_MARK = "CONTENTOFATURN"
TRAINING = "training"
DRAFTING = "drafting"
USERS = "your text"
CHATS = "chats"
OPENINGS = RECIPES / "openings.json"
SHARES = {CHATS: 0.4, "prose": 0.5, "code": 0.1}  # of what the model writes
USERS_SHARE = 0.25  # the most that the user's text fills
USERS_PASSES = 4  # the most times that it is read
_SAMPLES = 2  # in a window: many short samples come faster than a few long ones
_PASSAGE_SHARE = 8  # of a window, for a passage that the model continues
_HELD_OUT_SHARE = 1 / 200
_MOST_HELD_OUT = 32  # windows of each kind


class Continuation:
    """Continues its `first` tokens. Where the model would stop, more are dictated."""

    def __init__(
        self, first: list[int], following: Callable[[], list[int]], stops: Collection[int], temperature: float = 1.0
    ) -> None:
        self._dictated = deque(first)
        self._following = following
        self._stops = stops
        self.temperature = temperature

    def next_token(self, sampled: int) -> int:
        """Returns the token to write, given the one that the model sampled."""
        if not self._dictated and self._ends_at(sampled):
            self._dictated.extend(self._following())
        return self._dictated.popleft() if self._dictated else sampled

    def _ends_at(self, sampled: int) -> bool:
        return sampled in self._stops


@dataclass(frozen=True)
class ChatFrame:
    """The tokens that a chat template puts around the turns."""

    start: list[int]
    to_assistant: list[int]
    to_user: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFrame | None":
        """Returns None for a model with no template, or with one that does not show each turn once."""
        turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        try:
            pieces = tokenizer.render_chat(turns, answer_follows=True).split(_MARK)
        except DsaEdgeError:
            return None
        if len(pieces) != len(turns) + 1:
            return None
        start, _, to_user, to_assistant = map(tokenizer.encode_raw, pieces)
        return cls(start, to_assistant[len(tokenizer.opening) :], to_user[len(tokenizer.opening) :])


class Conversation(Continuation):
    """A chat of which the model writes both sides. `turns` has what each side said."""

    def __init__(self, frame: ChatFrame, first_words: list[int], stops: Collection[int]) -> None:
        super().__init__(frame.start + first_words, self._next_turn, stops, CHAT_TEMPERATURE)
        self._frame = frame
        self.turns = [list(first_words)]

    def next_token(self, sampled: int) -> int:
        if not self._dictated and not self._ends_at(sampled):
            self.turns[-1].append(sampled)
            return sampled
        return super().next_token(sampled)

    def _ends_at(self, sampled: int) -> bool:
        return sampled in self._stops or (len(self.turns) % 2 == 1 and len(self.turns[-1]) >= _LONGEST_QUESTION)

    def _next_turn(self) -> list[int]:
        self.turns.append([])
        return self._frame.to_user if len(self.turns) % 2 else self._frame.to_assistant


@torch.no_grad()
def write(network: Network, samples: Sequence[Continuation], length: int, seed: int, progress: Progress) -> Tensor:
    """Samples int64 [samples, length], returned on the CPU. The network's layers must be in memory."""
    architecture = network.architecture
    device = network.head.device
    dtype = network.head.dtype
    each = state_bytes(architecture, length, dtype) + 12 * architecture.vocabulary
    room = _GPU_SHARE * torch.cuda.mem_get_info()[0] if device.type == "cuda" else _CPU_BYTES
    batches = ceil_div(len(samples), max(1, min(int(room / each), _MOST_SAMPLES)))
    random = torch.Generator(device).manual_seed(seed)
    written = list[Tensor]()
    for batch in progress.track(range(batches), "Writing text"):
        some = samples[batch * len(samples) // batches : (batch + 1) * len(samples) // batches]
        written.append(_write_batch(network, some, length, random))
    return torch.cat(written)


def _write_batch(network: Network, samples: Sequence[Continuation], length: int, random: torch.Generator) -> Tensor:
    device = network.head.device
    states = network.new_states(len(samples), length)
    temperatures = torch.tensor([[sample.temperature] for sample in samples], device=device)
    columns = [[sample.next_token(0) for sample in samples]]  # the first token is always dictated
    with half_precision(device):
        for _ in range(1, length):
            logits = network.logits(network(torch.tensor(columns[-1], device=device)[:, None], states=states)[:, 0])
            sampled = torch.multinomial((logits / temperatures).softmax(dim=-1), 1, generator=random)[:, 0].tolist()
            columns.append([sample.next_token(token) for sample, token in zip(samples, sampled, strict=True)])
    return torch.tensor(columns, device="cpu").T.contiguous()


def read_tuning_text(path: Path, tokenizer: Tokenizer, window: int, count: int) -> UserText:
    """Reads as much of the user's text as a run of `count` windows can use."""
    return UserText.read(path, tokenizer, window, int(USERS_SHARE * count) + _MOST_HELD_OUT)


class Corpus:
    """Refuses a short text when it is made, which is before any weight is loaded."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[int], text: UserText | None, window: int, seed: int
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = frozenset(stops)
        self._window = window
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self._frame = ChatFrame.of(tokenizer)
        openings = json.loads(read_text(OPENINGS))
        self._openings = {kind: list(map(tokenizer.encode_plain, openings[kind])) for kind in SHARES}
        self._has_text = text is not None
        self._body = window - len(tokenizer.opening)
        self._tokens = (text or UserText.read(BUILT_IN_TEXT, tokenizer, window, 1)).tokens
        if text and windows_in(self._tokens, window, tokenizer.opening) < MIN_WINDOWS:
            raise DsaEdgeError(
                f"{text.name} is too short to tune on: {len(self._tokens):,} tokens, where {MIN_WINDOWS * window:,} "
                "are needed. Give a longer text, or none."
            )

    def windows(self, teacher: Network, count: int, progress: Progress, more: int = 0) -> Tensors:
        """Returns `count` shuffled windows under TRAINING, and those held out under the name of each kind of text.

        DRAFTING has `more` windows for the draft layer alone. They are chats, if the model can write those.
        """
        held = int(np.clip(count * _HELD_OUT_SHARE, 1, _MOST_HELD_OUT))
        result = Tensors()
        training = []
        rest = self._tokens
        if self._has_text:
            result[USERS], rest = self._hold_out(held)
            real = min(int(USERS_SHARE * count), USERS_PASSES * len(rest) // self._body)
            starts = np.linspace(0, len(rest) - self._body, real).astype(int)
            training.append(self._opened([rest[start : start + self._body] for start in starts]))
            count -= real
        makers: dict[str, Callable[[], Continuation]] = {CHATS: self.conversation} if self._frame else {}
        makers["prose"] = partial(self._continuation, partial(self._prose, rest))
        makers["code"] = partial(self._continuation, partial(self._opening, "code"))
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

    def in_answers(self, chats: Array) -> Array:
        """Returns which tokens of these windows are an assistant's, and not the template's or a user's."""
        assert self._frame
        mark = self._frame.to_assistant
        length = ceil_div(self._window, _SAMPLES)
        answering = np.zeros(chats.shape, bool)
        for window, found in zip(chats.tolist(), answering, strict=True):
            for at in range(1, len(window)):
                goes_on = found[at - 1] and at % length > 0 and window[at - 1] not in self._stops
                found[at] = goes_on or window[max(at - len(mark), 0) : at] == mark
        return answering

    def _hold_out(self, most: int) -> tuple[Array, Array]:
        """Takes windows from all over the user's text, and returns the remaining tokens too."""
        available = len(self._tokens) // self._body
        pieces = self._tokens[: available * self._body].reshape(available, -1)
        count = min(most, max(1, available // 8))
        chosen = ((np.arange(count) + 0.5) * available / count).astype(int)
        return self._opened(list(pieces[chosen])), np.delete(pieces, chosen, axis=0).ravel()

    def _opened(self, bodies: list[Array]) -> Array:
        return np.array([[*self._tokenizer.opening, *body] for body in bodies], np.int64).reshape(-1, self._window)

    def _continuation(self, opening: Callable[[], list[int]]) -> Continuation:
        return Continuation([*self._tokenizer.opening, *opening()], opening, self._stops)

    def _opening(self, kind: str) -> list[int]:
        return self._openings[kind][self._random.integers(len(self._openings[kind]))]

    def _prose(self, text: Array) -> list[int]:
        """Picks an opening: mostly a passage if the user gave enough text, and otherwise mostly a few words."""
        length = self._window // _PASSAGE_SHARE
        if self._random.random() > np.clip(len(text) / (100 * self._window), 0.25, 0.85):
            return self._opening("prose")
        start = self._random.integers(len(text) - length)
        return list(map(int, text[start : start + length]))
