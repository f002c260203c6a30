"""The machine that is deployed to: its files and its programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.sysfs import board_root

_PROGRAM_FOLDERS = ("usr/sbin", "usr/bin", "sbin", "bin")
_LAST_LINES = 5


@dataclass(frozen=True)
class Host:
    """Programs are looked for under `root` as files are, so a simulated board never reaches the real systemd."""

    root: Path = field(default_factory=board_root)

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def run(
        self, program: str | Path, *words: str | Path, timeout_s: float = 600, keep_open: Sequence[int] = ()
    ) -> str:
        """Returns what it printed. A failure raises, with the last lines of its errors."""
        name = Path(program).name
        found = shutil.which(program, path=os.pathsep.join(str(self.path(folder)) for folder in _PROGRAM_FOLDERS))
        if found is None:
            raise DsaEdgeError(f"{program} is not installed.")
        try:
            result = subprocess.run(
                [found, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=timeout_s,
                pass_fds=keep_open,
            )
        except subprocess.TimeoutExpired as error:
            raise DsaEdgeError(f"{name} did not finish within {timeout_s:g} s.") from error
        if result.returncode:
            said = "\n".join(result.stderr.strip().splitlines()[-_LAST_LINES:])
            said = re.sub(r"^Error: ", "", said, flags=re.MULTILINE)
            raise DsaEdgeError(said or f"{name} failed with status {result.returncode}.")
        return result.stdout

    def run_software(self, software: Path, *words: str | Path, **options: Any) -> str:
        """Run `dsa-edge` as it is installed in a folder of software."""
        return self.run(software / "venv/bin/python", "-I", "-m", "dsa_edge", *words, **options)

    def flush(self, folder: Path) -> None:
        """Write the folder's whole file system to the disk. A venv has too many files to sync singly on an SD card."""
        self.run("sync", "--file-system", folder)
