"""The power rails and the thermal zones, from sysfs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.power.sysfs import read_number, read_word

DEFAULT_TRIP_C = 99.0  # where Orin throttles
COLDEST_C = -100  # tools and drivers give -256 for a zone that is off


@dataclass(frozen=True)
class Zone:
    path: Path
    trip_c: float


@dataclass(frozen=True)
class Sensors:
    rails: dict[str, tuple[Path, ...]]  # the files whose product is microwatts
    zones: dict[str, Zone]

    @classmethod
    def find(cls, root: Path) -> "Sensors":
        folders = sorted((root / "sys/class/thermal").glob("thermal_zone*"))
        zones = {read_word(path / "type") or path.name: Zone(path / "temp", _trip_c(path)) for path in folders}
        return cls(dict(_find_rails(root / "sys/bus/i2c/drivers")), zones)

    def watts(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """Of the rails that answer. Each file costs a transfer on a slow bus, so name those that are needed."""
        found = {}
        for name in self.rails if names is None else names:
            product: float | None = 1e-6
            for value in map(read_number, self.rails[name]):
                product = None if value is None or product is None else product * value
            if product is not None:
                found[name] = product
        return found

    def temperatures(self) -> dict[str, float]:
        found = {name: read_number(zone.path) for name, zone in self.zones.items()}
        return {name: value / 1e3 for name, value in found.items() if value is not None and value / 1e3 > COLDEST_C}

    def headroom_c(self) -> float | None:
        """How near the nearest zone is to its trip."""
        return min((self.zones[name].trip_c - value for name, value in self.temperatures().items()), default=None)


def _find_rails(drivers: Path) -> Iterator[tuple[str, tuple[Path, ...]]]:
    for folder in sorted(drivers.glob("ina3221/*/hwmon/hwmon*")):
        for channel in (1, 2, 3):
            if (name := read_word(folder / f"in{channel}_label")) and name != "NC":
                yield name, (folder / f"in{channel}_input", folder / f"curr{channel}_input")
    for path in sorted(drivers.glob("ina238/*/hwmon/hwmon*/power1_input"))[:1]:
        yield "VIN", (path,)  # Thor's input, which has no label


def _trip_c(zone: Path) -> float:
    """The highest passive trip. A lower one only warns of a hot surface."""
    kinds = (path for path in zone.glob("trip_point_*_type") if read_word(path) == "passive")
    trips = [read_number(path.with_name(path.name.removesuffix("type") + "temp")) for path in kinds]
    return max((trip / 1e3 for trip in trips if trip), default=DEFAULT_TRIP_C)
