"""Recipes: the settings of an export, from export/ or from a user's YAML file, and the modes that follow from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from dsa_edge.bundle.manifest import DEFAULT_MODE, DENSE, MODES, HeadSettings, Mode, Rung, choose_mode, rate_for
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.weights import GROUP, MAX_BITS, MIN_BITS, ScaleType, WeightFormat
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import DEFAULT_RECIPE, RECIPES, read_yaml
from dsa_edge.progress import Progress
from dsa_edge.records import Record

MAX_TUNING_TOKENS = 200_000_000
LOWEST_RATE = 0.1
Ladder = Annotated[list[Annotated[float, Field(ge=LOWEST_RATE, lt=1)]], Field(min_length=1, max_length=35)]
Bits = Annotated[float, Field(ge=MIN_BITS, le=MAX_BITS)]
DEFAULT_MAX_KL = 0.3  # about one likeliest token in three then differs from the source's
_READ_BITS = "bits_per_weight"
_WITH_EXPERTS = "with_experts"  # takes its place in a mixture
_RATES: dict[str, Any] = {
    "ladder": True,
    "head": True,
    "modes": {"__all__": {"rate"}},
    "tuning": {"ladder": True, "modes": {"__all__": {"rate"}}},
}
_ADVICE = "Keep more neurons, store more --bits, calibrate on more or closer text, or use a larger model."


class CalibrationSettings(Record):
    window: int = Field(ge=32, le=8192)
    windows: int = Field(ge=1, le=1024)
    held_out: int = Field(ge=1, le=64)
    gradient_windows: int = Field(ge=1, le=1024)


class ModeSettings(Mode):
    max_added_kl: float = Field(ge=0)

    @model_validator(mode="after")
    def _coverages_can_be_checked(self) -> "ModeSettings":
        if self.prefill_coverage and not self.attention_coverage:
            raise ValueError("prefill_coverage needs an attention_coverage")
        if self.long_coverage > self.attention_coverage:
            raise ValueError("long_coverage needs an attention_coverage that is at least as high")
        if self.long_share:
            raise ValueError("export counts long_share itself. Set attention_share, which it aims for")
        return self

    def at_rate(self, rate: float) -> Mode:
        """Returns the mode with a fixed budget, which costs about what it will once export has set its coverage."""
        return Mode(rate=rate, attention_budget=self.attention_budget, attention_share=self.attention_share)


class RouterSettings(Record):
    kind: Literal["projected", "pooled"]
    length: int = Field(ge=32, le=32768)
    steps: int = Field(ge=1, le=10000)

    def length_for(self, architecture: Architecture) -> int:
        """Returns the tokens to distil on. Without RoPE, far keys cannot be made from near ones, so it takes more."""
        lacks_rope = any(block.rope_table == "none" and not block.window for block in architecture.blocks_of(Attention))
        return min(2 * self.length if lacks_rope else self.length, architecture.max_context)


class BypassSettings(Record):
    """The bypass section. Its defaults are for a `quantize` folder whose recipe has none."""

    use: Literal["never", "winning", "always"] = "never"
    steps: int = Field(default=200, ge=1, le=10000)
    shares: list[Annotated[float, Field(ge=0, le=0.5)]] = Field(default=[0.01, 0.04], min_length=1, max_length=8)
    keep: list[Annotated[int, Field(ge=0)]] = Field(default=[])
    skip: list[Annotated[int, Field(ge=0)]] = Field(default=[])

    @model_validator(mode="after")
    def _can_be_followed(self) -> "BypassSettings":
        if both := set(self.keep) & set(self.skip):
            raise ValueError(f"block {min(both)} is both kept and skipped")
        if self.skip and self.use != "always":
            raise ValueError("skip needs `use: always`")
        return self


class TunedMode(Record):
    rate: float
    max_added_kl: float = Field(ge=0)


class TuningSettings(Record):
    tokens: int | None = Field(ge=1, le=MAX_TUNING_TOKENS)
    ladder: Ladder
    modes: dict[str, TunedMode]
    draft_vocabulary: int = Field(default=24576, ge=0, multiple_of=GROUP)

    @model_validator(mode="after")
    def _modes_name_rungs(self) -> "TuningSettings":
        _check_modes(self.modes, self.ladder)
        return self


def _check_modes(modes: Mapping[str, ModeSettings | TunedMode], ladder: list[float]) -> None:
    for name, mode in modes.items():
        if name not in MODES[1:]:
            raise ValueError(f"modes.{name} is not one of {', '.join(MODES[1:])}")
        if mode.rate not in (1, *ladder):
            raise ValueError(f"modes.{name} has the rate {mode.rate}. Choose from {LOWEST_RATE} to 1")


_TUNING_WITHOUT_PLANES = TuningSettings(
    tokens=None,
    ladder=[0.85, 0.74, 0.65, 0.5],
    modes={
        "conservative": TunedMode(rate=0.74, max_added_kl=0.04),
        "adaptive": TunedMode(rate=0.65, max_added_kl=0.11),
        "aggressive": TunedMode(rate=0.5, max_added_kl=0.3),
    },
)


class Recipe(Record):
    """An export's settings. The defaults are for a stored recipe that is older than those keys."""

    name: str
    seed: int = Field(ge=0, lt=1 << 32)
    keep: float = Field(gt=0, le=1)
    recovery_steps: int = Field(ge=0, le=100000)
    bits: Bits | None = None  # None is INT4 without planes
    scales: ScaleType = "float16"
    cache: Literal["fp16", "int8"] = "fp16"
    max_cache_kl: float = Field(default=0.005, ge=0)
    max_prefill_kl: float = Field(default=0.0, ge=0, le=0.02)  # past that, an engine could fail its check
    max_kl: float | None = Field(default=None, ge=0, exclude_if=lambda limit: limit is None)
    head: HeadSettings = HeadSettings()
    pictures: int = Field(default=24, ge=0, le=1024)
    calibration: CalibrationSettings
    ladder: Ladder
    router: RouterSettings
    modes: dict[str, ModeSettings]
    bypass: BypassSettings = BypassSettings()
    tuning: TuningSettings = _TUNING_WITHOUT_PLANES

    @model_validator(mode="after")
    def _modes_name_rungs(self) -> "Recipe":
        _check_modes(self.modes, self.ladder)
        for name, mode in self.modes.items():
            choose_mode(self.modes, name, mode.rate, mode.attention_budget)
        return self

    def in_format(self, architecture: Architecture) -> Architecture:
        """Returns a model with the recipe's formats of weights. Its third planes are spread evenly."""
        form = WeightFormat(scale_type=self.scales)
        plain = architecture.with_options(format=form, head_format=form, fine=())
        return plain if self.bits is None else plain.with_bits(self.bits)

    def kl_limit(self, option: float | None) -> float | None:
        """Returns the limit that the user stated, by --max-kl or else in the recipe."""
        return self.max_kl if option is None else option

    def once_tuned(self, default_rate: float | None = None) -> "Recipe":
        """Returns the recipe with a tuned model's ladder and modes. Each mode keeps its attention budget."""
        modes = {name: mode.model_copy(update=dict(self.tuning.modes[name])) for name, mode in self.modes.items()}
        if default_rate:
            modes[DEFAULT_MODE] = modes[DEFAULT_MODE].model_copy(update={"rate": default_rate})
        return self.model_copy(update={"ladder": self.tuning.ladder, "modes": modes})


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def load_recipe(
    name: str = DEFAULT_RECIPE,
    keep: float | None = None,
    bits: float | None = None,
    older: Recipe | None = None,
    experts: bool = False,
) -> Recipe:
    """Reads a shipped recipe or a file, over the default recipe's values. `keep` and `bits` override both.

    `older` is the recipe of a quantized folder without planes. Its rates then take the place of the default's.
    With `experts`, the modes are those for a mixture.
    """
    shipped = shipped_recipes()
    path = shipped.get(name, Path(name))
    if not path.exists():
        raise DsaEdgeError(f"There is no recipe {name!r}. Give a YAML file or one of: {', '.join(shipped)}.")
    if keep is not None and not 0 < keep <= 1:
        raise DsaEdgeError(f"--keep {keep} is out of range. Give a share above 0 and at most 1, such as 0.75.")
    if bits is not None and not MIN_BITS <= bits <= MAX_BITS:
        raise DsaEdgeError(f"--bits {bits:g} is out of range. Choose from {MIN_BITS} to {MAX_BITS}, such as 4.5.")
    values = _read(shipped[DEFAULT_RECIPE])
    if older:
        values = _merge(values, older.model_dump(include=_RATES))
    if path != shipped[DEFAULT_RECIPE]:
        values = _merge(values, _read(path))
    values = {"name": path.stem, **values, **{key: given for key, given in (("keep", keep), ("bits", bits)) if given}}
    try:
        stored = _StoredBits.model_validate(values, strict=True).bits
        values = _with_rates(values, stored, experts, "")
        if isinstance(values["tuning"], dict):
            values["tuning"] = _with_rates(values["tuning"], stored, experts, "tuning.")
        return Recipe.model_validate(values, strict=True)
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise DsaEdgeError(f"The recipe {path} is invalid: {reason}. See docs/export.md.") from error


