"""Making the next version whole beside the one that runs, which is not disturbed, and checking its outputs."""

import json
import logging
import os
import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dsa_edge.backends import select
from dsa_edge.backends.check import Agreement, check_outputs
from dsa_edge.backends.memory import megabytes
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.deploy import bundles, system
from dsa_edge.deploy.bundles import fingerprint, fits_one_model, is_adapter, is_folder, is_private
from dsa_edge.deploy.kit import Kit, is_kit
from dsa_edge.deploy.layout import ADOPTED, Host, Layout, Version
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import write_file

_RECORD = "brought.json"

_SPARE_BYTES = 100 * 10**6  # of the disk, for the board's other programs


_WITHOUT_CHECK = ("0.1.0", "unknown")  # software that has no `deploy check`. This release opens whatever it can

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Brought:
    fingerprint: str
    version: int = 0  # that put it on the board, or 0 if none did
    by_rollback: bool = False


class Merge:
    """Which of the user's files the next version gets: the board's as they are now, and what its bundle brings.

    It is a three-way merge, whose base is a record of what earlier bundles brought. So a bundle that brings the same
    file again undoes no edit or deletion on the board. Only `apply` and `save` write. With `on_board`, the bundle is an
    earlier version's.
    """

    def __init__(self, layout: Layout, source: Path, on_board: bool) -> None:
        self._source = source
        self._on_board = on_board
        self._model = bundles.identify(source)
        self._number = layout.current_number + 1
        self._record_file = layout.home / _RECORD
        self._record = _read_record(self._record_file)
        self._current = layout.current()
        self._model_folder = layout.latest_folder_of(self._model)
        self._weights = bundles.source_of(source)
        self._adapters_folder = self._model_folder
        if self._current and bundles.source_of(self._current.bundle) == self._weights:
            self._adapters_folder = self._current.bundle
        self._origins = self._find_origins()
        self.taken: list[Path] = []  # from the source
        self.passed_over: list[Path] = []  # the source has them, but the board's edit or deletion is later
        if self._current and source.resolve() == self._current.bundle.resolve():
            return
        same_model = self._current is not None and self._current.bundle == self._model_folder
        weigh = self._weigh_earlier if on_board else self._weigh_new
        for name in bundles.user_files(source):
            if bundles.is_engine(name) and (same_model or name in self._origins):
                continue  # an engine is built for one machine, so the board's own stays
            if offered := fingerprint(source, name):
                weigh(name, offered)

    def apply(self, folder: Path, reader: int) -> None:
        """Put the files into the next version's bundle. Private ones from outside belong to the user `reader`."""
        for name, origin in sorted(self._origins.items()):
            (folder / name).parent.mkdir(exist_ok=True)  # the board may have no folder of adapters now
            bundles.carry(origin, folder, name)
        for name in self.taken:
            if self._on_board:
                bundles.carry(self._source, folder, name)
                continue
            for parent in reversed(name.parents):
                if not (folder / parent).exists():
                    bundles.bring(self._source, folder, parent, reader)
            bundles.bring(self._source, folder, name, reader)
        if self._current and self._current.bundle.is_dir():
            bundles.copy_access(self._current.bundle, folder)

    def left_behind(self, current: Version) -> list[Path]:
        """List the current version's files that the next one will not have."""
        names = [name for name in bundles.user_files(current.bundle) if not is_folder(current.bundle / name)]
        return [name for name in names if self._origins.get(name) != current.bundle or name in self.taken]

    def save(self) -> None:
        """Record what was brought, once the version is accepted. Only root may read digests of private files."""
        if self._record != _read_record(self._record_file):
            text = json.dumps({key: asdict(brought) for key, brought in self._record.items()}, indent=1)
            with ExitStack() as stack:
                stack.callback(os.umask, os.umask(0o077))
                write_file(self._record_file, text.encode())

    def _find_origins(self) -> dict[Path, Path]:
        """Map each of the board's files to its folder."""
        origins: dict[Path, Path] = {}
        for folder in filter(None, {self._current.bundle if self._current else None, self._model_folder}):
            origins |= {name: folder for name in bundles.user_files(folder) if self._folder_for(name) == folder}
        sealed = bundles.sealed(self._source)
        return {name: folder for name, folder in origins.items() if Path(name.parts[0]) not in sealed}

    def _folder_for(self, name: Path) -> Path | None:
        """Find where the board keeps such a file. One that fits one model is in the last version that it fits."""
        if not fits_one_model(name):
            return self._current.bundle if self._current else None
        return self._adapters_folder if is_adapter(name) else self._model_folder

    def _weigh_new(self, name: Path, offered: str) -> None:
        """Choose between a file from outside and the board's file of that name, or its absence."""
        key = self._key(name)
        base = self._record.get(key) if self._folder_for(name) or not fits_one_model(name) else None
        offered_before = base is not None and base.fingerprint == offered
        origin = self._origins.get(name)
        mine = origin and fingerprint(origin, name)
        if origin and mine == offered:
            wins = is_private(self._source / name) and not is_private(origin / name)
        elif offered_before or self._is_obstructed(name):
            wins = False
        elif origin is None or (base and base.fingerprint == mine and not base.by_rollback):
            wins = True
        else:
            wins = (self._source / name).lstat().st_mtime_ns >= (origin / name).lstat().st_mtime_ns
        if wins:
            self.taken.append(name)
        elif mine != offered:
            self.passed_over.append(name)
        if wins or not offered_before:
            self._record[key] = Brought(offered, self._number if wins else 0)

    def _weigh_earlier(self, name: Path, offered: str) -> None:
        """Restore an earlier version's file only if the current version replaced it, and nobody has edited it since."""
        base = self._record.get(self._key(name))
        origin = self._origins.get(name)
        if not (base and origin and base.version == self._number - 1):
            return
        if fingerprint(origin, name) == base.fingerprint != offered:
            self.taken.append(name)
            self._record[self._key(name)] = Brought(offered, self._number, by_rollback=True)

    def _is_obstructed(self, name: Path) -> bool:
        """Whether the board has a folder of that name, or a file or link where its folder would be."""
        there = {path: is_folder(self._origins[path] / path) for path in (name, *name.parents) if path in self._origins}
        return there.pop(name, False) or not all(there.values())

    def _key(self, name: Path) -> str:
        owner = self._weights if is_adapter(name) else self._model
        return f"{owner}:{name}" if fits_one_model(name) else str(name)


