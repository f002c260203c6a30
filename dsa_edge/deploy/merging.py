"""Which of the user's files the next version gets: the board's as they are now, and what its bundle brings.

It is a three-way merge, whose base is a record of what earlier bundles brought. So a bundle that brings the same file
again undoes no edit or deletion on the board.
"""

import json
import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dsa_edge.deploy import bundles, user_files
from dsa_edge.deploy.layout import Layout, Version
from dsa_edge.deploy.user_files import fingerprint, fits_one_model, is_folder, is_private
from dsa_edge.files import write_file

_RECORD = "brought.json"


@dataclass(frozen=True)
class Brought:
    fingerprint: str
    version: int = 0  # that put it on the board, or 0 if none did
    by_rollback: bool = False


class Merge:
    """The plan for one bundle. Making it changes nothing. With `on_board`, the bundle is an earlier version's."""

    def __init__(self, layout: Layout, source: Path, on_board: bool) -> None:
        self._source = source
        self._on_board = on_board
        self._model = bundles.identify(source)
        self._number = layout.current_number + 1
        self._record_file = layout.home / _RECORD
        self._record = _read_record(self._record_file)
        self._current = layout.current()
        self._model_folder = layout.latest_folder_of(self._model)
        self._origins = self._find_origins()
        self.taken: list[Path] = []  # from the source
        self.passed_over: list[Path] = []  # the source has them, but the board's edit or deletion is later
        if self._current and source.resolve() == self._current.bundle.resolve():
            return
        same_model = self._current is not None and self._current.bundle == self._model_folder
        for name in user_files.names(source):
            if user_files.is_engine(name) and (same_model or name in self._origins):
                continue  # an engine is built for one machine, so the board's own stays
            if offered := fingerprint(source, name):
                (self._weigh_earlier if on_board else self._weigh_new)(name, offered)

    def apply(self, folder: Path, reader: int) -> None:
        """Put the files into the next version's bundle. Private ones from outside belong to the user `reader`."""
        for name, origin in sorted(self._origins.items()):
            user_files.carry(origin, folder, name)
        for name in self.taken:
            if self._on_board:
                user_files.carry(self._source, folder, name)
                continue
            for parent in reversed(name.parents):
                if not (folder / parent).exists():
                    user_files.bring(self._source, folder, parent, reader)
            user_files.bring(self._source, folder, name, reader)
        if self._current and self._current.bundle.is_dir():
            user_files.copy_access(self._current.bundle, folder)

    def left_behind(self, current: Version) -> list[Path]:
        """List the current version's files that the next one will not have."""
        names = [name for name in user_files.names(current.bundle) if not is_folder(current.bundle / name)]
        return [name for name in names if self._origins.get(name) != current.bundle or name in self.taken]

    def save(self) -> None:
        """Record what was brought, once the version is accepted. Only root may read digests of private files."""
        if self._record != _read_record(self._record_file):
            text = json.dumps({key: asdict(brought) for key, brought in self._record.items()}, indent=1)
            with ExitStack() as stack:
                stack.callback(os.umask, os.umask(0o077))
                write_file(self._record_file, text.encode())

    def _find_origins(self) -> dict[Path, Path]:
        """Map each of the board's files to its folder. Profiles come from the last version that had this model."""
        origins: dict[Path, Path] = {}
        for folder, of_model in ((self._current and self._current.bundle, False), (self._model_folder, True)):
            if folder:
                origins |= {name: folder for name in user_files.names(folder) if fits_one_model(name) == of_model}
        sealed = bundles.sealed(self._source)
        return {name: folder for name, folder in origins.items() if Path(name.parts[0]) not in sealed}

    def _weigh_new(self, name: Path, offered: str) -> None:
        """Choose between a file from outside and the board's file of that name, or its absence."""
        key = self._key(name)
        base = self._record.get(key) if self._model_folder or not fits_one_model(name) else None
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
        return f"{self._model}:{name}" if fits_one_model(name) else str(name)


def _read_record(path: Path) -> dict[str, Brought]:
    """Read the record. Without one, as on a board that release 0.1.0 installed, the files' times decide."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {key: Brought(**values) for key, values in json.loads(path.read_bytes()).items()}
    return {}