class _StoredBits(BaseModel):
    bits: float

    @field_validator("bits")
    @classmethod
    def _in_range(cls, bits: float) -> float:
        if not MIN_BITS <= bits <= MAX_BITS:
            raise ValueError(f"choose from {MIN_BITS} to {MAX_BITS}")
        return bits


def _with_rates(section: dict[str, Any], bits: float, experts: bool, place: str) -> dict[str, Any]:
    """Turns each mode's `bits_per_weight` into a rate, and puts every mode's rate on the ladder."""
    if not (isinstance(section["modes"], dict) and isinstance(section["ladder"], list)):
        return section  # which validation refuses
    modes = dict(section["modes"])
    ladder = list(section["ladder"])
    for name, mode in modes.items():
        if not isinstance(mode, dict):
            continue
        if _READ_BITS in mode:
            read = mode[_WITH_EXPERTS if experts and _WITH_EXPERTS in mode else _READ_BITS]
            if "rate" in mode or type(read) not in (int, float) or not 1 <= read <= MAX_BITS:
                raise ValueError(f"{place}modes.{name} needs either a rate, or {_READ_BITS} from 1 to {MAX_BITS}")
            others = {key: value for key, value in mode.items() if key not in (_READ_BITS, _WITH_EXPERTS)}
            modes[name] = others | {"rate": _in_order(name, rate_for(read, bits), section["modes"])}
        rate = modes[name].get("rate")
        if type(rate) is float and LOWEST_RATE <= rate < 1 and rate not in ladder:
            ladder.append(rate)
    return section | {"modes": modes, "ladder": ladder}