def _read_record(path: Path) -> dict[str, Brought]:
    """Read the record. Without one, as on a board that release 0.1.0 installed, the files' times decide."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {key: Brought(**values) for key, values in json.loads(path.read_bytes()).items()}
    return {}


@dataclass(frozen=True)
class Source:
    """What is to be deployed: a verified bundle, with a kit's software or with software that the board has."""

    bundle: Path
    software: Kit | Path
    on_board: bool = False  # the bundle is an earlier version's, so its files can be shared


def read_source(host: Host, layout: Layout, folder: Path, kit_only: bool, reinstall: bool) -> Source:
    """Verify a kit or a bundle, and see that the disk has room for it. Nothing is written."""
    current = layout.current()
    software: Kit | Path
    if kit_only or is_kit(folder) or current is None:
        kit = Kit.open(folder)
        kit.verify(host)
        have = [v.software for v in (current, layout.previous()) if v and v.software_id == kit.software_id]
        software = have[0] if have and not reinstall else kit
        bundle = kit.bundle
    elif (folder / BUNDLE.index).exists():
        software = current.software
        bundle = folder
    else:
        cause = "has neither a kit's wheels nor a bundle's manifest.json" if folder.is_dir() else "is not a folder"
        raise DsaEdgeError(f"{folder} {cause}. Name the folder of a kit or of a bundle.")
    BUNDLE.verify(bundle)
    source = Source(bundle, software)
    needed = sum((bundle / name).stat().st_size for name in bundles.sealed(bundle)) + _SPARE_BYTES
    needed += sum((bundle / name).lstat().st_size for name in bundles.user_files(bundle))
    if isinstance(software, Kit):
        needed += software.installed_bytes
    free = shutil.disk_usage(next(path for path in (layout.home, *layout.home.parents) if path.exists())).free
    if needed > free and not is_deployed(source, Merge(layout, bundle, on_board=False), current):
        raise DsaEdgeError(f"It needs {megabytes(needed)} in {layout.home}, and {megabytes(free)} is free. Make room.")
    return source


