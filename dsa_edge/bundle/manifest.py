"""What manifest.json says about a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from dsa_edge.bundle.layout import TILE
from dsa_edge.errors import DsaEdgeError

MODES = ("dense", "conservative", "adaptive", "aggressive")
DEFAULT_MODE = "adaptive"
MAX_BUDGET = 1 << 24


class Record(BaseModel):
    """An immutable JSON object in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Architecture(Record):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: list[int]  # neurons in each layer; pruning leaves them unequal
    vocabulary: int
    max_context: int
    norm_epsilon: float
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.ffn)

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """The (inputs, outputs) of a layer's four projections."""
        return {
            "qkv": (self.hidden, (self.heads + 2 * self.kv_heads) * self.head_size),
            "out": (self.heads * self.head_size, self.hidden),
            "gate_up": (self.hidden, 2 * self.ffn[layer]),
            "down": (self.ffn[layer], self.hidden),
        }

    @property
    def layer_weights(self) -> int:
        """The weights in all layers: what an activation rate of 1 reads."""
        return sum(k * n for layer in range(self.layers) for k, n in self.projections(layer).values())


class Source(Record):
    model: str  # a Hugging Face name, or an absolute path
    revision: str | None


class Calibration(Record):
    name: str
    sha256: str
    tokens: int
    sampled_tokens: int  # those of `tokens` that the model wrote itself
    held_out_tokens: int


class Rung(Record):
    """One step of the gate's ladder, and what it measured on held-out calibration text."""

    rate: float
    threshold: float
    counted_rate: float
    kl: float
    top1: float


class Mode(Record):
    rate: float
    attention_budget: int | None  # None reads every key


DENSE = Mode(rate=1, attention_budget=None)


@dataclass(frozen=True)
class Sparsity:
    """What the kernels are told for one token. The default skips nothing."""

    threshold: float = 0.0
    attention_budget: int | None = None


class Provenance(Record):
    """What `quantize` knows, which its output and a bundle both record."""

    source: Source
    architecture: Architecture
    recipe: dict[str, Any]
    calibration: Calibration
    stop_tokens: list[int]
    template_tokens: dict[str, str]  # bos_token and the like, for the chat template
    ungated: list[str]  # projections that break when gated
    ladder: list[Rung]  # from rate 1 downwards


class RouterReport(Record):
    """The router's KL from the model's own attention, before and after distillation."""

    parameters: int
    initial_kl: float
    distilled_kl: float


class Expected(Record):
    """expected.json: what export computed for a short text, for any back end to be checked against."""

    tokens: list[int]
    likeliest: list[list[int]]  # after each of the last few tokens, dense: the likeliest next ones
    log_probabilities: list[list[float]]
    threshold: float
    activation_rate: float  # the mean from position 1 on, at `threshold`


class Manifest(Provenance):
    modes: dict[str, Mode]
    router: RouterReport

    def sparsity(
        self, mode: str = DEFAULT_MODE, rate: float | None = None, attention_budget: int | None = None
    ) -> Sparsity:
        """A mode's settings, with its rate or its budget overridden where one is given."""
        chosen = choose_mode(self.modes, mode, rate, attention_budget)
        rungs = self.ladder[::-1]
        if chosen.rate < rungs[0].rate:
            raise DsaEdgeError(
                f"The rate {chosen.rate} is below this bundle's lowest rung. Choose one from {rungs[0].rate} to 1."
            )
        threshold = np.interp(chosen.rate, [r.rate for r in rungs], [r.threshold for r in rungs])
        return Sparsity(float(threshold), chosen.attention_budget)


def choose_mode(modes: Mapping[str, Mode], name: str, rate: float | None, attention_budget: int | None) -> Mode:
    """Look a mode up and apply the user's overrides to it."""
    if name not in modes:
        raise DsaEdgeError(f"There is no mode {name!r}. Choose one of {', '.join(modes)}.")
    if rate is not None and not 0 < rate <= 1:
        raise DsaEdgeError(f"The rate {rate} is out of range. Choose one above 0 and at most 1.")
    if attention_budget is not None and (not TILE <= attention_budget <= MAX_BUDGET or attention_budget % TILE):
        raise DsaEdgeError(
            f"The attention budget {attention_budget} is out of range. "
            f"Choose a multiple of {TILE} from {TILE} to {MAX_BUDGET:,}."
        )
    mode = modes[name]
    return Mode(rate=rate or mode.rate, attention_budget=attention_budget or mode.attention_budget)
