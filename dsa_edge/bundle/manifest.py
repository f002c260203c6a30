"""What manifest.json says about a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import TILE
from dsa_edge.description.weights import BUCKETS
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import ALWAYS, COVERED_FLOOR, MAX_BUDGET, NEVER, CheckFit, Profile, Sparsity, grown_budget
from dsa_edge.records import Record

FORMAT_VERSION = 4
MODES = ("dense", "conservative", "adaptive", "aggressive")
DEFAULT_MODE = "adaptive"


def default_mode_of(architecture: Architecture, tuned: bool) -> str:
    """Chooses a default. Without planes, drafts are verified in dense, so a lower rate would only cost accuracy."""
    return "conservative" if tuned and not architecture.graded else DEFAULT_MODE


def rate_for(bits_per_weight: float, stored_bits: float) -> float:
    """Returns the activation rate at which a token reads about so many bits of a weight."""
    return min(round(bits_per_weight / stored_bits, 3), 1.0)


def _stored_if_set() -> Any:
    """Returns a field that a manifest leaves out while it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Source(Record):
    model: str  # a Hugging Face name, or a folder: absolute, or from ~ if it is under the home folder
    revision: str | None
    base: "Source | None" = _stored_if_set()  # if `model` is an adapter
    # Of all the weights, with the base's. Version 0.1.0 stored none.
    sha256: str | None = _stored_if_set()

    def relative_to_home(self) -> "Source":
        """Returns the same source with `~` for the home folder, whose path tells the user's name."""
        model = self.model
        for home in (Path.home(), Path.home().resolve()):
            if Path(model).is_relative_to(home):
                model = str("~" / Path(model).relative_to(home))
        return self.model_copy(update={"model": model, "base": self.base and self.base.relative_to_home()})

    def moved_to(self, model: str | None) -> "Source":
        """Returns the same model under another name, if one is given. An adapter keeps its base."""
        return self.model_copy(update={"model": model, "revision": None}) if model else self


class Calibration(Record):
    name: str
    sha256: str
    tokens: int
    sampled_tokens: int  # those of `tokens` that the model wrote itself
    held_out_tokens: int
    images_sha256: str | None = _stored_if_set()  # of the user's images


class HeadSettings(Record):
    """A recipe's `head`. The defaults are the head of formats 1 and 2, which has no gate."""

    buckets: int = Field(default=BUCKETS, ge=1, le=1 << 16)
    rate: float = Field(default=1.0, ge=0.05, le=1)
    reached_at: float = Field(default=0.5, gt=0, lt=1)

    @property
    def gated(self) -> bool:
        return self.rate < 1

    def rate_at(self, rate: float) -> float:
        """Returns the share of the scan to read when the layers run at `rate`."""
        return float(np.interp(rate, [self.reached_at, 1], [self.rate, 1]))


class Comparison(Record):
    """The KL from the source on one kind of held-out text, at one rate, before and after tuning."""

    text: str
    rate: float
    before: float
    after: float


class Tuning(Record):
    tokens: int
    text: str | None  # the name of the user's file
    share_kept: float  # of the change to the dense model; less than 1 if the whole change harmed it
    held_out_tokens: int  # on which the ladder was measured
    comparisons: list[Comparison]
    default_rate: float | None = None  # the lowest that `adaptive` may take, judged by chats
    draft_acceptance: float | None = None  # how often the draft layer's first token was the likeliest token
    tokens_per_step: float | None = None  # that its drafts gave a greedy step


class Rung(Record):
    """One step of the gate's ladder, and what it measured on held-out calibration text."""

    rate: float
    threshold: float
    counted_rate: float
    kl: float
    top1: float
    head_threshold: float = 0.0  # for the scan of a gated head
    head_rate: float = 1.0  # the share of it that was read
    check_threshold: float = 0.0  # this and the next are for the rows that verify a draft, in a graded model
    check_rate: float = 1.0


class BypassRung(Rung):
    """The same rate, reached by skipping whole FFN blocks and by a lower threshold for the rest."""

    cutoff: float  # a block whose predicted cost is under it is skipped
    share: float  # of the blocks, as counted
    equal_rate: float  # at which the channel gate alone reads as many bytes
    plain_kl: float  # and its KL there
    used: bool


class Bypass(Record):
    parameters: int  # of one block's gate
    keep: list[int]  # blocks that are never skipped
    skip: list[int]  # and those that always are
    ladder: list[BypassRung]

    def cutoffs(self, cutoff: float, layers: int) -> tuple[float, ...]:
        return tuple(NEVER if i in self.keep else ALWAYS if i in self.skip else cutoff for i in range(layers))


class Mode(Record):
    rate: float
    attention_budget: int | None  # None reads every key
    attention_share: float = Field(default=0.0, ge=0, le=1, exclude_if=lambda share: not share)
    # With it, a head reads as much of a longer context as it needs. The two above then only say what that should cost.
    attention_coverage: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda coverage: not coverage)
    prefill_coverage: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda coverage: not coverage)
    # Where a long context would take too many keys, the coverage falls to the first, which reads about the second.
    long_coverage: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda coverage: not coverage)
    long_share: float = Field(default=0.0, ge=0, le=1, exclude_if=lambda share: not share)

    @property
    def attention_floor(self) -> float:
        return COVERED_FLOOR if self.attention_coverage else 1.0

    def budget_at(self, position: int) -> int | None:
        return grown_budget(self, position)

    def without_coverage(self) -> "Mode":
        """Returns the mode for random tokens, of which a coverage would read nearly all. Heads read the usual keys."""
        return self.model_copy(update={"attention_coverage": 0.0, "long_coverage": 0.0, "prefill_coverage": 0.0})