def evict_read(layout: Layout, folder: Path | None) -> None:
    """Drop the board's bundles from the page cache, with the kit or bundle in `folder`."""
    bundles.evict(layout.home / "bundles")
    if folder and is_kit(folder):
        bundles.evict(folder / "bundle", folder / "wheels")
    elif folder and (folder / BUNDLE.index).exists():
        bundles.evict(folder)


def is_deployed(source: Source, merge: Merge, current: Version | None) -> bool:
    """Whether deploying it would change nothing, and only push the previous version out."""
    if current is None or source.software != current.software or merge.taken:
        return False
    if bundles.identify(source.bundle) == bundles.identify(current.bundle):
        with suppress(DsaEdgeError):  # a damaged copy is replaced
            BUNDLE.verify(current.bundle)
            return True
    return False


def stage(host: Host, layout: Layout, source: Source, merge: Merge, lock: int) -> Version:
    if isinstance(source.software, Kit):
        logger.info("Installing the software.")
        software = layout.new_folder("software", source.software.software_id)
        source.software.install(host, software, lock)
    else:
        software = source.software
    folder = layout.new_folder("bundles", bundles.identify(source.bundle))
    bundles.copy(source.bundle, folder, link=source.on_board)
    merge.apply(folder, system.user_id())
    current = layout.current()
    left = merge.left_behind(current) if current else []
    if current and left:
        names = ", ".join(map(str, left))
        logger.warning("These stay in %s, since they fit only its model or are replaced: %s.", current.bundle, names)
    inspect(host, software, folder, source.bundle)
    return layout.add(software, folder)


def inspect(host: Host, software: Path, folder: Path, original: Path) -> None:
    """Have the software that is to run a bundle open it. It may know a newer format than this one, or only an older."""
    try:
        host.run_software(software, "inspect", folder)
    except DsaEdgeError as error:
        cause = str(error).replace(str(folder), str(original))
        raise DsaEdgeError(f"The software cannot use {original}: {cause}") from error


def adopt(layout: Layout) -> None:
    """Make a version of a `venv` and a `bundle` that were installed by hand, so that there is one to go back to.

    They are copied first, and then each is swapped for a link to its copy. The same files start at every moment.
    """
    foreign = layout.foreign_entries()
    current = layout.current()
    home = layout.home
    if foreign:
        logger.info("Taking over what was installed in %s by hand.", home)
        software = current.software if current and "venv" not in foreign else layout.new_folder("software", ADOPTED)
        if "venv" in foreign and (home / "venv").is_dir():
            shutil.copytree(home / "venv", software / "venv", symlinks=True)
        folder = layout.new_folder("bundles", bundles.identify(home / "bundle"))
        bundles.copy(home / "bundle", folder)
        for name in bundles.user_files(home / "bundle"):
            bundles.carry(home / "bundle", folder, name)
        layout.switch(layout.add(software, folder).number)
    layout.link_entries()


def check_bundle(folder: Path, backend: str) -> Agreement:
    """Run a bundle on its stored text in this process, and raise if it differs. Wrong weights can still answer."""
    bundle = open_bundle(folder)
    expected = bundle.expected()
    with closing(select.open_on_bundle(backend, bundle, len(expected.tokens), reserve=0)) as running:
        agreement = check_outputs(running, expected)
    if not agreement.ok:
        raise DsaEdgeError(f"Its outputs on the {running.name} back end are wrong: {agreement}.")
    return agreement


def check_version(host: Host, version: Version, backend: str, timeout_s: float, lock: int) -> None:
    """Have the version's own software check its bundle. That holds the lock too, since it may outlive us."""
    if version.software_version in _WITHOUT_CHECK:
        # Never TensorRT, since this release would replace the engine with one that the other cannot use.
        on_cpu = backend == "onnxruntime" or select.why_no_cuda()
        check_bundle(version.bundle, "onnxruntime" if on_cpu else "cuda")
    else:
        words = "deploy", "check", version.bundle, "--backend", backend
        host.run_software(version.software, *words, timeout_s=timeout_s, keep_open=[lock])
