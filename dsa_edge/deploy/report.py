"""What is deployed, and what a command would do. Nothing here changes the board."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsa_edge.bundle.adapters import ADAPTERS
from dsa_edge.bundle.profiles import PROFILES
from dsa_edge.bundle.store import BUNDLE
from dsa_edge.deploy import bundles, system
from dsa_edge.deploy.kit import Kit
from dsa_edge.deploy.layout import Host, Layout, Version
from dsa_edge.deploy.rollout import check_installed
from dsa_edge.deploy.service import Client, Service, SmokeTest
from dsa_edge.deploy.staging import Merge, evict_read, inspect, is_deployed, read_source
from dsa_edge.errors import DsaEdgeError


@dataclass(frozen=True)
class VersionReport:
    number: int
    deployed: str
    version: str  # the software's
    software_id: str
    model: str
    bundle_id: str
    profiles: list[str]
    adapters: list[str]

    @classmethod
    def of(cls, version: Version) -> "VersionReport":
        identifier = bundles.identify(version.bundle)
        known = identifier != bundles.UNKNOWN
        return cls(
            number=version.number,
            deployed=version.record.deployed,
            version=version.software_version,
            software_id=version.software_id,
            model=BUNDLE.read_index(version.bundle)["source"]["model"] if known else bundles.UNKNOWN,
            bundle_id=identifier,
            profiles=PROFILES.names(version.bundle),
            adapters=ADAPTERS.names(version.bundle),
        )


@dataclass(frozen=True)
class Status:
    current: VersionReport | None
    previous: VersionReport | None
    service: str  # systemd's word for its state
    enabled: bool
    restarts: int
    serving: dict[str, Any] | None  # what the daemon says of itself, if this user can ask it
    fault: str | None  # why the current version is not serving
    edited: list[str]
    kept: list[str]


def status(host: Host) -> Status:
    layout = Layout(host)
    service = Service(host)
    check_installed(layout)
    unit = service.show()
    serving = None
    current, previous = (VersionReport.of(one) if one else None for one in (layout.current(), layout.previous()))
    fault: str | None
    if service.unsettled:
        fault = "An update is under way."
    elif unit["ActiveState"] != "active":
        fault = f"The service is {unit['ActiveState']} ({unit['SubState']}). See `journalctl -u dsa-edge`."
    else:
        serving, fault = _ask(int(unit["MainPID"]), current.bundle_id if current else None)
    return Status(
        current=current,
        previous=previous,
        service=unit["ActiveState"],
        enabled=unit["UnitFileState"] == "enabled",
        restarts=int(unit["NRestarts"]),
        serving=serving,
        fault=fault,
        edited=system.SystemFiles(host, layout).edited(),
        kept=[str(folder) for _, folder in layout.numbered("kept") if bundles.user_files(folder)],
    )


def dry_run(
    host: Host, folder: Path, installing: bool, reinstall: bool, power: str | None, test: SmokeTest
) -> list[str]:
    """Verify the kit or bundle as the real command does, and list that command's steps."""
    layout = Layout(host)
    system.check_host(host, for_real=False)
    if not installing:
        check_installed(layout)
    try:
        source = read_source(host, layout, folder, installing, reinstall)
        if isinstance(source.software, Path):
            inspect(host, source.software, source.bundle, source.bundle)
        foreign = layout.foreign_entries()
        same = not foreign and is_deployed(source, Merge(layout, source.bundle, on_board=False), layout.current())
    finally:
        evict_read(layout, folder)
    files = system.SystemFiles(host, layout)
    steps = []
    if installing:
        steps.append(f"Make the user and the group {system.USER}, unless they exist.")
    if foreign:
        steps.append(f"Take over {' and '.join(foreign)} in {layout.home}, as the version to go back to.")
    if power == system.NO_POLICY:
        steps.append("Leave the clocks alone, with no power policy.")
    elif power:
        steps.append(f"Govern the clocks by the policy {power}.")
    if same and isinstance(source.software, Path):
        changed = files.differing(files.unit_files(source.software, power))
        restart = ", restart it with its new options" if changed else ""
        steps.append(f"Keep the current version, which is the same{restart}, and ask it a question.")
    else:
        if isinstance(source.software, Kit):
            steps.append(f"Install the software {source.software.software_id} in {layout.home / 'software'}.")
        steps.append(f"Copy the bundle {bundles.identify(source.bundle)} to {layout.home / 'bundles'}.")
        edited = files.edited()
        for name in system.SHIPPED_AS:
            steps.append(f"Keep {name}, which was edited." if name in edited else f"Write {name}, if it differs.")
        steps.append("Check the new version's stored outputs, start it and ask it a question. If that fails, go back.")
        if gate := test.tasks:
            asked = f"Ask it the {len(gate.tasks)} tasks of {gate.path}."
            steps.append(f"{asked} If it gets under {gate.min_accuracy:.0%} right, go back.")
    if installing:
        steps.append(f"Link {system.COMMAND}, unless it exists, and start the service at every boot.")
    return steps


def _ask(pid: int, bundle_id: str | None) -> tuple[dict[str, Any] | None, str | None]:
    try:
        client = Client.of_process(pid)
        told = client.status()
    except PermissionError:
        return None, None
    except DsaEdgeError as error:
        return None, f"The service is active, but not serving. {error}"
    serving = {key: told.get(key) for key in ("version", "bundle_id", "backend", "ready")}
    serving["power"] = client.option("--power")
    if serving["bundle_id"] not in (None, bundle_id):
        return serving, f"The service runs the bundle {serving['bundle_id']}, which is not the current one."
    return serving, None if serving["ready"] else "The service is not ready. See `journalctl -u dsa-edge`."
