"""A request in the engine: what was asked, how far it has come, and what its caller reads."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from dsa_edge.description.cache import PROMPT_TILE
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.step import Sparsity, routed_rows
from dsa_edge.ops.tree import Parents
from dsa_edge.runtime.drift import Drift
from dsa_edge.runtime.engine.drafting import Drafter
from dsa_edge.runtime.errors import InternalError, RequestError
from dsa_edge.runtime.grammar import Matcher
from dsa_edge.runtime.images.prompt import ImagePrompt, SettledPrompt
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.runtime.sampling import Logprob, Sampler


@dataclass
class Usage:
    """Filled in as an answer is generated. Speed and rate cover the decode steps alone."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    dropped_messages: int = 0  # that were left out of the prompt, so that it fits
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "context", "cancelled"] | None = None
    first_token_s: float = 0.0
    decode_s: float = 0.0
    rates: list[float] = field(default_factory=list)  # one for each token that a decode step gave
    joules: float | None = None  # the whole board's, prefill included; None without a governor or a sensor
    preemptions: int = 0  # the times that it was set aside for a more urgent request
    steps: int = 0  # of decoding. One that verifies a draft may give several tokens
    bytes_read: float = 0.0  # by those steps, as the GPU kernels read. A batch's are shared equally
    image_tokens: int = 0  # of `prompt_tokens`
    encoded_frames: int = 0  # the tiles and whole images that the encoder ran on
    set_rate_sum: float = 0.0  # over the tokens of `rates`
    stored_bits: float = 4.0  # the model's, for a weight

    @property
    def tokens_per_s(self) -> float | None:
        return len(self.rates) / self.decode_s if self.rates else None

    @property
    def activation_rate(self) -> float | None:
        return sum(self.rates) / len(self.rates) if self.rates else None

    @property
    def bits_per_weight(self) -> float | None:
        """The mean bits of codes that its tokens' rows read for a weight of the layers."""
        return self.stored_bits * sum(self.rates) / len(self.rates) if self.rates else None

    @property
    def rate(self) -> float | None:
        """The mean rate that its tokens were set to, after the governor and any mode of reasoning or of a call."""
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
    draft: Sequence[int] = ()  # the tokens that were verified after it
    parents: Parents = ()  # of the step's rows, if it had a draft
    path: Sequence[int] = (0,)  # those that were accepted
    drafted: bool = False  # whether the draft layer was given the step


@dataclass(frozen=True)
class SparsitySelection:
    """How much of the model a request's tokens get, and why."""

    sparsity: Sparsity
    rungs: Sequence[Sparsity] | None = None  # that the governor may lower it to. None allows any
    drift: Drift | None = None  # that its tokens count towards
    segments: Mapping[str, Sparsity] = field(default_factory=dict)  # in the place of `sparsity`, by segment
    rule: str | None = None  # the name of the policy's rule that decided
    cooldown: bool = False  # an earlier turn met that rule
    stepped_up: bool = False  # drift raised the rate
    adapter: Adapter | None = None


class Status(Enum):
    """A request's phase. It goes down this list, and from PREEMPTED back to PREFILLING."""

    WAITING = auto()  # it has had no turn
    ENCODING = auto()  # its images are being encoded, or have been, and it has no slot yet
    PREFILLING = auto()
    DECODING = auto()
    PREEMPTED = auto()  # it lost its slot, and must compute its rows again
    FINISHED = auto()


