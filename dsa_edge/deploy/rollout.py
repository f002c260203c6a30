"""Install, update and rollback. Each stages a version, tries it, and makes it the current one only if it passes."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.bundle.store import BUNDLE, TEMPLATE_FILE
from dsa_edge.deploy import bundles, system
from dsa_edge.deploy.layout import Host, Layout, Version
from dsa_edge.deploy.service import Client, Service, SmokeTest
from dsa_edge.deploy.staging import Merge, Source, adopt, check_version, evict_read, is_deployed, read_source, stage
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.boards import is_jetson

_CPU_BACKEND = "onnxruntime"

logger = logging.getLogger(__name__)


class NotServingError(DsaEdgeError):
    """It failed, and no version answers now."""


@dataclass(frozen=True)
class Outcome:
    version: Version
    answer: str
    changed: bool
    accuracy: float | None = None  # on the tasks, if a trial asked them


@dataclass(frozen=True)
class _Daemon:
    """How the service ran before a trial."""

    backend: str = "auto"
    power: str | None = None
    on_gpu: bool = False


class Rollout:
    """Changes a board's version. `power` is the service's policy, from `checked_policy`, or None to keep its own."""

    def __init__(self, host: Host, test: SmokeTest, power: str | None = None) -> None:
        self._host = host
        self._test = test
        self._layout = Layout(host)
        self._service = Service(host)
        self._files = system.SystemFiles(host, self._layout)
        self._power = power
        self._given: Path | None = None  # the kit or bundle

    def install(self, kit: Path, reinstall: bool = False) -> Outcome:
        """Install a kit. On a board that has a version, this is an update that also mends the user and the rules."""
        with self._exclusive(installing=True) as lock:
            source = self._read_source(kit, kit_only=True, reinstall=reinstall)
            system.add_user(self._host)
            adopt(self._layout)
            outcome = self._deploy(source, lock, apply_rules=True)
            system.link_command(self._host)
            self._service.enable()
            self._host.flush(self._host.path("/etc"))
            return outcome

    def update(self, folder: Path, reinstall: bool = False) -> Outcome:
        with self._exclusive() as lock:
            return self._deploy(self._read_source(folder, kit_only=False, reinstall=reinstall), lock)

    def rollback(self) -> Outcome:
        """Deploy the previous software and bundle as a new version, so that a second rollback undoes the first."""
        with self._exclusive() as lock:
            previous = self._layout.previous()
            if previous is None:
                raise DsaEdgeError("There is no earlier version to go back to.")
            BUNDLE.verify(previous.bundle)
            outcome = self._deploy(Source(previous.bundle, previous.software, on_board=True), lock)
            left = self._layout.previous()
            if left and previous.software_version == "0.1.0" and left.software_version != "0.1.0":
                logger.warning(
                    "Release 0.1.0's `deploy` makes your files in the bundle's folder readable by all. "
                    "To undo this rollback, run `sudo %s deploy rollback`.",
                    left.software / "venv/bin/dsa-edge",
                )
            return outcome

    @contextmanager
    def _exclusive(self, installing: bool = False) -> Iterator[int]:
        system.check_host(self._host, for_real=True)
        if not installing:
            check_installed(self._layout)
        with ExitStack() as stack:
            stack.callback(self._evict)
            stack.callback(os.umask, os.umask(0o022))  # the service's user must be able to read what root writes
            lock = stack.enter_context(self._layout.locked())
            self._settle()
            try:
                yield lock
            finally:
                self._settle()

    def _settle(self) -> None:
        """Bring all else into line with the link `current`, after an attempt that ended in any way."""
        current = self._layout.current()
        if current and self._files.settle_unit(current.software):
            self._service.reload_unit()
        if self._service.unsettled:
            self._service.abandon_trial(restart=current is not None)
        if current:
            self._files.write_rules(current.software)
        self._layout.prune()

    def _read_source(self, folder: Path, kit_only: bool, reinstall: bool) -> Source:
        self._given = folder
        return read_source(self._host, self._layout, folder, kit_only, reinstall)

    def _evict(self) -> None:
        evict_read(self._layout, self._given)

    def _deploy(self, source: Source, lock: int, apply_rules: bool = False) -> Outcome:
        current = self._layout.current()
        stamps = bundles.stamps(current.bundle) if current else {}
        merge = Merge(self._layout, source.bundle, source.on_board)
        if merge.passed_over:
            names = ", ".join(map(str, merge.passed_over))
            logger.warning(
                "These are not copied from %s, since the board's changes are later: %s.", source.bundle, names
            )
        if current and is_deployed(source, merge, current):
            version = current
        else:
            version = stage(self._host, self._layout, source, merge, lock)
            bundles.evict(version.software)
        self._evict()
        self._files.write_rules(version.software, apply_rules)
        files = self._files.unit_files(version.software, self._power)
        if version == current and not self._files.differing(files):
            answer = self._must_serve(version, "It is deployed already")
            self._check_power(self._client())
            merge.save()
            return Outcome(version, answer, changed=False)
        outcome = self._run_trial(version, current, files, lock)
        if current and version != current:
            bundles.catch_up(current.bundle, version.bundle, stamps)
            self._host.flush(self._layout.home)
        self._layout.switch(version.number)
        self._files.write_all(files)
        self._service.accept_trial()
        merge.save()
        return outcome

    def _run_trial(self, version: Version, current: Version | None, files: dict[str, bytes], lock: int) -> Outcome:
        """Run a version under the unit's `files`. If it fails, the current one serves again."""
        for name in self._files.edited():
            logger.warning("%s was edited, so it stays as it is. Delete it to get the shipped one.", name)
        logger.info("Trying %s.", version)
        before = self._running_daemon()
        self._service.begin_trial(files, version.number)
        try:
            if version != current:
                # The service is stopped meanwhile, since the board may have room for one model only.
                check_version(self._host, version, before.backend, self._test.timeout_s, lock)
                bundles.evict(version.bundle)
            answer = self._try(version, self._test)
            client = self._client()
            self._check_gpu(client, before.on_gpu)
            self._check_power(client)
            accuracy = self._test.tasks.check(client, self._test.timeout_s) if self._test.tasks else None
        except DsaEdgeError as error:
            self._evict()
            self._service.abandon_trial(restart=current is not None)
            failure = f"The trial of {version} failed. {error}\n"
            if current is None:
                raise NotServingError(f"{failure}No service was installed.") from error
            self._must_serve(current, f"{failure}The board went back to {current}")
            raise DsaEdgeError(f"{failure}The board went back to {current}, which is serving.") from error
        if before.power and not (self._power or client.option("--power")):
            logger.warning("The service leaves the clocks alone. To govern them, run `deploy install --power POLICY`.")
        return Outcome(version, answer, changed=True, accuracy=accuracy)

    def _check_gpu(self, client: Client, used_before: bool) -> None:
        """Refuse a fall back to the CPU, which older software and edited units allow."""
        needed = (used_before or is_jetson(self._host.root)) and client.option("--backend") != _CPU_BACKEND
        backend = str(client.status().get("backend")) if needed else ""
        if backend.startswith(_CPU_BACKEND):
            raise DsaEdgeError(f"It fell back to {backend}, though this board has a GPU. Run `dsa-edge doctor`.")

    def _check_power(self, client: Client) -> None:
        """Refuse a daemon whose policy is not the one that was asked for."""
        running = client.option("--power") or system.NO_POLICY
        if self._power not in (None, running):
            raise DsaEdgeError(
                f"Its power policy is {running}, and not {self._power}. Take --power out of {system.SETTINGS}, "
                "and see `systemctl cat dsa-edge` for an edited unit or a drop-in that does not pass $POWER on."
            )

    def _must_serve(self, version: Version, context: str) -> str:
        """Start a version and ask it. Any answer will do, since what is expected may be true of the new model only."""
        try:
            return self._try(version, SmokeTest(timeout_s=max(self._test.timeout_s, SmokeTest().timeout_s)))
        except DsaEdgeError as error:
            raise NotServingError(f"{context}, but that is not serving. {error}") from error

    def _try(self, version: Version, test: SmokeTest) -> str:
        began = time.time()
        try:
            self._service.start(test.timeout_s)
            client = self._client()
            wanted = bundles.identify(version.bundle)
            served = client.status().get("bundle_id", wanted)  # software installed by hand may not say
            if served != wanted:
                raise DsaEdgeError(f"It serves the bundle {served}. See `systemctl cat dsa-edge` for what names that.")
            return client.ask(test, chat=Path(TEMPLATE_FILE) in bundles.sealed(version.bundle))
        except DsaEdgeError as error:
            log = "".join(f"\n  {line}" for line in self._service.log_since(began).splitlines())
            raise DsaEdgeError(f"{error} Its log ends:{log}" if log else str(error)) from error

    def _running_daemon(self) -> _Daemon:
        with suppress(DsaEdgeError):
            client = self._client()
            on_gpu = not (client.status().get("backend") or _CPU_BACKEND).startswith(_CPU_BACKEND)
            return _Daemon(client.option("--backend") or "auto", client.option("--power"), on_gpu)
        return _Daemon()

    def _client(self) -> Client:
        return Client.of_process(int(self._service.show()["MainPID"]))


def check_installed(layout: Layout) -> None:
    if foreign := layout.foreign_entries():
        raise DsaEdgeError(
            f"{layout.home / foreign[0]} was installed by hand. Run `dsa-edge deploy install KIT`, which takes it over."
        )
    if layout.current() is None:
        raise DsaEdgeError(f"Nothing is deployed in {layout.home}. Run `dsa-edge deploy install KIT`.")
