"""The power rails and the thermal zones, and which rails make up a board's total.

Some rails feed others, so a plain sum would count twice.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.boards import load_boards
from dsa_edge.power.hardware.sysfs import in_root, read_number, read_word

DEFAULT_TRIP_C = 99.0  # where Orin throttles
COLDEST_C = -100  # tools and drivers give -256 for a zone that is off
_REAL_TRIP_C = 0, 200  # outside these, a trip is unset: drivers give 0, -274, -32,768 or the largest integer
_SOC_ZONE = re.compile(r"(cpu|gpu|cv|soc|tj)\d*([-_]therm(al)?)?", re.IGNORECASE)

_OLDER_BOARDS = (("POM_5V_IN",), ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"))  # the first Nano; AGX Xavier


def is_soc_zone(name: str) -> bool:
    """Whether a zone is the SoC's. A Wi-Fi card or a disk has a zone too, which no GPU clock cools."""
    return _SOC_ZONE.fullmatch(name) is not None


def soc_temperatures(zones: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Keep the SoC's zones that are on, by their names in sysfs, jtop or tegrastats."""
    return {name: celsius for name, celsius in zones if celsius > COLDEST_C and is_soc_zone(name)}


@dataclass(frozen=True)
class Zone:
    path: Path
    trip_c: float


@dataclass(frozen=True)
class Sensors:
    rails: dict[str, tuple[Path, ...]]  # the files whose product is microwatts
    zones: dict[str, Zone]  # the SoC's own

    @classmethod
    def find(cls, root: Path) -> "Sensors":
        return cls(dict(_find_rails(in_root(root, "sys/bus/i2c/drivers"))), _find_zones(root))

    def watts(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """Read the rails that answer. Each file costs a transfer on a slow bus, so name those that are needed."""
        found = {}
        for name in self.rails if names is None else names:
            factors = [value for value in map(read_number, self.rails[name]) if value is not None]
            if len(factors) == len(self.rails[name]):
                found[name] = math.prod(factors, start=1e-6)
        return found

    def temperatures(self) -> dict[str, float]:
        found = {name: read_number(zone.path) for name, zone in self.zones.items()}
        return soc_temperatures((name, value / 1e3) for name, value in found.items() if value is not None)

    def headroom_c(self) -> float | None:
        """Measure how near the nearest zone is to its trip."""
        return min((self.zones[name].trip_c - value for name, value in self.temperatures().items()), default=None)


def _find_rails(drivers: Path) -> Iterator[tuple[str, tuple[Path, ...]]]:
    for folder in sorted(drivers.glob("ina3221/*/hwmon/hwmon*")):
        for channel in (1, 2, 3):
            name = read_word(folder / f"in{channel}_label")
            if name and name != "NC":
                yield name, (folder / f"in{channel}_input", folder / f"curr{channel}_input")
    for path in sorted(drivers.glob("ina238/*/hwmon/hwmon*/power1_input"))[:1]:
        yield "VIN", (path,)  # Thor's input, which has no label


def _find_zones(root: Path) -> dict[str, Zone]:
    """Find the SoC's zones. tj-thermal, the hottest of the others, drives only the fan, so it takes their trip."""
    folders = sorted(in_root(root, "sys/class/thermal").glob("thermal_zone*"))
    named = {read_word(path / "type") or "": path for path in folders}
    trips = {name: _trip_c(path) for name, path in named.items() if is_soc_zone(name)}
    usual = max(filter(None, trips.values()), default=DEFAULT_TRIP_C)
    return {name: Zone(named[name] / "temp", trip or usual) for name, trip in trips.items()}


def _trip_c(zone: Path) -> float | None:
    """Find the first passive trip at which the kernel cuts a clock, or where the zone does not say which, the highest.

    A Jetson's other passive trip, at 70 C, only warns of a hot surface.
    """
    passive = {}
    for path in zone.glob("trip_point_*_type"):
        number = path.name.split("_")[2]
        celsius = (read_number(zone / f"trip_point_{number}_temp") or 0) / 1e3
        if read_word(path) == "passive" and _REAL_TRIP_C[0] < celsius < _REAL_TRIP_C[1]:
            passive[number] = celsius
    throttling = {
        read_word(path)
        for path in zone.glob("cdev*_trip_point")
        if (read_word(zone / path.name.split("_")[0] / "type") or "").startswith(("devfreq-", "cpufreq-"))
    }
    bound = [celsius for number, celsius in passive.items() if number in throttling]
    return min(bound) if bound else max(passive.values(), default=None)


@cache
def _totals() -> list[tuple[str, ...]]:
    """List the rails of each known board's total. An input rail comes before any sum."""
    return sorted({*(tuple(board.rails.total) for board in load_boards().values()), *_OLDER_BOARDS}, key=len)


@cache
def _known() -> set[str]:
    included = [board.rails.included for board in load_boards().values()]
    return {name for rails in (*_totals(), *included) for name in rails}


def rail_name(written: str) -> str:
    """Spell a known board's rail as that board does, in whatever case a log has it."""
    spelled = written.upper().replace(" ", "_")
    return spelled if spelled in _known() else written


def total_rails(names: Collection[str]) -> tuple[str, ...]:
    """Pick those of `names` whose sum is the total; none if they are no known board's."""
    return next((rails for rails in _totals() if all(name in names for name in rails)), ())


def total_watts(watts: Mapping[str, float], rails: Sequence[str]) -> float | None:
    """Add up `rails`, or give None: a missing rail is not zero, and no running board draws nothing."""
    if not all(name in watts for name in rails):
        return None
    return sum(watts[name] for name in rails) or None


def choose_total(names: Collection[str], asked: Sequence[str]) -> list[str]:
    """Choose the rails of a log's total: those that the user asked for, or else a known board's."""
    listed = ", ".join(sorted(names))
    spelled = {name.upper(): name for name in names}
    asked = [spelled.get(name.upper(), name) for name in asked]
    missing = [name for name in asked if name not in names]
    if names and missing:
        raise DsaEdgeError(f"it has no rail {missing[0]}. Choose among {listed}")
    if names and not (asked or total_rails(names)):
        raise DsaEdgeError(f"its rails ({listed}) are no known board's. Name those of the total with --rails")
    return list(dict.fromkeys(asked) or total_rails(names))