@dataclass(eq=False)
class Request:
    """One answer's work. The engine's thread fills it in, and its caller reads it."""

    prompt: Sequence[int]
    max_tokens: int
    sampler: Sampler
    output_processor: OutputProcessor | None  # None for a caller that wants only the tokens
    selection: SparsitySelection
    priority: int = 0  # lower goes first, and under 0 is urgent
    reuse: bool = True  # whether it may start from a cached prompt
    chunked: bool = True  # whether its prefill takes a turn for each chunk
    images: ImagePrompt | None = None  # until these are encoded, `prompt` only stands in for the tokens
    matcher: Matcher | None = None  # its grammar. In the daemon, that holds a worker while the request runs
    id: str = field(default_factory=lambda: secrets.token_hex(12))  # /status shows it, so it must unlock nothing
    arrived: float = field(default_factory=time.monotonic)

    # Between the engine and the caller.
    status: Status = Status.WAITING
    usage: Usage = field(default_factory=Usage)
    error: BaseException | None = None
    outputs: deque[TokenOutput] = field(default_factory=deque)  # that its caller has not read yet
    read_ahead: int | None = None  # the unread outputs at which it pauses. With None, the context alone bounds them
    wake: Callable[[], None] = lambda: None  # called on the engine's thread, for each output and at its end
    cancelled: bool = False
    cancel_asked: Callable[[], bool] = lambda: False  # polled, for a caller that cannot set `cancelled`
    started: float | None = None  # the time of its first turn
    waited_s: float = 0.0  # in the queue

    # The engine's own.
    slot: int | None = None
    position: int = 0  # that its slot is filled up to
    branch: int = 0  # where its prompt leaves a cached one that could not go back so far. A chunk of prefill ends there
    rope_shift: int = 0  # of its answer's rows, since an image may span more or fewer places than it has rows
    overtaken_s: float = 0.0  # spent waiting behind requests that came ahead of it
    latest_turn: int = 0  # 0 before its first
    slot_s: float = 0.0  # of the turns that it has had since it got its slot
    steps: list[DecodeStep] = field(default_factory=list)  # one for each row of the answer
    drafter: Drafter | None = None
    draft_entry: int = 0  # that the draft layer's cache is filled up to

    def preempt(self) -> None:
        """Gives up its slot. It never pauses afterwards, or two slow callers would take one slot in turns."""
        self.status = Status.PREEMPTED
        self.slot = None
        self.position = 0
        self.slot_s = 0.0
        self.read_ahead = None

    @property
    def finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def paused(self) -> bool:
        """Whether it waits for its caller to read. It then takes no turn, and any other request may have its slot."""
        return self.read_ahead is not None and len(self.outputs) >= self.read_ahead

    @property
    def abandoned(self) -> bool:
        return self.cancelled or self.cancel_asked()

    @property
    def multimodal(self) -> SettledPrompt | None:
        """Its prompt with the images' embeddings, once those are encoded."""
        return self.images.settled if self.images else None

    @property
    def bidirectional(self) -> Sequence[range]:
        """The rows of its bidirectional images."""
        return self.multimodal.bidirectional if self.multimodal else ()

    @property
    def routed_rows(self) -> range:
        """The rows of its prompt that do not read every key."""
        if not self.selection.sparsity.prefill_coverage:
            return range(0)
        return routed_rows(len(self.prompt), self.bidirectional)

    @property
    def cache_keys(self) -> Sequence[Hashable]:
        """A key for each row of the prompt. Two prompts may share a prefix in which these are equal.

        The rows of a routed tile all depend on each other, so the first one's key holds them all.
        """
        keys: Sequence[Hashable] = self.multimodal.keys if self.multimodal else self.prompt
        if routed := self.routed_rows:
            keys = list(keys)
            for first in routed[::PROMPT_TILE]:
                keys[first] = self.selection.sparsity.prefill_coverage, *keys[first : first + PROMPT_TILE]
        return [(self.adapter.digest, keys[0]), *keys[1:]] if self.adapter else keys

    @property
    def adapter(self) -> Adapter | None:
        return self.selection.adapter

    @property
    def rate(self) -> float:
        """The rate that it ran at. With no decode step yet, it is the rate that it was given."""
        return self.usage.rate or self.selection.sparsity.rate

    @property
    def finish_reason(self) -> str:
        """Why it ended, in OpenAI's words."""
        if not (self.usage.finish_reason == "stop" or (self.output_processor and self.output_processor.stopped)):
            return "length"
        return "tool_calls" if self.tool_calls else "stop"

    @property
    def tool_calls(self) -> list[Json]:
        return self.output_processor.tool_calls if self.output_processor else []


class OwnFault:
    """A block of work between a back end's calls, whose failure ends one request and no other."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error is None or isinstance(error, KeyboardInterrupt | SystemExit):
            return False
        self._request.error = error if isinstance(error, RequestError) else InternalError.of(error)
        return True
