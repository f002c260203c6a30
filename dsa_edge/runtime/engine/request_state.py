"""One request's work, which the generator fills in and its caller reads."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.drift import Drift
from dsa_edge.runtime.engine.drafting import Drafter
from dsa_edge.runtime.grammar_compiler import IsolatedMatcher
from dsa_edge.runtime.images.prompt import ImagePrompt, SettledPrompt
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.runtime.sampling import Logprob, Sampler


@dataclass
class Usage:
    """Filled in as an answer is generated. Speed and rate cover the decode steps alone."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "context", "cancelled"] | None = None
    first_token_s: float = 0.0
    decode_s: float = 0.0
    rates: list[float] = field(default_factory=list)  # one for each token that a decode step gave
    joules: float | None = None  # the whole board's, prefill included; None without a governor or a sensor
    preemptions: int = 0  # the times that it was set aside for a more urgent request
    steps: int = 0  # of decoding. One that checks a draft may give several tokens
    bytes_read: float = 0.0  # by those steps, as the GPU kernels read. A batch's are shared equally
    image_tokens: int = 0  # of `prompt_tokens`
    encoded_frames: int = 0  # the tiles and whole images that the encoder ran on
    set_rate_sum: float = 0.0  # over the tokens of `rates`

    @property
    def tokens_per_s(self) -> float | None:
        return len(self.rates) / self.decode_s if self.rates else None

    @property
    def activation_rate(self) -> float | None:
        return sum(self.rates) / len(self.rates) if self.rates else None

    @property
    def rate(self) -> float | None:
        """The mean rate that its tokens were set to, after the governor and any mode of a thought or a call."""
        return round(self.set_rate_sum / len(self.rates), 6) if self.rates else None

    @property
    def tokens_per_step(self) -> float | None:
        return len(self.rates) / self.steps if self.steps else None

    @property
    def bytes_per_token(self) -> int | None:
        return round(self.bytes_read / len(self.rates)) if self.bytes_read else None

    @property
    def joules_per_token(self) -> float | None:
        return self.joules / len(self.tokens) if self.joules is not None and self.tokens else None


class TokenOutput(NamedTuple):
    text: str
    logprob: Logprob | None = None
    reasoning: str = ""


class DecodeStep(NamedTuple):
    """How a token's row ran, so that it can run again to the same bits."""

    sparsity: Sparsity
    draft: Sequence[int] = ()  # the tokens that were checked behind it
    accepted: int = 0  # how many of those
    guessed: bool = False  # whether the draft layer was given the step


class Compute(Protocol):
    """How much of the model a request's tokens get."""

    @property
    def sparsity(self) -> Sparsity: ...

    @property
    def rungs(self) -> Sequence[Sparsity] | None:
        """Those that the governor may lower it to. None allows any, and an empty list makes its rate a floor."""

    @property
    def drift(self) -> Drift | None: ...

    @property
    def segments(self) -> Mapping[str, Sparsity]:
        """For a thought or a call, in the place of `sparsity`."""


@dataclass(frozen=True)
class FixedCompute:
    sparsity: Sparsity
    rungs: Sequence[Sparsity] | None = None
    drift: Drift | None = None
    segments: Mapping[str, Sparsity] = field(default_factory=dict)


Given = TypeVar("Given", bound=Compute)


@dataclass(eq=False)
class GenerationState(Generic[Given]):
    prompt: Sequence[int]
    max_tokens: int
    chooser: Sampler
    reader: OutputProcessor | None  # None for a caller that wants only the tokens
    allowance: Given
    arrived: float = field(default_factory=time.monotonic)
    usage: Usage = field(default_factory=Usage)
    pieces: deque[TokenOutput] = field(default_factory=deque)  # that its caller has not read yet
    read_ahead: int | None = None  # the unread pieces at which it pauses. With None, the context alone bounds them
    wake: Callable[[], None] = lambda: None  # called on the engine's thread, for each piece and at its end
    waited_s: float = 0.0  # in the queue
    cancelled: bool = False
    done: bool = False
    error: BaseException | None = None
    matcher: IsolatedMatcher | None = None  # its grammar, which holds a worker while the request runs
    priority: int = 0  # lower goes first
    reuse: bool = True  # whether it may start from a cached prompt
    chunked: bool = True  # whether its prefill takes a turn for each chunk
    cancel_asked: Callable[[], bool] = lambda: False  # polled, for a caller that cannot set `cancelled`
    images: ImagePrompt | None = None  # until these are settled, `prompt` only stands in for the tokens

    # The generator's own.
    started: float | None = field(default=None, init=False)
    admitted: bool = field(default=False, init=False)  # whether it has ever had a slot
    slot: int | None = field(default=None, init=False)
    position: int = field(default=0, init=False)  # that its slot is filled up to
    overtaken_s: float = field(default=0.0, init=False)  # spent waiting behind requests that came ahead of it
    latest_turn: int = field(default=0, init=False)  # 0 before its first
    slot_s: float = field(default=0.0, init=False)  # of the turns that it has had since it got its slot
    steps: list[DecodeStep] = field(default_factory=list, init=False)  # one for each row of the answer
    drafter: Drafter | None = field(default=None, init=False)
    draft_entry: int = field(default=0, init=False)  # that the draft layer's cache is filled up to

    def lose_slot(self) -> None:
        """Gives up its cache. It never pauses afterwards, or two slow readers would take one slot in turns."""
        self.slot = None
        self.position = 0
        self.slot_s = 0.0
        self.read_ahead = None

    @property
    def paused(self) -> bool:
        """Whether it waits for its reader. It then takes no turn, and any other request may have its slot."""
        return self.read_ahead is not None and len(self.pieces) >= self.read_ahead

    @property
    def prefilled(self) -> bool:
        return self.position >= len(self.prompt)

    @property
    def encoding(self) -> bool:
        return bool(self.images and not self.images.settled)

    @property
    def pictured(self) -> SettledPrompt | None:
        return self.images.settled if self.images else None

    @property
    def cache_keys(self) -> Sequence[Hashable]:
        """Two prompts may share the rows of a start in which these are equal."""
        return self.pictured.keys if self.pictured else self.prompt

    def rope_position(self, position: int) -> int | None:
        """Of a row of the answer. An image may span more or fewer places than it has rows."""
        shift = self.pictured.next_rope - len(self.prompt) if self.pictured else 0
        return position + shift if shift else None

    @property
    def abandoned(self) -> bool:
        return self.cancelled or self.cancel_asked()

    @property
    def finish_reason(self) -> str:
        """In OpenAI's words."""
        if not (self.usage.finish_reason == "stop" or (self.reader and self.reader.stopped)):
            return "length"
        return "tool_calls" if self.tool_calls else "stop"

    @property
    def tool_calls(self) -> list[Json]:
        return self.reader.tool_calls if self.reader else []


State = GenerationState[Any]
