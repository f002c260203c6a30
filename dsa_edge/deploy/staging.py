"""Making the next version whole beside the one that runs, which is not disturbed."""

import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.backends.memory import megabytes
from dsa_edge.bundle.store import BUNDLE
from dsa_edge.deploy import bundles, system, user_files
from dsa_edge.deploy.host import Host
from dsa_edge.deploy.kit import Kit, is_kit
from dsa_edge.deploy.layout import ADOPTED, Layout, Version
from dsa_edge.deploy.merging import Merge
from dsa_edge.errors import DsaEdgeError

_SPARE_BYTES = 100 * 10**6  # of the disk, for the board's other programs

logger = logging.getLogger(__name__)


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
    needed += sum((bundle / name).lstat().st_size for name in user_files.names(bundle))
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
    if (current := layout.current()) and (left := merge.left_behind(current)):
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
    foreign, current, home = layout.foreign_entries(), layout.current(), layout.home
    if foreign:
        logger.info("Taking over what was installed in %s by hand.", home)
        software = current.software if current and "venv" not in foreign else layout.new_folder("software", ADOPTED)
        if "venv" in foreign and (home / "venv").is_dir():
            shutil.copytree(home / "venv", software / "venv", symlinks=True)
        folder = layout.new_folder("bundles", bundles.identify(home / "bundle"))
        bundles.copy(home / "bundle", folder)
        for name in user_files.names(home / "bundle"):
            user_files.carry(home / "bundle", folder, name)
        layout.switch(layout.add(software, folder).number)
    layout.link_entries()