DENSE = Mode(rate=1, attention_budget=None)


class SamplingDefaults(Record):
    """Sampling settings from the checkpoint's generation_config.json. None leaves the request's own default."""

    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)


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
    bypass: Bypass | None = _stored_if_set()
    tuning: Tuning | None = _stored_if_set()
    sampling: SamplingDefaults | None = _stored_if_set()
    format_version: int = Field(default=FORMAT_VERSION, exclude=True)  # of the folder that it was read from

    @property
    def default_mode(self) -> str:
        """The mode that runs when none is named."""
        return default_mode_of(self.architecture, self.tuning is not None and self.format_version >= 3)

    @property
    def rungs(self) -> list[Rung]:
        """The ladder as it runs: with bypass where that is used."""
        used = {rung.rate: rung for rung in self.bypass.ladder if rung.used} if self.bypass else {}
        return [used.get(rung.rate, rung) for rung in self.ladder]


class RouterReport(Record):
    """The router's KL from the model's own attention, before and after distillation."""

    parameters: int
    initial_kl: float
    distilled_kl: float


class EncodedFrame(Record):
    """What the vision encoder gives for a test pattern."""

    side: int
    features: list[list[float]]  # a few channels of each token


class Expected(Record):
    """expected.json: what export computed for a fixed passage, for any back end to be checked against."""

    tokens: list[int]
    likeliest: list[list[int]]  # after each of the last few tokens, dense: the likeliest next ones
    log_probabilities: list[list[float]]
    threshold: float
    activation_rate: float  # the mean from position 1 on, at `threshold`
    frame: EncodedFrame | None = _stored_if_set()


class Manifest(Provenance):
    modes: dict[str, Mode]
    router: RouterReport

    def sparsity(
        self,
        mode: str | None = None,
        rate: float | None = None,
        attention_budget: int | None = None,
        profile: Profile | None = None,
    ) -> Sparsity:
        """Returns a mode's settings, with its rate or its budget overridden where one is given. None is `default_mode`.

        Bypass was calibrated on the bundle's own text, so a profile goes without it.
        """
        chosen = choose_mode(self.modes, self.default_mode if mode is None else mode, rate, attention_budget)
        rungs = self.ladder[::-1]
        if chosen.rate < rungs[0].rate:
            raise DsaEdgeError(
                f"The rate {chosen.rate} is below this bundle's lowest rung. Choose one from {rungs[0].rate} to 1."
            )
        rate = chosen.rate
        rates = [rung.rate for rung in rungs]
        head = float(np.interp(rate, rates, [rung.head_threshold for rung in rungs]))
        routed = Sparsity(rate=rate, head_threshold=head, check=_check_at(rate, rungs)).routed_as(chosen)
        if profile and rate < 1:
            threshold = np.interp(rate, rates, [profile.thresholds[each] for each in rates])
            return replace(routed, threshold=float(threshold), profile=profile)
        below = next(rung for rung in self.rungs if rung.rate <= rate)
        above = next(rung for rung in reversed(self.rungs) if rung.rate >= rate)
        if self.bypass and isinstance(below, BypassRung) and isinstance(above, BypassRung):
            cutoff = float(np.interp(rate, [below.rate, above.rate], [below.cutoff, above.cutoff]))
            routed = replace(routed, cutoffs=self.bypass.cutoffs(cutoff, self.architecture.layers))
            rungs = [below, above]
        threshold = np.interp(rate, [rung.rate for rung in rungs], [rung.threshold for rung in rungs])
        return replace(routed, threshold=float(threshold))

    def for_calls(self, usual: Sparsity) -> Sparsity:
        """Returns the default sparsity of an answer's tool calls. A call may move something, so it is a careful one."""
        mode = self.modes["conservative" if self.architecture.graded else "dense"]
        sparsity = self.sparsity(rate=max(mode.rate, usual.rate), profile=usual.profile)
        return sparsity.routed_as(usual).routed_also_as(mode)

    def ladder_under(self, floor: float = 0, profile: Profile | None = None) -> list[Sparsity]:
        """Returns each rung down to `floor`, for a governor to choose among."""
        return [self.sparsity(rate=rung.rate, profile=profile) for rung in self.ladder if rung.rate >= floor]


def _check_at(rate: float, rising: Sequence[Rung]) -> CheckFit | None:
    rates = [rung.rate for rung in rising]
    fits = [(rung.check_threshold, rung.threshold, rung.check_rate) for rung in rising]
    shared, own, check_rate = (float(np.interp(rate, rates, column)) for column in zip(*fits, strict=True))
    return CheckFit(shared / own, check_rate) if shared else None


def choose_mode(modes: Mapping[str, Mode], name: str, rate: float | None, attention_budget: int | None) -> Mode:
    """Looks a mode up and applies the user's overrides to it. A budget that the user gives is fixed."""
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
    if attention_budget:
        mode = Mode(rate=mode.rate, attention_budget=attention_budget)
    return mode.model_copy(update={"rate": float(rate or mode.rate)})
