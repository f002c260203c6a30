"""Power policies: the files in power/, or a user's own."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import DATA, read_yaml, shipped_names
from dsa_edge.records import Record

POLICIES = DATA / "power"
AUTO = "auto"

Share = Annotated[float, Field(gt=0, le=1)]
Mhz = Annotated[float, Field(ge=50, le=5000)]  # so that GHz and Hz are refused


class _Common(Record):
    name: str
    floor_mhz: Mhz | None = None
    thermal_margin_c: float = Field(10, ge=1, le=60)
    idle_s: float = Field(2, ge=0)  # without work, before the memory's cap and the mode are put back
    nvpmodel: str | None = None
    rails: list[str] | None = Field(None, min_length=1)  # whose sum is the power; by default the board's total
    memory_mhz: Mhz | Literal["auto"] | None = None  # a cap on the memory's clock, while the model works

    @field_validator("memory_mhz", mode="wrap")
    @classmethod
    def _memory_step(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        if value == AUTO and "watts" not in cls.model_fields:
            raise ValueError("auto chooses by the watts of a cap. Give this kind of policy a clock, such as 2133")
        try:
            return check(value)
        except ValidationError:
            raise ValueError("give a clock in MHz, such as 2133, or auto") from None


class Activation(_Common):
    kind: Literal["activation"]
    low_rate: Share | None = None  # by default, between two of the bundle's modes
    high_rate: Share | None = None
    low_mhz: Mhz = 816
    high_mhz: Mhz = 1300.5
    low_nvpmodel: str | None = None
    high_nvpmodel: str | None = None

    @model_validator(mode="after")
    def _ordered(self) -> "Activation":
        if self.low_mhz > self.high_mhz or (self.low_rate or 0) > (self.high_rate or 1):
            raise ValueError("a low setting is above its high one")
        if self.nvpmodel and (self.low_nvpmodel or self.high_nvpmodel):
            raise ValueError("nvpmodel excludes low_nvpmodel and high_nvpmodel")
        return self


class Targeted(_Common):
    """A policy with a speed to keep. A speed in tokens/s comes before a share."""

    target_tokens_per_s: float | None = Field(None, gt=0)
    target_share: Share | None = None  # of the speed at the top clock and the rate asked for
    rate_floor: Share | Literal["dense", "conservative", "adaptive", "aggressive"] = "aggressive"


class Cap(Targeted):
    kind: Literal["cap"]
    watts: float = Field(gt=0, le=1000)


class _NeedsTarget(Targeted):
    @model_validator(mode="after")
    def _has_target(self) -> "_NeedsTarget":
        if not (self.target_tokens_per_s or self.target_share):
            raise ValueError("it needs target_tokens_per_s or target_share")
        return self


class Efficient(_NeedsTarget):
    kind: Literal["efficient"]


class Shared(_NeedsTarget):
    kind: Literal["shared"]


Policy = Activation | Cap | Efficient | Shared
_ADAPTER: TypeAdapter[Policy] = TypeAdapter(Annotated[Policy, Field(discriminator="kind")])


def policy_names() -> list[str]:
    return shipped_names(POLICIES)


def load_policy(spec: str) -> Policy:
    """Load a shipped policy or a file, with any changes behind it: `cap:watts=15,rate_floor=0.7`."""
    name, _, changes = (spec, "", "") if Path(spec).is_file() else spec.partition(":")
    shipped = policy_names()
    path = POLICIES / f"{name}.yaml" if name in shipped else Path(name)
    if not path.is_file():
        raise DsaEdgeError(f"There is no power policy {name!r}. Give a YAML file or one of: {', '.join(shipped)}.")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise DsaEdgeError(f"The policy {path} holds no settings. Write lines such as `kind: cap` and `watts: 15`.")
    try:
        changed = dict(map(_change, changes.split(","))) if changes else {}
        return _ADAPTER.validate_python({"name": path.stem, **values, **changed}, strict=True)
    except ValidationError as error:
        raise DsaEdgeError(f"The policy {spec} is invalid: {explain(error)}. See docs/power.md.") from error


def _change(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and value):
        raise DsaEdgeError(f"{text!r} is not a setting. Write KEY=VALUE, as in cap:watts=15.")
    try:
        return key, float(value)
    except ValueError:
        if key == "rails":
            return key, value.split("+")
        return key, None if value == "null" else value