def _in_order(name: str, rate: float, modes: dict[str, Any]) -> float:
    """Keeps a mode's rate between those that its neighbours state, so that a more careful mode never reads less."""
    for other, mode in modes.items():
        stated = mode.get("rate") if isinstance(mode, dict) else None
        if isinstance(stated, int | float) and {name, other} <= set(MODES):
            rate = min(rate, stated) if MODES.index(other) < MODES.index(name) else max(rate, stated)
    return float(rate)


def _read(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise DsaEdgeError(f"The recipe {path} holds no settings. Write lines such as `keep: 0.75`.")
    return values


def _merge(base: Any, changes: Any) -> Any:
    """Merges nested settings. A file's budget neither grows nor has a coverage, and a file's coverage does not fall.

    The file can ask for each of those too.
    """
    if isinstance(base, dict) and isinstance(changes, dict):
        if "attention_budget" in changes:
            base = {key: value for key, value in base.items() if key != "attention_share"}
        sets_keys = changes.keys() & {"attention_budget", "attention_share", "attention_coverage"}
        if sets_keys:
            base = {key: value for key, value in base.items() if key != "long_coverage"}
        if sets_keys and not changes.get("attention_coverage"):
            base = {key: value for key, value in base.items() if key not in ("attention_coverage", "prefill_coverage")}
        if "rate" in changes or _READ_BITS in changes:
            base = {key: value for key, value in base.items() if key not in ("rate", _READ_BITS, _WITH_EXPERTS)}
        return {**base, **{key: _merge(base.get(key), value) for key, value in changes.items()}}
    return changes


def pick_modes(
    recipe: Recipe, ladder: list[Rung], max_kl: float | None, progress: Progress, default_mode: str = DEFAULT_MODE
) -> dict[str, Mode]:
    """Gives each mode its recipe's rate, or a higher rung if that rate costs more than the recipe allows.

    Refuses a model whose default mode is further from the source than `max_kl`, or else than the recipe's.
    """
    modes = {"dense": DENSE}
    rungs = {"dense": ladder[0]}
    for name, wanted in recipe.modes.items():
        allowed = [r for r in ladder if r.rate >= wanted.rate and r.kl <= ladder[0].kl + wanted.max_added_kl]
        rungs[name] = allowed[-1]
        modes[name] = wanted.at_rate(rungs[name].rate)
        if rungs[name].rate > wanted.rate:
            progress.note(f"The mode {name} gets the rate {rungs[name].rate}: {wanted.rate} costs this model too much.")

    rung = rungs[default_mode]
    stated = recipe.kl_limit(max_kl)
    limit = DEFAULT_MAX_KL if stated is None else stated
    if not rung.kl <= limit:
        raise DsaEdgeError(
            f"Nothing was written, because of --max-kl {limit}: the {default_mode} mode has a KL of {rung.kl:.3f} from "
            f"the source (same top token: {rung.top1:.0%}). {_ADVICE} To accept the loss, run this again with a "
            "higher --max-kl. It resumes from the stages that are finished."
        )
    return modes
