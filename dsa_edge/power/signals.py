"""What goes into the controller, and what comes out."""

from typing import Literal, NamedTuple

WINDOW_S = 10.0  # over which a cap holds

Phase = Literal["idle", "prefill", "decode"]
# In a pause the GPU's limits are as they were found. At rest, so are the memory's cap and the nvpmodel mode.
Stage = Literal["work", "pause", "rest"]


class Work(NamedTuple):
    """What the runtime is doing."""

    phase: Phase = "idle"
    since: float = 0.0
    rate: float = 1.0  # that the request asked for
    rate_floor: float = 0.0  # the request's own, which no policy may go under
    prompt_tokens: int = 0  # that it prefills
    prefill_s: float = 0.0  # known once it decodes


class Reading(NamedTuple):
    time: float  # monotonic seconds
    work: Work
    watts: float | None  # None from a sensor that does not answer
    headroom_c: float | None  # to the nearest thermal trip
    tokens: float = 0.0  # decode steps since the last reading
    token_s: float = 0.0  # their time
    counted_rate: float = 0.0  # and their mean activation rate


class Decision(NamedTuple):
    mhz: float | None = None  # None leaves the clock alone
    rate: float | None = None  # a ceiling on the activation rate
    level: Literal["low", "high"] | None = None  # of the activation policy
    reason: str = ""
    faults: tuple[str, ...] = ()
    stage: Stage = "rest"
    ceiling_mhz: float | None = None  # on the clock outside work, while other programs pass the cap
