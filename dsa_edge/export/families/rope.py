"""The kinds of RoPE that a config can ask for, and how each slows the pairs of channels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt

from dsa_edge.description.tensors import Array
from dsa_edge.export.families.keys import unsupported


class Rope(BaseModel, extra="allow"):
    """RoPE's section of config.json, of the kind default, linear or llama3."""

    rope_type: str | None = None
    type: str = "default"  # the older name of rope_type
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt | None = None

    def rotation(self, theta: float, channels: int, original: int, longest: int) -> "Rotation":
        """Returns the RoPE of a model first trained at the context `original`, whose config allows `longest`."""
        factor = self.factor or 1.0
        kind = self.rope_type or self.type
        if kind == "default":
            return Rotation(theta, channels, longest)
        if kind == "linear":
            return Rotation(theta, channels, longest, factor)
        if kind == "llama3":  # slow pairs are slowed further, fast ones kept, and the rest blended
            low = self.low_freq_factor
            span = self.high_freq_factor - self.low_freq_factor
            return Rotation(theta, channels, longest, factor, lambda plain: (plain * original / math.tau - low) / span)
        raise unsupported(f"rope_scaling of type {kind!r}")


class Yarn(Rope):
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    truncate: bool = True
    finetuned: bool | None = None  # only a label

    def rotation(self, theta: float, channels: int, original: int, longest: int) -> "Rotation":
        """Returns YaRN's RoPE. A model card adds it to lengthen the context, often leaving the config's limit."""
        factor = self.factor or longest / original

        def pair_that_rotates(times: float) -> float:
            return channels / 2 * math.log(original / (times * math.tau), theta)

        def gain(slope: float) -> float:
            return 1 + 0.1 * slope * math.log(max(factor, 1))

        fast = pair_that_rotates(self.beta_fast or 32)
        slow = pair_that_rotates(self.beta_slow or 1)
        if self.truncate:
            fast = math.floor(fast)
            slow = math.ceil(slow)
        fast = max(fast, 0)
        slow = min(slow, channels - 1)
        kept = 1 - (np.arange(channels // 2) - fast) / (slow - fast or 0.001)
        usual = gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)
        context = max(longest, int(original * factor))
        return Rotation(theta, channels, context, factor, lambda _: kept, self.attention_factor or usual)


class Proportional(Rope):
    """RoPE with a whole head's frequencies, of which only the fastest turn."""

    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)

    def rotation(self, theta: float, channels: int, original: int, longest: int) -> "Rotation":
        turning = int(self.partial_rotary_factor * channels // 2)
        return Rotation(
            theta, channels, longest, [self.factor or 1.0] * turning + [math.inf] * (channels // 2 - turning)
        )


class LongRopeSection(Rope):
    short_factor: list[PositiveFloat]
    long_factor: list[PositiveFloat]
    attention_factor: PositiveFloat | None = None

    def rotation(self, theta: float, channels: int, original: int, longest: int) -> "Rotation":
        for key, factors in (("short_factor", self.short_factor), ("long_factor", self.long_factor)):
            if len(factors) != channels // 2:
                raise unsupported(f"a {key} of {len(factors)} values for {channels // 2} pairs of channels")
        usual = math.sqrt(1 + math.log(max(self.factor or longest / original, 1), max(original, 2)))
        long = original, theta ** -(np.arange(0, channels, 2) / channels) / self.long_factor
        return Rotation(theta, channels, longest, self.short_factor, gain=self.attention_factor or usual, long=long)


@dataclass(frozen=True)
class Rotation:
    """RoPE on a head's first `channels` channels, which pairs the two halves of those."""

    theta: float  # the base of the plain frequencies
    channels: int
    context: int  # the longest that it is meant for
    slowdown: float | list[float] = 1.0  # divides every frequency, or each pair's own
    kept: Callable[[Any], Any] | None = None  # from the plain frequencies, the share of each that is not slowed
    gain: float = 1.0  # multiplies the rotated channels of queries and of keys
    long: tuple[int, Array] | None = None  # LongRoPE: a context, and the frequencies for any longer one

    def channel_order(self, head_size: int) -> Array:
        """Orders a head's channels so that each pair lies in its two halves, as the operators expect.

        Queries and keys both take it, so their products do not change.
        """
        rotated, rest = np.split(np.arange(head_size), [self.channels])
        return np.concatenate([rotated.reshape(2, -1), rest.reshape(2, -1)], axis=1).ravel()


def _of_its_kind(section: Any) -> Any:
    if not isinstance(section, dict) or not section:
        return section or None
    kinds: dict[str, type[Rope]] = {"yarn": Yarn, "longrope": LongRopeSection, "proportional": Proportional}
    return kinds.get(str(section.get("rope_type") or section.get("type")), Rope).model_validate(section)


RopeSection: TypeAlias = Annotated[Rope | None, BeforeValidator(_of_its_kind)]
