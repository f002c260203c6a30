"""`doctor --full`: every part in turn, each in a process of its own, and the one file that records them."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from dsa_edge.backends.tensorrt.verify import TIMEOUT_S
from dsa_edge.bundle.manifest import MODES
from dsa_edge.doctor import machine, parts, report
from dsa_edge.doctor.finding import Finding
from dsa_edge.doctor.isolation import Part, run_apart, run_here
from dsa_edge.doctor.report import Redactor
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import write_file
from dsa_edge.progress import Progress

REPORT_FILE = "dsa-edge-report.json"
_TRIALS = 6  # of `power check`
_PACKAGES = ("dsa-edge", "numpy", "onnx", "pydantic", "tokenizers", "cuda-bindings", "jetson-stats")
_RESTORE = Part("restore", parts.restore_board, 0)


class Report:
    """The report's file. It is written around each part, so it is whole even if a part takes the board down."""

    def __init__(self, path: Path, bundle: Path) -> None:
        self.path = path
        self.findings: list[Finding] = []
        self._redact = Redactor.for_bundle(bundle)
        self._about = {
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "python": sys.version.split()[0],
            "packages": {name: machine.installed(name) for name in _PACKAGES},
        }

    def save(self, running: str | None) -> None:
        """Write the report. `running` names the part that has begun, or is None once all have ended."""
        healthy = running is None and all(finding.status != "fault" for finding in self.findings)
        content = {"ok": healthy, "unfinished": running, **self._about, "findings": list(map(asdict, self.findings))}
        try:
            write_file(self.path, (json.dumps(self._redact(content), indent=1) + "\n").encode())
        except OSError as error:
            raise DsaEdgeError(f"Cannot write the report {self.path}: {error.strerror}. Give -o a file.") from error


def all_parts(bundle: Path, reserve: int, seconds: float) -> list[Part]:
    """List the parts in order. Any may be the first to compile a kernel, so each has time for that."""
    both = bundle, reserve
    return [
        Part("machine", partial(report.examine, None), TIMEOUT_S),
        Part("clocks", parts.read_board, TIMEOUT_S),
        Part("bundle", partial(report.check_bundle, bundle), TIMEOUT_S),
        Part("cuda back end", partial(parts.check_backend, *both, "cuda"), TIMEOUT_S),
        Part("router and sampler", partial(parts.check_repeats, *both), TIMEOUT_S),
        Part("onnxruntime back end", partial(parts.check_backend, *both, "onnxruntime"), TIMEOUT_S),
        Part("memory use", partial(parts.measure_memory, *both), TIMEOUT_S),
        Part("read ceiling", partial(parts.measure_ceiling, *both), TIMEOUT_S),
        *(Part(f"mode {mode}", partial(parts.measure_mode, *both, mode), TIMEOUT_S) for mode in MODES),
        Part("engine", partial(parts.check_engine, *both), 3 * TIMEOUT_S),
        Part("power check", partial(parts.check_power, *both, seconds), TIMEOUT_S + 2 * _TRIALS * seconds),
        Part("memory cap", partial(parts.check_memory_cap, *both), TIMEOUT_S),
    ]


def examine_fully(bundle: Path, output: Path, reserve: int, seconds: float, progress: Progress) -> Iterator[Finding]:
    """Yield the findings as they come, not redacted. Only a bundle that does not open ends it early."""
    bundle = bundle.expanduser().absolute()
    written = Report(output, bundle)
    for part in all_parts(bundle, reserve, seconds):
        written.save(part.name)
        progress.note(f"Running: {part.name}")
        found: list[Finding] = []
        try:
            found += run_apart(part)
        finally:  # a part that is killed, as by Ctrl-C, cannot put the clocks back itself
            if part.name in ("power check", "memory cap"):
                found += run_here(_RESTORE)
        written.findings += found
        yield from found
        if any((finding.check, finding.status) == ("bundle", "fault") for finding in found):
            break
    written.save(None)
