"""Recipes: the settings of an export, from export/ or from a user's YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, model_validator

from dsa_edge.bundle.manifest import DEFAULT_MODE, MODES, HeadSettings, Mode, choose_mode
from dsa_edge.description.weights import GROUP, ScaleType
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import DEFAULT_RECIPE, RECIPES, read_yaml
from dsa_edge.records import Record

MAX_TUNING_TOKENS = 200_000_000
Ladder = Annotated[list[Annotated[float, Field(ge=0.1, lt=1)]], Field(min_length=1, max_length=32)]


class CalibrationSettings(Record):
    window: int = Field(ge=32, le=8192)
    windows: int = Field(ge=1, le=1024)
    held_out: int = Field(ge=1, le=64)
    gradient_windows: int = Field(ge=1, le=1024)


class ModeSettings(Mode):
    max_added_kl: float = Field(ge=0)

    def at_rate(self, rate: float) -> Mode:
        return Mode(rate=rate, attention_budget=self.attention_budget, attention_share=self.attention_share)


class RouterSettings(Record):
    kind: Literal["projected", "pooled"]
    length: int = Field(ge=32, le=32768)
    steps: int = Field(ge=1, le=10000)


class BypassSettings(Record):
    """The defaults are for a `quantize` folder whose recipe has no such section."""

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
    draft_vocabulary: int = Field(default=8192, ge=0, multiple_of=GROUP)

    @model_validator(mode="after")
    def _modes_name_rungs(self) -> "TuningSettings":
        _check_modes(self.modes, self.ladder)
        return self


def _check_modes(modes: Mapping[str, ModeSettings | TunedMode], ladder: list[float]) -> None:
    for name, mode in modes.items():
        if name not in MODES[1:]:
            raise ValueError(f"modes.{name} is not one of {', '.join(MODES[1:])}")
        if mode.rate not in (1, *ladder):
            raise ValueError(f"modes.{name} has the rate {mode.rate}, which is not on the ladder")


class Recipe(Record):
    """The defaults are for a bundle or a `quantize` folder whose recipe is older than those keys."""

    name: str
    seed: int = Field(ge=0, lt=1 << 32)
    keep: float = Field(gt=0, le=1)
    recovery_steps: int = Field(ge=0, le=100000)
    scales: ScaleType = "float16"
    cache: Literal["fp16", "int8"] = "fp16"
    max_cache_kl: float = Field(default=0.005, ge=0)
    max_kl: float | None = Field(default=None, ge=0, exclude_if=lambda limit: limit is None)
    head: HeadSettings = HeadSettings()
    pictures: int = Field(default=24, ge=0, le=1024)
    calibration: CalibrationSettings
    ladder: Ladder
    router: RouterSettings
    modes: dict[str, ModeSettings]
    bypass: BypassSettings = BypassSettings()
    tuning: TuningSettings = Field(default_factory=lambda: load_recipe().tuning)

    @model_validator(mode="after")
    def _modes_name_rungs(self) -> "Recipe":
        _check_modes(self.modes, self.ladder)
        for name, mode in self.modes.items():
            choose_mode(self.modes, name, mode.rate, mode.attention_budget)
        return self

    def kl_limit(self, option: float | None) -> float | None:
        """The limit that the user stated, by --max-kl or else in the recipe."""
        return self.max_kl if option is None else option

    def once_tuned(self, default_rate: float | None = None) -> "Recipe":
        """With the ladder and the modes of a tuned model. Each mode keeps its attention budget."""
        modes = {name: mode.model_copy(update=dict(self.tuning.modes[name])) for name, mode in self.modes.items()}
        if default_rate:
            modes[DEFAULT_MODE] = modes[DEFAULT_MODE].model_copy(update={"rate": default_rate})
        return self.model_copy(update={"ladder": self.tuning.ladder, "modes": modes})


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def load_recipe(name: str = DEFAULT_RECIPE, keep: float | None = None) -> Recipe:
    """A shipped recipe or a file, over the default recipe's values. `keep` overrides both."""
    shipped = shipped_recipes()
    path = shipped.get(name, Path(name))
    if not path.exists():
        raise DsaEdgeError(f"There is no recipe {name!r}. Give a YAML file or one of: {', '.join(shipped)}.")
    if keep is not None and not 0 < keep <= 1:
        raise DsaEdgeError(f"--keep {keep} is out of range. Give a share above 0 and at most 1, such as 0.75.")
    values = _merge(_read(shipped[DEFAULT_RECIPE]), _read(path))
    try:
        return Recipe.model_validate({"name": path.stem, **values, **({"keep": keep} if keep else {})}, strict=True)
    except ValidationError as error:
        raise DsaEdgeError(f"The recipe {path} is invalid: {explain(error)}. See docs/export.md.") from error


def _read(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise DsaEdgeError(f"The recipe {path} holds no settings. Write lines such as `keep: 0.75`.")
    return values


def _merge(base: Any, changes: Any) -> Any:
    """A file that sets a mode's budget alone means that budget in every context."""
    if isinstance(base, dict) and isinstance(changes, dict):
        if "attention_budget" in changes:
            base = {key: value for key, value in base.items() if key != "attention_share"}
        return {**base, **{key: _merge(base.get(key), value) for key, value in changes.items()}}
    return changes
